"""The case starts from the reference's weights."""

from __future__ import annotations

import math

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Verdicts, more
from convcheck.trace.events import Tensor

# Of a tensor's norm. Rounding to bf16 moves a projection by less than 1% of it, and other values by about 140%.
_TOLERANCE = 0.03


def same_sketch(ours: list[float], theirs: list[float], tolerance: float = _TOLERANCE) -> bool:
    if not ours or not theirs:
        return True
    sizes = math.sqrt(abs(ours[0])), math.sqrt(abs(theirs[0]))
    gaps = [sizes[0] - sizes[1], *(a - b for a, b in zip(ours[1:], theirs[1:], strict=False))]
    return all(abs(gap) <= tolerance * max(sizes) + 1e-6 for gap in gaps)


def same_values(ours: Tensor, theirs: Tensor) -> bool:
    return same_sketch(ours.start, theirs.start)


def check(evidence: Evidence) -> Verdicts:
    ours, theirs = evidence.trace.tensors, evidence.reference.tensors
    differing = [name for name in theirs if name in ours and not same_values(ours[name][1], theirs[name][1])]
    if differing:
        yield Finding(
            "starting-weights",
            1,
            differing[0],
            f"{differing[0]} starts from other values than in the reference.{more(len(differing) - 1, 'tensor')}\n"
            "Use the same seed and initialisation, draw nothing extra before building it, and load no checkpoint.",
        )
