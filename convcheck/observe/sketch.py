"""Numeric sketches: a few numbers that tell two tensors apart, yet barely move when a tensor is rounded."""

from __future__ import annotations

import functools
import math

import torch

from convcheck.observe.measure import norm
from convcheck.observe.shards import Part

_PERIOD = 8191  # a prime, so that the signs line up with no tensor's rows
_DIRECTIONS = 4
_COLUMNS = 1021  # a prime too
_PROJECTIONS = 16
"""With so many, a distance between two directions is known to a fifth."""
_AT_ONCE = 2**22
"""Elements of a shard whose indices are in memory together."""


@functools.cache
def _signs(device: torch.device) -> torch.Tensor:
    # Integer draws from a generator of our own are the same on every CPU and torch release.
    draws = torch.randint(2, (_DIRECTIONS, _PERIOD), generator=torch.Generator().manual_seed(1), device="cpu")
    return (draws * 2 - 1).float().to(device)


def sketch(rows: torch.Tensor) -> torch.Tensor:
    """The sum of squares, then projections on fixed signs. Each adds up over rows, whatever their order or split."""
    rows = rows.detach().float().reshape(len(rows), -1)
    total = rows[0] if len(rows) == 1 else rows.sum(0)
    folded = torch.nn.functional.pad(total, (0, -len(total) % _PERIOD)).view(-1, _PERIOD).sum(0)
    return torch.cat([rows.square().sum().view(1), (_signs(rows.device) * folded).sum(1)])


def sketch_of_part(values: torch.Tensor, part: Part | None) -> torch.Tensor:
    """The sketches of a tensor's parts add up to that of the whole."""
    if part is None:
        # In pieces, since a large embedding's temporaries would each be new memory.
        return torch.stack([sketch(x[None]) for x in values.reshape(-1).split(512 * _PERIOD)]).sum(0)
    flat = values.reshape(-1).float()
    folded = _folded_part(flat, part, _PERIOD, signed=False)
    return torch.cat([flat.square().sum().view(1), (_signs(flat.device) * folded).sum(1)])


def _folded_part(flat: torch.Tensor, part: Part, period: int, signed: bool) -> torch.Tensor:
    """Each element is added where folding the whole tensor would put it."""
    folded = flat.new_zeros(period)
    for start in range(0, len(flat), _AT_ONCE):
        values = flat[start : start + _AT_ONCE]
        at = part.indices(start, start + len(values), flat.device)
        folded.index_add_(0, at % period, values * _signs(flat.device)[0][at % _PERIOD] if signed else values)
    return folded


@functools.cache
def _column_signs(device: torch.device) -> torch.Tensor:
    draws = torch.randint(2, (_PROJECTIONS, _COLUMNS), generator=torch.Generator().manual_seed(2), device="cpu")
    return (draws * 2 - 1).float().to(device)


@torch.no_grad()
def direction(tensor: torch.Tensor, part: Part | None = None) -> torch.Tensor:
    """Projections of the elements in their logical order on fixed signs, over the norm. All zero for a zero tensor.

    A large tensor is first folded, under signs of another period, so that one pass serves all projections. There is
    no matmul, which autocast, TF32 or a twin would round. Times their norms, the projections of a tensor's parts
    add up to the whole's.
    """
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1).float()
    rows, rest = divmod(len(flat), _COLUMNS)
    folded = flat
    if part:
        folded = _folded_part(flat, part, _COLUMNS, signed=math.prod(part.shape) >= _COLUMNS)
    elif rows:
        signed = _signs(flat.device)[0].repeat(len(flat) // _PERIOD + 1)[: len(flat)].mul_(flat)
        folded = signed[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0)
        folded[:rest] += signed[rows * _COLUMNS :]
    size = norm(flat)
    return torch.where(size > 0, (_column_signs(flat.device)[:, : len(folded)] * folded).sum(1) / size, 0.0)
