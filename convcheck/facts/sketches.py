"""Compares the sketches of two tensors."""

from __future__ import annotations

import math

from convcheck.trace.events import Tensor

_TOLERANCE = 0.03
"""Of a tensor's norm. Rounding to bf16 moves a projection by less than 1% of it, and other values by about 140%."""
_NEGLIGIBLE = 1e-6
"""A tensor of zeros has no norm to take a share of."""


def same_sketch(ours: list[float], theirs: list[float], tolerance: float = _TOLERANCE) -> bool:
    if not ours or not theirs:
        return True
    sizes = math.sqrt(abs(ours[0])), math.sqrt(abs(theirs[0]))
    gaps = [sizes[0] - sizes[1], *(a - b for a, b in zip(ours[1:], theirs[1:], strict=False))]
    return all(abs(gap) <= tolerance * max(sizes) + _NEGLIGIBLE for gap in gaps)


def same_values(ours: Tensor, theirs: Tensor) -> bool:
    return same_sketch(ours.start, theirs.start)
