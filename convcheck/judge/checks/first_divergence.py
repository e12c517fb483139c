"""Where a run first parts from the reference: the step, the part of that step, and the tensor."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from convcheck.baseline.comparison import Departure
from convcheck.core.causes import CAUSES, traits
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import BUFFER, GRADIENT, GRADIENT_TURN, LOSS, METRIC, TURNS, UNCLIPPED

_NEAR_THE_WORST = 1 / 2
"""Of the largest change in size. Clipping passes a smaller one on to tensors that have no fault."""


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


@dataclass(frozen=True)
class FirstDivergence:
    step: int
    phase: Phase
    departures: list[Departure]
    """Those of that step and phase."""
    tensor: str | None

    @property
    def turned(self) -> list[Departure]:
        return [x for x in self.departures if x.family in TURNS]


def find_first_divergence(evidence: Evidence) -> FirstDivergence | None:
    training = [x for x in evidence.comparison.departures if x.family not in (BUFFER, METRIC)]
    if not training:
        return None
    step, phase = min((x.step, _phase(x)) for x in training)
    first = [x for x in training if (x.step, _phase(x)) == (step, phase)]
    return FirstDivergence(step, phase, first, _tensor(first, phase, evidence))


def _phase(departure: Departure) -> Phase:
    if departure.family == LOSS:
        return Phase.FORWARD
    return Phase.BACKWARD if departure.family in (GRADIENT, UNCLIPPED, GRADIENT_TURN) else Phase.UPDATE


def _tensor(departures: list[Departure], phase: Phase, evidence: Evidence) -> str | None:
    tensors = [x for x in departures if x.subject]
    if not tensors:
        return None
    if phase is Phase.UPDATE:
        return max(tensors, key=lambda x: abs(x.z)).subject
    # A wrong gradient flows on into all earlier layers, so the last one is the nearest to the fault.
    worst = max(map(_change, tensors))
    turned = {x.subject for x in tensors if x.family in TURNS}
    named = turned or {x.subject for x in tensors if _change(x) >= _NEAR_THE_WORST * worst}
    return next((name for name in reversed(evidence.reference.tensors) if name in named), tensors[0].subject)


def _change(departure: Departure) -> float:
    """Above 1 it grew, and clipping can only shrink the others, by less than 1."""
    return abs(departure.value / departure.expected - 1) if departure.expected else 1.0


def causes_beyond(evidence: Evidence, phase: Phase | None, *others: str) -> tuple[str, ...]:
    """What a fault cannot explain if it first acts in that phase of a step; or with None, outside training.

    That is these other causes, and any departure that came before it could act.
    """
    first = find_first_divergence(evidence)
    came_before = first is not None and (phase is None or (first.step, first.phase) < (1, phase))
    return tuple(name for name in CAUSES if traits(name).from_bands) if came_before else others
