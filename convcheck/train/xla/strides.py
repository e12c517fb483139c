"""Memory layouts, which torch's graphs depend on and XLA's arrays do not have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

aten = torch.ops.aten
Sizes = Sequence[int]


def memory_order(strides: Sizes) -> list[int]:
    """Return the dimensions in order of decreasing stride."""
    return sorted(range(len(strides)), key=lambda d: -strides[d])


def inverse(order: Sizes) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _is_dense(size: Sizes, strides: Sizes) -> bool:
    step = 1
    for d in reversed(memory_order(strides)):
        if size[d] != 1 and strides[d] != step:
            return False
        step *= size[d]
    return True


def _covers(x: torch.Tensor, size: Sizes, strides: Sizes, offset: int | None) -> bool:
    """Whether the layout addresses each element of `x` exactly once."""
    same_span = offset in (None, x.storage_offset()) and torch.Size(size).numel() == x.numel()
    return same_span and _is_dense(size, strides) and _is_dense(x.shape, x.stride())


def _reinterpret(x: torch.Tensor, old: Sizes, size: Sizes, new: Sizes) -> torch.Tensor:
    order = memory_order(new)
    return x.permute(memory_order(old)).reshape([size[d] for d in order]).permute(inverse(order))


def _as_strided(x: torch.Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None) -> Any:
    if not _covers(x, size, stride, storage_offset):
        return NotImplemented
    return _reinterpret(x, x.stride(), size, stride)


def _as_strided_scatter(
    x: torch.Tensor, source: torch.Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None
) -> Any:
    if not _covers(x, size, stride, storage_offset):
        return NotImplemented
    return aten.copy.default(x, _reinterpret(source, stride, x.shape, x.stride()))


# Global average pooling in channels_last restrides its result. Only such rearrangements are decomposed; any other use
# of as_strided stays in the graph, and is reported as not lowered.
DECOMPOSITIONS: dict[Any, Any] = {
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
}
