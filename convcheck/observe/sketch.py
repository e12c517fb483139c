"""Numeric sketches: a few numbers that tell two tensors apart, yet barely move when a tensor is rounded."""

from __future__ import annotations

import functools

import torch

_PERIOD = 8191  # a prime, so that the signs line up with no tensor's rows
_DIRECTIONS = 4


@functools.cache
def _signs(device: torch.device) -> torch.Tensor:
    # Integer draws from a generator of our own are the same on every CPU and torch release.
    draws = torch.randint(2, (_DIRECTIONS, _PERIOD), generator=torch.Generator().manual_seed(1), device="cpu")
    return (draws * 2 - 1).float().to(device)


def sketch(rows: torch.Tensor) -> torch.Tensor:
    """The sum of squares, then projections on fixed signs. Each adds up over rows, whatever their order or split."""
    rows = rows.detach().float().reshape(len(rows), -1)
    total = rows.sum(0)
    folded = torch.nn.functional.pad(total, (0, -len(total) % _PERIOD)).view(-1, _PERIOD).sum(0)
    return torch.cat([rows.square().sum().view(1), (_signs(rows.device) * folded).sum(1)])
