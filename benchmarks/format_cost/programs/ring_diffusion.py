"""A diffusion model of points on a ring predicts the noise that was added to them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(3, 48, 48, 2)

    def batch() -> tuple[Tensor, ...]:
        time, noise = torch.rand(256, 1), torch.randn(256, 2)
        points = 2 * F.normalize(torch.randn(256, 2))
        angle = time * torch.pi / 2
        return torch.cat([angle.cos() * points + angle.sin() * noise, time], 1), noise

    def loss(noisy: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(model(noisy), noise)

    return Task(model, batch, loss)
