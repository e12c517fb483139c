"""A variational autoencoder of binary patterns."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants, mlp


def task() -> Task:
    encoder, decoder = mlp(32, 48, 8), mlp(4, 48, 32)
    patterns = (3 * constants(10, 32)).sigmoid()

    def batch() -> tuple[Tensor, ...]:
        return patterns[torch.randint(10, (64,))].bernoulli(), torch.randn(64, 4)

    def loss(pixels: Tensor, noise: Tensor) -> Tensor:
        mean, log_variance = encoder(pixels).float().chunk(2, 1)
        logits = decoder(mean + noise * (log_variance / 2).exp())
        divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
        return (F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") + divergence) / len(pixels)

    return Task(nn.ModuleList([encoder, decoder]), batch, loss, lr=3e-3)
