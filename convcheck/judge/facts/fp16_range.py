"""How close a case's activations and gradients come to fp16's largest number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from convcheck.judge.evidence import Evidence
from convcheck.trace.shadow_events import Peaks, Place

LARGEST = 65504.0
_LEAST_SCALE = 8
"""A larger factor on the loss is taken for a loss scale that the program does not report."""


@dataclass(frozen=True)
class Sizes:
    """The largest value that one operator produced in each sampled step, on any rank."""

    place: Place
    by_step: dict[int, float]

    @property
    def largest(self) -> float:
        return max(self.by_step.values())


def activations(evidence: Evidence) -> list[Sizes]:
    """The largest first. They include derivatives that the forward pass takes, which no loss scale multiplies."""
    return _by_place((x.place, peaks.step, x.size) for peaks in evidence.probed(Peaks) for x in peaks.activations)


def gradients(evidence: Evidence) -> list[Sizes]:
    """The largest first, as backward computes them: multiplied by the loss scale."""
    skipped = {x.step for trace in evidence.probe_reruns for x in trace.records if x.skipped}
    applied = (peaks for peaks in evidence.probed(Peaks) if peaks.step not in skipped)
    return _by_place((x.place, peaks.step, x.size) for peaks in applied for x in peaks.gradients)


def is_scaled(evidence: Evidence) -> bool:
    return any(x.scaler or (x.scale or 1) > 1 or (x.loss_factor or 1) > _LEAST_SCALE for x in evidence.trace.records)


def largest(sizes: list[Sizes]) -> float | None:
    return sizes[0].largest if sizes else None


def _by_place(peaks: Iterator[tuple[Place, int, float]]) -> list[Sizes]:
    found: defaultdict[Place, dict[int, float]] = defaultdict(dict)
    for place, step, size in peaks:
        found[place][step] = max(size, found[place].get(step, 0.0))
    return sorted((Sizes(*entry) for entry in found.items()), key=lambda x: -x.largest)
