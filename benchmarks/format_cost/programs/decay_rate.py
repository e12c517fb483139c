"""Finds the rate k in u' = -k u from noisy measurements. The derivative comes from autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(1, 32, 32, 1, activation=nn.Tanh)
    model.rate = nn.Parameter(torch.tensor(1.0))

    def batch() -> tuple[Tensor, ...]:
        time = 2 * torch.rand(128, 1)
        return time.requires_grad_(), (-1.5 * time.detach()).exp() + 0.05 * torch.randn(128, 1)

    def loss(time: Tensor, measured: Tensor) -> Tensor:
        u = model(time)
        (slope,) = torch.autograd.grad(u.sum(), time, create_graph=True)
        return F.mse_loss(u, measured) + 0.3 * (slope + model.rate * u).square().mean()

    return Task(model, batch, loss)
