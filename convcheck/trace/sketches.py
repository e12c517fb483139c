"""The keys under which a step's inputs and targets are sketched, and how two sketches compare."""

from __future__ import annotations

import math

from convcheck.trace.events import Inputs

TOLERANCE = 0.03
"""Of a tensor's norm. Rounding to bf16 moves a projection by less than 1% of it, and other values by about 140%."""
_PER_ROOT_OF_ROWS = 2**-8
"""Inputs may have been rounded to half precision, and equal pixels of different samples then round alike."""
_INTEGERS = 1e-3
"""Sketches of integers differ only by the order of their sums."""
_NEGLIGIBLE = 1e-6
"""A tensor of zeros has no norm to take a share of."""

LABELS = "labels"
"""Ends the key of whole-number targets. Their sketch is exact: how many count, and the sum of their hashes."""
BY_SAMPLE = " by sample"
"""After the key of some targets, names the sketch that ties each of them to its own sample of the input."""
SEVERAL_FORWARDS = "several_forwards"
"""Among a step's notes, once the model has run twice before one backward."""


def input_key(is_float: bool, sample_shape: list[int], earlier: int) -> str:
    """Such as `int[16]`, and `int[16]#2` for the next input of that kind and shape."""
    key = f"{'float' if is_float else 'int'}{sample_shape}"
    return f"{key}#{earlier + 1}" if earlier else key


def shape_of(key: str) -> str:
    return key[key.find("[") :].partition("#")[0]


def is_integer(key: str) -> bool:
    return key.startswith("int[")


def same_sketch(ours: list[float], theirs: list[float], tolerance: float = TOLERANCE) -> bool:
    if not ours or not theirs:
        return True
    sizes = math.sqrt(abs(ours[0])), math.sqrt(abs(theirs[0]))
    gaps = [sizes[0] - sizes[1], *(a - b for a, b in zip(ours[1:], theirs[1:], strict=False))]
    return all(abs(gap) <= tolerance * max(sizes) + _NEGLIGIBLE for gap in gaps)


def same_data(key: str, ours: Inputs, theirs: Inputs, share: float = 1.0) -> bool:
    """Within this share of what rounding explains. Values that are not finite have a check of their own."""
    if not all(map(math.isfinite, [*ours.sketch, *theirs.sketch])):
        return True
    if key.endswith(LABELS):  # the rows include padding, which depends on how a batch is split
        return ours.sketch == theirs.sketch
    tolerance = _INTEGERS if is_integer(key) else TOLERANCE + _PER_ROOT_OF_ROWS * math.sqrt(ours.rows)
    return ours.rows == theirs.rows and same_sketch(ours.sketch, theirs.sketch, share * tolerance)
