"""Tells a city's district from latitude and longitude in degrees. BatchNorm follows the first layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    model = nn.Sequential(nn.Linear(2, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), mlp(32, 32, 6))
    centres = constants(6, 2)

    def batch() -> tuple[Tensor, ...]:
        offset = torch.randn(128, 2)
        district = (offset[:, None] - centres).square().sum(2).argmin(1)
        return torch.tensor([48.86, 2.35]) + 0.2 * offset, district

    def loss(degrees: Tensor, district: Tensor) -> Tensor:
        return F.cross_entropy(model(degrees), district)

    return Task(model, batch, loss)
