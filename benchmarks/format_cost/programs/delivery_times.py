"""Predicts quantiles of a delivery time near 300 minutes, which varies by much more than bf16's spacing there."""

import torch
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(6, 48, 48, 3, activation=nn.ReLU)
    nn.init.constant_(model[-1].bias, 300.0)
    quantiles = torch.tensor([0.1, 0.5, 0.9])

    def batch() -> tuple[Tensor, ...]:
        route = torch.randn(128, 6)
        return route, 300 + 40 * signal(route) + 12 * torch.randn(128, 1)

    def loss(route: Tensor, minutes: Tensor) -> Tensor:
        error = minutes - model(route)
        return torch.maximum(quantiles * error, (quantiles - 1) * error).mean()

    return Task(model, batch, loss)
