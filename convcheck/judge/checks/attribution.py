"""Decides whether a line's rounding error accounts for a run's departure from its bands, by comparing their sizes.

Every mixed-precision program has lines that round, so one that merely exists must not be blamed for a wrong gradient.
"""

from __future__ import annotations

import math

from convcheck.baseline.comparison import Departure
from convcheck.core.findings import percent
from convcheck.core.formats import FORMATS, name_of
from convcheck.judge.checks.first_departure import Phase, find_first_departure
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import DIRECTION_STEPS
from convcheck.trace.shadow_events import Deviation
from convcheck.trace.signals import DIRECTIONS, GRADIENT, GRADIENT_DIRECTION, LOSS, METRIC

_ACCOUNTING_SHARE = 2 / 3
"""An error accounts for a departure if it has this share of its size. The rest is other rounding, or sampling error."""
_HEALTHY_ROUNDOFFS = 3
"""The lines of healthy models stay within this error."""
_MAX_AMPLIFICATION = 10
"""The shadow step does not follow an error through matmuls, so it is given this much room to grow."""


def phase_of(deviation: Deviation) -> Phase:
    """Return the part of a step in which the error first shows."""
    if deviation.phase == "optimizer":
        return Phase.UPDATE
    return Phase.BACKWARD if deviation.phase == "backward" or deviation.sink == "gradient" else Phase.FORWARD


def describe_account(deviation: Deviation, evidence: Evidence, is_beyond_rounding: bool) -> str | None:
    """Return a sentence to append to a finding if the error accounts for the first departure, and otherwise None."""
    departures = _first_departures(evidence)
    if not departures or not _reaches(deviation, departures, evidence):
        return None
    largest = max(departures, key=_size)
    is_measured_there = deviation.sink == "gradient" and any(x.subject == deviation.subject for x in departures)
    is_healthy = deviation.error <= _HEALTHY_ROUNDOFFS * _roundoff(deviation)
    if deviation.error < _ACCOUNTING_SHARE * _size(largest) or (is_healthy and not is_measured_there):
        return None
    # A small error that left the first steps in their bands was not seen to do any harm.
    if not (is_beyond_rounding or largest.family == METRIC or _is_early(largest, evidence)):
        return None
    name = f"the {'gradient' if largest.family == GRADIENT_DIRECTION else 'update'} of {largest.subject}"
    name = name if largest.family in DIRECTIONS else largest.signal.in_words
    return f" That accounts for the failure: at step {largest.step}, {name} is {percent(_size(largest))} off."


def is_dwarfed(deviation: Deviation, evidence: Evidence) -> bool:
    """Whether the run departs in its first steps, before errors can compound, and by far more than this error.

    A deep network may amplify any error. Its twins then spread widely too, so the departure must also be large in
    units of their spread, which comes from errors of about one roundoff.
    """
    reach = _MAX_AMPLIFICATION * max(deviation.error, deviation.peak)
    early = (x for x in _first_departures(evidence) if _is_early(x, evidence))
    return any(_size(x) > reach and abs(x.z) > reach / _roundoff(deviation) for x in early)


def _first_departures(evidence: Evidence) -> list[Departure]:
    """A wrong loss comes with the gradients of its step, which show better how large the fault is."""
    departures, first = evidence.comparison.departures, find_first_departure(evidence)
    if first is None:
        return [x for x in departures if x.family == METRIC]
    if first.phase is not Phase.FORWARD:
        return first.departures
    return [x for x in departures if x.step == first.step and x.family in (LOSS, GRADIENT, GRADIENT_DIRECTION)]


def _reaches(deviation: Deviation, departures: list[Departure], evidence: Evidence) -> bool:
    """Whether the value in which the error was measured is one that departs, or one that feeds into them."""
    families = {x.family for x in departures}
    if families == {METRIC}:
        return deviation.phase == "evaluation"
    if deviation.sink in ("loss", "read"):
        return deviation.sink == "loss" and families == {LOSS}
    if deviation.sink in ("gradient", "update") and deviation.subject in evidence.reference.tensors:
        return any(x.subject == deviation.subject for x in departures)
    return deviation.phase != "evaluation"


def _is_early(departure: Departure, evidence: Evidence) -> bool:
    return departure.step <= max((x.step for x in evidence.trace.applied[:DIRECTION_STEPS]), default=0)


def _size(departure: Departure) -> float:
    """Return a relative error. The distance between two unit vectors is one already."""
    if departure.family in DIRECTIONS:
        return departure.value
    return abs(departure.value / departure.expected - 1) if departure.expected else math.inf


def _roundoff(deviation: Deviation) -> float:
    return FORMATS[name_of(deviation.dtype)].roundoff
