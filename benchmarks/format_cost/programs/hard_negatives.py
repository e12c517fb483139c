"""Trains a retriever on batches of near-duplicates, at a low temperature. All its cosines are close to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(12, 48, 16)

    def batch() -> tuple[Tensor, ...]:
        documents = torch.randn(8, 1, 12) + 0.04 * torch.randn(8, 16, 12)
        return documents + 0.02 * torch.randn(8, 16, 12), documents

    def loss(queries: Tensor, documents: Tensor) -> Tensor:
        cosines = F.normalize(model(queries), dim=2) @ F.normalize(model(documents), dim=2).mT
        return F.cross_entropy(cosines.flatten(0, 1).float() / 0.005, torch.arange(16).repeat(8))

    return Task(model, batch, loss, lr=3e-3)
