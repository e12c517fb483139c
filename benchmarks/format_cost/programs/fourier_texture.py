"""Fits a fine texture from random Fourier features. Their phases come from a matmul, which autocast rounds."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    model = mlp(96, 48, 1, activation=nn.ReLU)
    frequencies = 40 * constants(2, 48)

    def batch() -> tuple[Tensor, ...]:
        position = torch.rand(256, 2)
        shade = (position[:, :, None] * frequencies[:, :6]).sum(1).sin().mean(1, keepdim=True)
        return position, shade + 0.02 * torch.randn(256, 1)

    def loss(position: Tensor, shade: Tensor) -> Tensor:
        phases = position @ frequencies
        return F.mse_loss(model(torch.cat([phases.sin(), phases.cos()], 1)), shade)

    return Task(model, batch, loss, lr=3e-3)
