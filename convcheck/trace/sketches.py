"""Compares tensors by their sketches, and defines the keys under which a step's inputs and targets are stored.

A sketch is a tensor's squared norm followed by a few fixed projections. Rounding barely changes it, and different
values change it completely, so two runs can be compared without storing their tensors.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass

from convcheck.trace.events import Inputs

TOLERANCE = 0.03
"""A share of the norm. Rounding to bf16 moves a projection by less than 1%, and different values by about 140%."""
_TOLERANCE_PER_ROOT_OF_ROWS = 2**-8
"""Added per sqrt(rows). Equal pixels of different samples round alike in half precision, so their errors add up."""
_INTEGER_TOLERANCE = 1e-3
"""Sketches of equal integers differ only by the order of their sums."""
_ABSOLUTE_TOLERANCE = 1e-6
"""For a tensor of zeros, whose norm allows no relative tolerance."""

LABELS = "labels"
"""The last word in the key of integer targets. Their sketch is exact: their count, and the sum of their hashes."""
BY_SAMPLE = " by sample"
"""Appended to a key of targets, this names the sketch that pairs each target with its input sample."""
SEVERAL_FORWARDS = "several_forwards"
"""A key in a step's notes, set once the model has run twice before one backward pass."""


@dataclass(frozen=True)
class InputKey:
    """Identifies one of the model's inputs. Traces store it as text, such as `int[16]` or `int[16]#2`."""

    is_float: bool
    shape: tuple[int, ...]
    """The shape of one sample."""
    index: int = 0
    """The number of earlier inputs with the same kind and shape."""

    def __str__(self) -> str:
        text = f"{'float' if self.is_float else 'int'}{list(self.shape)}"
        return f"{text}#{self.index + 1}" if self.index else text

    @staticmethod
    @functools.cache
    def parse(text: str) -> InputKey:
        head, _, number = text.partition("#")
        shape = tuple(map(int, re.findall(r"\d+", head)))
        return InputKey(head.startswith("float"), shape, int(number) - 1 if number.isdecimal() else 0)


def holds_labels(key: str) -> bool:
    return key.endswith(LABELS)


def same_sketch(a: list[float], b: list[float], tolerance: float = TOLERANCE) -> bool:
    """An empty sketch, of a tensor that could not be measured, matches any other."""
    if not a or not b:
        return True
    norms = math.sqrt(abs(a[0])), math.sqrt(abs(b[0]))
    gaps = [norms[0] - norms[1], *(x - y for x, y in zip(a[1:], b[1:], strict=False))]
    return all(abs(gap) <= tolerance * max(norms) + _ABSOLUTE_TOLERANCE for gap in gaps)


def same_inputs(a: Inputs, b: Inputs, is_float: bool, share: float = 1.0) -> bool:
    """Whether two batches agree within this share of what rounding explains."""
    if not all(map(math.isfinite, [*a.sketch, *b.sketch])):
        return True  # non-finite values have a check of their own
    tolerance = TOLERANCE + _TOLERANCE_PER_ROOT_OF_ROWS * math.sqrt(a.rows) if is_float else _INTEGER_TOLERANCE
    return a.rows == b.rows and same_sketch(a.sketch, b.sketch, share * tolerance)


def same_targets(key: str, a: Inputs, b: Inputs, share: float = 1.0) -> bool:
    if holds_labels(key):  # their rows include padding, which depends on how the batch is split
        return a.sketch == b.sketch
    return same_inputs(a, b, is_float=True, share=share)
