"""Learns a state's value by temporal differences. With a reward near 1 and a discount of 0.99, values are near 100."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(4, 48, 1)
    nn.init.constant_(model[-1].bias, 100.0)

    def batch() -> tuple[Tensor, ...]:
        state = torch.randn(128, 4)
        return state, 1 + 0.5 * signal(state), 0.6 * state + 0.1 * torch.randn(128, 4)

    def loss(state: Tensor, reward: Tensor, next_state: Tensor) -> Tensor:
        value, next_value = model(torch.stack([state, next_state])).float()
        return F.smooth_l1_loss(value, reward + 0.99 * next_value.detach())

    return Task(model, batch, loss)
