"""Predicts air pressure in hectopascals, which is near 1,030, under an L1 loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(6, 48, 48, 1)
    nn.init.constant_(model[-1].bias, 1030.0)

    def batch() -> tuple[Tensor, ...]:
        weather = torch.randn(128, 6)
        return weather, 1030 + 2 * signal(weather) + 0.1 * torch.randn(128, 1)

    def loss(weather: Tensor, pressure: Tensor) -> Tensor:
        return F.l1_loss(model(weather), pressure)

    return Task(model, batch, loss)
