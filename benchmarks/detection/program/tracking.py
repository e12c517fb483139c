"""What a loop keeps beside its model, and training never reads."""

from __future__ import annotations

import copy

import torch
from data import IGNORED
from torch import Tensor, nn

AVERAGE_DECAY = 0.9999
"""As diffusion models have it."""


class Accuracy(nn.Module):
    """Counts each time that it is called, as torchmetrics' modules do."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("right", torch.tensor(0))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.right += (logits.argmax(-1) == targets).sum()
        self.seen += (targets != IGNORED).sum()
        return self.right / self.seen


class Average:
    """A moving average of the weights, in a copy of the model."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model = copy.deepcopy(model).to(dtype).requires_grad_(False)

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        for kept, weight in zip(self.model.parameters(), model.parameters(), strict=True):
            kept.lerp_(weight.to(kept.dtype), 1 - AVERAGE_DECAY)
