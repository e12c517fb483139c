"""Fits a noisy colour image from a positional encoding, whose phases are elementwise products and stay in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    model = mlp(20, 48, 48, 3, activation=nn.ReLU)
    octaves = torch.pi * 2.0 ** torch.arange(5)

    def batch() -> tuple[Tensor, ...]:
        position = torch.rand(256, 2)
        colour = 0.5 + 0.4 * (8 * position[:, :, None] * constants(2, 3)).sum(1).sin()
        return position, colour + 0.03 * torch.randn(256, 3)

    def loss(position: Tensor, colour: Tensor) -> Tensor:
        phases = (position[:, :, None] * octaves).flatten(1)
        return F.mse_loss(model(torch.cat([phases.sin(), phases.cos()], 1)).sigmoid(), colour)

    return Task(model, batch, loss)
