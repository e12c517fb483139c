"""Predicts the mean and the variance of a precise voltmeter's reading near 5 volts, by Gaussian likelihood."""

import torch
from torch import Tensor

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(4, 48, 2)
    model[-1].bias.data = torch.tensor([5.0, -2.0])

    def batch() -> tuple[Tensor, ...]:
        settings = torch.randn(128, 4)
        return settings, 5 + 0.1 * signal(settings) + 0.004 * torch.randn(128, 1)

    def loss(settings: Tensor, volts: Tensor) -> Tensor:
        mean, log_std = model(settings).float().chunk(2, 1)
        return (log_std + 0.5 * ((volts - mean) / log_std.exp()).square()).mean()

    return Task(model, batch, loss, lr=3e-3)
