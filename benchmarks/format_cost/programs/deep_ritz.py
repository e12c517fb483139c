"""Solves Poisson's equation on a square by minimising its energy, which is negative."""

import torch
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(2, 32, 32, 1, activation=nn.Tanh)

    def batch() -> tuple[Tensor, ...]:
        points = torch.rand(256, 2)
        return points.requires_grad_(), 20 * (torch.pi * points.detach()).sin().prod(1)

    def loss(points: Tensor, source: Tensor) -> Tensor:
        x, y = points.unbind(1)
        u = 16 * x * (1 - x) * y * (1 - y) * model(points)[:, 0]
        (gradient,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        return (0.5 * gradient.square().sum(1) - source * u).mean()

    return Task(model, batch, loss, lr=3e-3)
