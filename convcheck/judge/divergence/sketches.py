"""Arithmetic on sketches: their distance, and their sums over the ranks and micro-batches that share a batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from convcheck.trace.flow_events import Flow, Result, Sketch
from convcheck.trace.reader import Trace

Vector = NDArray[np.float64]
Key = TypeVar("Key", bound=Hashable)


def results_of(trace: Trace) -> list[Result]:
    return [x for flow in trace.probed(Flow) for x in flow.results]


def distance(actual: Vector, expected: Vector) -> float:
    """Return the norm of the difference, as a share of the expected norm. Against zero, any other value gives 1."""
    size = np.linalg.norm(expected) or np.linalg.norm(actual)
    return float(np.linalg.norm(actual - expected) / size) if size else 0.0


def total_projections(parts: list[Sketch]) -> Vector:
    total: Vector = np.sum([x.projections for x in parts], axis=0)
    return total


def moments(parts: list[Sketch]) -> Vector:
    """Return the mean, the mean magnitude and the root mean square of all the parts' elements together."""
    mean, magnitude, square = np.sum([x.sums for x in parts], axis=0) / max(sum(x.elements for x in parts), 1)
    return np.array([mean, magnitude, math.sqrt(square)])


def numbered(keys: Iterable[Key]) -> Iterator[tuple[Key, int]]:
    """Pair each key with the number of equal keys before it."""
    seen: Counter[Key] = Counter()
    for key in keys:
        yield key, seen[key]
        seen[key] += 1
