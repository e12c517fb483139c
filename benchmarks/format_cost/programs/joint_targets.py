"""Improves a narrow Gaussian policy over joint angles near 2.5 radians, with PPO's ratio to a logged controller."""

import torch
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(6, 48, 4, activation=nn.Tanh)
    nn.init.zeros_(model[-1].weight)
    nn.init.constant_(model[-1].bias, 2.5)
    std = 0.02

    def batch() -> tuple[Tensor, ...]:
        state, noise = torch.randn(256, 6), torch.randn(256, 4)
        reward = -(noise - state[:, :4].tanh()).square().sum(1)
        return state, 2.5 + std * noise, -0.5 * noise.square().sum(1), (reward - reward.mean()) / reward.std()

    def loss(state: Tensor, action: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        log_prob = -0.5 * ((action - model(state).float()) / std).square().sum(1)
        ratio = (log_prob - old_log_prob).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    return Task(model, batch, loss, lr=1e-4)
