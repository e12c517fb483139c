"""Finds where a run first leaves its bands: the step, the phase of that step, and the tensor.

Every later departure may be only an effect, so the checks that use bands examine only that point.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from convcheck.baseline.comparison import Departure
from convcheck.core.causes import CAUSES, traits
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import BUFFER, DIRECTIONS, GRADIENT, GRADIENT_DIRECTION, LOSS, METRIC, UNCLIPPED

_SHARE_OF_WORST_CHANGE = 1 / 2
"""A gradient that changed by less than this share of the largest change is not blamed: clipping may have shrunk it."""


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


@dataclass(frozen=True)
class FirstDeparture:
    step: int
    phase: Phase
    departures: list[Departure]
    """The signals that leave their bands in that step and phase."""
    tensor: str | None
    """The tensor that is probably nearest to the fault."""

    @property
    def direction_departures(self) -> list[Departure]:
        return [x for x in self.departures if x.family in DIRECTIONS]


def find_first_departure(evidence: Evidence) -> FirstDeparture | None:
    """Find the first departure, ignoring buffers and held-out metrics. Return None if there is none."""
    training = [x for x in evidence.comparison.departures if x.family not in (BUFFER, METRIC)]
    if not training:
        return None
    step, phase = min((x.step, _phase_of(x)) for x in training)
    first = [x for x in training if (x.step, _phase_of(x)) == (step, phase)]
    return FirstDeparture(step, phase, first, _find_nearest_tensor(first, phase, evidence))


def causes_beyond(evidence: Evidence, phase: Phase | None, *others: str) -> tuple[str, ...]:
    """Return the causes that a suspect cannot explain, for `Suspect.cannot_explain`.

    `phase` is the part of a step in which the suspect first acts, or None if it acts outside training. If the run
    diverged before that, return every cause that comes from the bands. Otherwise return only `others`.
    """
    first = find_first_departure(evidence)
    diverged_before = first is not None and (phase is None or (first.step, first.phase) < (1, phase))
    return tuple(name for name in CAUSES if traits(name).from_bands) if diverged_before else others


def _phase_of(departure: Departure) -> Phase:
    if departure.family == LOSS:
        return Phase.FORWARD
    return Phase.BACKWARD if departure.family in (GRADIENT, UNCLIPPED, GRADIENT_DIRECTION) else Phase.UPDATE


def _find_nearest_tensor(departures: list[Departure], phase: Phase, evidence: Evidence) -> str | None:
    per_tensor = [x for x in departures if x.subject]
    if not per_tensor:
        return None
    if phase is Phase.UPDATE:
        return max(per_tensor, key=lambda x: abs(x.z)).subject
    # A wrong gradient flows on into all earlier layers, so the last affected layer is the nearest to the fault.
    least_change = _SHARE_OF_WORST_CHANGE * max(map(_relative_change, per_tensor))
    affected = {x.subject for x in per_tensor if x.family in DIRECTIONS}
    affected = affected or {x.subject for x in per_tensor if _relative_change(x) >= least_change}
    return next((name for name in reversed(evidence.reference.tensors) if name in affected), per_tensor[0].subject)


def _relative_change(departure: Departure) -> float:
    return abs(departure.value / departure.expected - 1) if departure.expected else 1.0
