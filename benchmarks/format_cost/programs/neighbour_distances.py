"""Learns an embedding that keeps the distances between neighbours. They come from a Gram matrix, as is usual."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(6, 48, 8)

    def batch() -> tuple[Tensor, ...]:
        points = torch.randn(16, 1, 6) + 0.1 * torch.randn(16, 8, 6)
        return points, (points[:, :, None] - points[:, None]).square().sum(3)

    def loss(points: Tensor, squared_distances: Tensor) -> Tensor:
        embedded = model(points)
        gram = (embedded @ embedded.mT).float()
        norms = gram.diagonal(dim1=1, dim2=2)
        return F.mse_loss(norms[:, :, None] + norms[:, None] - 2 * gram, squared_distances)

    return Task(model, batch, loss)
