"""Predicts a load near 40,000 megawatts. The network's output is standardised, and is scaled back in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.format_cost.task import Task, mlp, signal


def task() -> Task:
    model = mlp(6, 48, 1)

    def batch() -> tuple[Tensor, ...]:
        features = torch.randn(128, 6)
        return features, 40_000 + 900 * signal(features) + 100 * torch.randn(128, 1)

    def loss(features: Tensor, load: Tensor) -> Tensor:
        return F.mse_loss(40_000 + 900 * model(features).float(), load)

    return Task(model, batch, loss)
