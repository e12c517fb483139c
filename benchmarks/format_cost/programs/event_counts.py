"""Poisson regression on counts near 20,000, with the deviance as its loss. The network gives the log of the rate."""

import torch
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(6, 48, 1)
    nn.init.constant_(model[-1].bias, 10.0)

    def batch() -> tuple[Tensor, ...]:
        features = torch.randn(128, 6)
        return features, torch.poisson((10 + 0.2 * signal(features)).exp())

    def loss(features: Tensor, counts: Tensor) -> Tensor:
        log_rate = model(features).float()
        return 2 * (counts * (counts.log() - log_rate) - counts + log_rate.exp()).mean()

    return Task(model, batch, loss, steps=2000)
