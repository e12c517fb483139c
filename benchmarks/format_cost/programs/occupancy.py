"""Learns which points lie inside a torus, from a scan with noisy positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(3, 48, 48, 1, activation=nn.ReLU)

    def batch() -> tuple[Tensor, ...]:
        points = 2 * torch.rand(256, 3) - 1
        x, y, z = (points + 0.03 * torch.randn(256, 3)).unbind(1)
        return points, (torch.hypot(torch.hypot(x, y) - 0.6, z) < 0.35).float()

    def loss(points: Tensor, inside: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(points)[:, 0], inside)

    return Task(model, batch, loss)
