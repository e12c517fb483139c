"""Solves 0.2 u'' = u' with u(0) = 20.3 and u(1) = 21.2, a temperature in a flow. Derivatives come from autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(1, 32, 32, 1, activation=nn.Tanh)
    nn.init.constant_(model[-1].bias, 20.0)
    ends = torch.tensor([[0.0], [1.0]])

    def batch() -> tuple[Tensor, ...]:
        return torch.rand(64, 1).requires_grad_(), ends, torch.tensor([[20.3], [21.2]])

    def loss(x: Tensor, walls: Tensor, temperatures: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (0.2 * curvature - slope).square().mean() + 10 * F.mse_loss(model(walls), temperatures)

    return Task(model, batch, loss)
