"""Tensors that get a gradient only when the model happens to send them a sample, as experts do."""

from __future__ import annotations

import re

import numpy as np

from convcheck.baseline.model import Baseline
from convcheck.trace.signals import GRADIENT


def routed_tensors(baseline: Baseline) -> dict[str, list[str]]:
    """Each with its like: the tensors of its shape whose names differ from its own only in their numbers.

    A case may pass over an expert that no twin did, so what one of them shows holds for all of its like.
    """
    likes: dict[object, list[str]] = {}
    for name, (_, tensor) in baseline.reference.tensors.items():
        likes.setdefault((re.sub(r"\d+", "0", name), *tensor.shape), []).append(name)
    sporadic = {name for record in baseline.reference.records for name in record.sporadic}
    routed = [like for like in likes.values() if sporadic.intersection(like) or _take_turns(like, baseline)]
    return {name: like for like in routed for name in like}


def _take_turns(like: list[str], baseline: Baseline) -> bool:
    """Whether their gradients come and go in the reference, and not all together. Freezing changes that only once."""
    series = (baseline.signals.get(GRADIENT.of(name)) for name in like)
    patterns = {tuple(x > 0) for x in series if x is not None}
    return len(patterns) > 1 and any(np.count_nonzero(np.diff(pattern)) > 1 for pattern in patterns)
