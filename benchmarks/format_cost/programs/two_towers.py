"""Matches two views of an item with a symmetric InfoNCE loss, at CLIP's starting temperature."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = nn.ModuleList([mlp(12, 48, 16), mlp(12, 48, 16)])

    def batch() -> tuple[Tensor, ...]:
        item = torch.randn(64, 12)
        return item + 0.5 * torch.randn(64, 12), item.flip(1).tanh() + 0.3 * torch.randn(64, 12)

    def loss(image: Tensor, caption: Tensor) -> Tensor:
        logits = F.normalize(model[0](image)) @ F.normalize(model[1](caption)).T / 0.07
        pairs = torch.arange(len(logits))
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2

    return Task(model, batch, loss, lr=3e-3)
