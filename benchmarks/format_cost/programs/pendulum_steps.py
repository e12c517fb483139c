"""Learns a pendulum's next state, 10 ms later, with a linear layer for most of it and a network for the rest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    linear, correction = nn.Linear(2, 2), mlp(2, 48, 2)
    nn.init.eye_(linear.weight)
    nn.init.zeros_(linear.bias)
    interval = 0.01

    def batch() -> tuple[Tensor, ...]:
        state = 2 * torch.randn(128, 2)
        angle, speed = state.unbind(1)
        return state, state + interval * torch.stack([speed, -9.8 * angle.sin()], 1)

    def loss(state: Tensor, next_state: Tensor) -> Tensor:
        return F.mse_loss(linear(state) + 0.1 * correction(state), next_state) / interval**2

    return Task(nn.ModuleList([linear, correction]), batch, loss)
