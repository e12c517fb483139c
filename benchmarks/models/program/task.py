"""What train.py needs to know of a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    model: nn.Module
    draw: Callable[[], Batch]
    loss: Callable[[nn.Module, Batch], Tensor]
    rate: float = 1e-3
    optimizer: str = "adamw"
    clip: float | None = None
    first_scale: float = 2.0**16
    evaluates: bool = False


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    """For a model of Transformers, which takes its labels with its inputs."""
    return model(**batch).loss
