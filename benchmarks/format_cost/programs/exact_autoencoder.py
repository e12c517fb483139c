"""A linear autoencoder of data that fits its code exactly, so that in fp32 the loss falls to almost nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    model = mlp(16, 8, 16, activation=nn.Identity)
    basis = constants(4, 16)

    def batch() -> tuple[Tensor, ...]:
        return ((torch.randn(128, 4, 1) * basis).sum(1),)

    def loss(x: Tensor) -> Tensor:
        return F.mse_loss(model(x), x)

    return Task(model, batch, loss)
