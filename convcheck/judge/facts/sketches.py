"""Compares the sketches of two tensors."""

from __future__ import annotations

from convcheck.trace.events import Tensor
from convcheck.trace.sketches import same_sketch


def same_values(ours: Tensor, theirs: Tensor) -> bool:
    return same_sketch(ours.start, theirs.start)
