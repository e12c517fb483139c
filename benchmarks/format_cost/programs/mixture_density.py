"""A mixture of four Gaussians for an inverse problem that has several answers. Its loss falls below zero."""

import torch
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(1, 32, 32, 12, activation=nn.Tanh)

    def batch() -> tuple[Tensor, ...]:
        cause = torch.rand(128, 1)
        return cause + 0.3 * (2 * torch.pi * cause).sin() + 0.05 * torch.randn(128, 1), cause

    def loss(effect: Tensor, cause: Tensor) -> Tensor:
        weights, means, log_stds = model(effect).float().chunk(3, 1)
        log_densities = -log_stds - 0.5 * ((cause - means) / log_stds.exp()).square()
        return -(weights.log_softmax(1) + log_densities).logsumexp(1).mean()

    return Task(model, batch, loss)
