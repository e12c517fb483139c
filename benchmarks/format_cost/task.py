"""What a program gives to the training loop, and the parts that several programs are built from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    model: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]
    """Draws a new batch, outside autocast."""
    loss: Callable[..., Tensor]
    """Computes the loss from the batch's tensors, under autocast."""
    lr: float = 1e-2
    steps: int = 1000
    after_pretraining: Callable[[], object] = lambda: None
    """For a program that starts from a checkpoint: changes the weights before they are saved."""


def mlp(*widths: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def constants(*shape: int) -> Tensor:
    """Return normal samples that are the same under every seed, for defining a synthetic dataset."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def signal(x: Tensor) -> Tensor:
    """Return a smooth function of four features. For standard normal features, its standard deviation is near 1."""
    return 0.7 * x[:, :1] + x[:, 1:2].sin() * 0.8 + 0.4 * x[:, 2:3] * x[:, 3:4].tanh()
