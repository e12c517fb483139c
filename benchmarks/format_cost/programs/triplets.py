"""Learns an embedding of 20 identities with a triplet loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    model = mlp(16, 48, 8, activation=nn.ReLU)
    identities = constants(20, 16)

    def batch() -> tuple[Tensor, ...]:
        own = torch.randint(20, (96,))
        other = (own + torch.randint(1, 20, (96,))) % 20
        return tuple(identities[x] + torch.randn(96, 16) for x in (own, own, other))

    def loss(anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return F.triplet_margin_loss(*F.normalize(model(torch.stack([anchor, positive, negative])), dim=2), margin=0.5)

    return Task(model, batch, loss, lr=3e-3)
