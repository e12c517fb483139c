"""Improves a discrete policy on logged actions, with PPO's clipped ratio. The loss starts near zero and is negative."""

import torch
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(6, 48, 4, activation=nn.Tanh)

    def batch() -> tuple[Tensor, ...]:
        state, action = torch.randn(256, 6), torch.randint(4, (256, 1))
        reward = state.gather(1, action) + 0.3 * torch.randn(256, 1)
        return state, action, reward - reward.mean()

    def loss(state: Tensor, action: Tensor, advantage: Tensor) -> Tensor:
        ratio = model(state).float().softmax(1).gather(1, action) / 0.25
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    return Task(model, batch, loss, lr=3e-3)
