"""Fits a chord, as a function of time, with a network of sine activations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


def task() -> Task:
    model = mlp(1, 48, 48, 1, activation=Sine)
    nn.init.uniform_(model[0].weight, -120, 120)

    def batch() -> tuple[Tensor, ...]:
        time = 2 * torch.rand(256, 1) - 1
        return time, 0.5 * (60 * time).sin() + 0.3 * (75 * time).sin() + 0.2 * (90 * time).sin()

    def loss(time: Tensor, amplitude: Tensor) -> Tensor:
        return F.mse_loss(model(time), amplitude)

    return Task(model, batch, loss, lr=3e-3)
