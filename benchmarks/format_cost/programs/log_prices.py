"""Predicts the logarithm of a house's price, which is near 12.6, to about 2%."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(6, 48, 1)
    nn.init.constant_(model[-1].bias, 12.6)

    def batch() -> tuple[Tensor, ...]:
        features = torch.randn(128, 6)
        return features, 12.6 + 0.35 * signal(features) + 0.02 * torch.randn(128, 1)

    def loss(features: Tensor, log_price: Tensor) -> Tensor:
        return F.mse_loss(model(features), log_price)

    return Task(model, batch, loss)
