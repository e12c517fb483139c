"""Finds a rare class with a focal loss, which is small from the start."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(8, 48, 48, 1, activation=nn.GELU)
    nn.init.constant_(model[-1].bias, -3.0)

    def batch() -> tuple[Tensor, ...]:
        features = torch.randn(256, 8)
        return features, (signal(features) + 0.3 * torch.randn(256, 1) > 1.7).float()

    def loss(features: Tensor, is_fraud: Tensor) -> Tensor:
        entropy = F.binary_cross_entropy_with_logits(model(features), is_fraud, reduction="none")
        return ((1 - (-entropy).exp()).square() * entropy).mean()

    return Task(model, batch, loss, lr=3e-3)
