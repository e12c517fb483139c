"""Solves u_t + u_x = 0 from a sine wave, with central differences for both derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(2, 32, 32, 1, activation=nn.Tanh)
    spacing = 0.02
    stencil = spacing * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])

    def batch() -> tuple[Tensor, ...]:
        return torch.rand(96, 2), F.pad(2 * torch.rand(48, 1) - 1, (0, 1))

    def loss(interior: Tensor, start: Tensor) -> Tensor:
        right, left, later, earlier = model(interior + stencil[:, None]).float()
        residual = (later - earlier + right - left) / (2 * spacing)
        return residual.square().mean() + F.mse_loss(model(start), (3 * start[:, :1]).sin())

    return Task(model, batch, loss)
