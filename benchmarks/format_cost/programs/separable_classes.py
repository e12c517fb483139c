"""Classifies clusters that do not overlap, so that the loss falls towards zero."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    model = mlp(16, 48, 48, 6, activation=nn.ReLU)
    centres = constants(6, 16)

    def batch() -> tuple[Tensor, ...]:
        labels = torch.randint(6, (128,))
        return centres[labels] + 0.3 * torch.randn(128, 16), labels

    def loss(features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(features), labels)

    return Task(model, batch, loss)
