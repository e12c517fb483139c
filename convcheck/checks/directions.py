"""Early gradients and updates point the reference's way."""

from __future__ import annotations

import numpy as np

from convcheck.baseline.bands import ALARM
from convcheck.baseline.comparison import Departure
from convcheck.facts.evidence import Evidence
from convcheck.facts.half_weights import held_in_half
from convcheck.facts.parting import Parting, Phase, parting
from convcheck.findings import NotChecked, Verdicts, found, more, percent
from convcheck.trace.signals import GRADIENT, GRADIENT_TURN, TRAVEL, UPDATE, UPDATE_TURN

_BARELY = 0.05
"""A norm that leaves a narrow band is still right, if it moves by less than this and than the direction does."""
_BLIND = 1.41
"""The distance between unrelated directions. A band that holds it catches nothing."""
_MOST = 1 / 2
_CAUSES = {GRADIENT_TURN: "gradient-direction", UPDATE_TURN: "update-direction"}
_OF_GRADIENT = "Look for a term that is missing from its gradient: a detach, a custom backward, a hook or a mask."
_OF_UPDATE = "Check that each gradient and each state reaches its own elements: memory layout, flat buffers, order."


def check(evidence: Evidence) -> Verdicts:
    yield from _unchecked(evidence)
    first = parting(evidence)
    named = next((x for x in first.turned if x.subject == first.tensor), None) if first else None
    if first is None or named is None or not _size_is_right(named, evidence) or _split_may_explain(first, evidence):
        return
    if first.phase is Phase.BACKWARD:
        noun, agrees, remedy = "gradient", "the loss agrees", _OF_GRADIENT
    else:
        noun, agrees, remedy = "update", "the gradients agree", _OF_UPDATE
    expected = f"up to {percent(named.high)}"
    seen = (
        f"The {noun} of {named.subject} has the right size and is turned by {percent(named.value)}, though {agrees}; "
        f"rounding explains {expected}.{more(len(first.turned) - 1, 'tensor')}"
    )
    yield found(_CAUSES[named.family], first.step, named.subject, seen, remedy, expected=expected)


def _size_is_right(turned: Departure, evidence: Evidence) -> bool:
    norm = (GRADIENT if turned.family == GRADIENT_TURN else UPDATE).of(str(turned.subject))
    if norm not in evidence.comparison.bands:
        return False
    size = evidence.comparison.departure(norm, turned.step)
    return abs(size.z) <= ALARM or abs(size.value - size.expected) <= min(_BARELY, turned.value) * size.expected


def _split_may_explain(first: Parting, evidence: Evidence) -> bool:
    """Another split can weigh samples otherwise, or change BatchNorm's batch. That turns gradients all over."""
    judged = _room(evidence, GRADIENT_TURN, first.step)
    return evidence.other_layout and first.phase is Phase.BACKWARD and len(first.turned) > _MOST * len(judged)


def _room(evidence: Evidence, family: str, step: int) -> list[float]:
    """How far each tensor may be turned at that step."""
    bands = (band for name, band in evidence.comparison.bands.items() if name.family == family)
    return [room for band in bands if not np.isnan(room := float(band.at(ALARM)[step - 1]))]


def _unchecked(evidence: Evidence) -> Verdicts:
    if not evidence.trace.applied or (evidence.meant_to_differ and not evidence.banded_steps):
        return
    families = {name.family for name in evidence.baseline.early}
    if TRAVEL not in families and held_in_half(evidence.trace):
        reason = "the baseline does not say how far weights travel; refresh it to judge half-precision weights' rate"
        yield NotChecked("update-scale", reason)
    if GRADIENT_TURN not in families:
        yield NotChecked("directions", "the baseline has none; refresh it to band them")
        return
    if not any(record.gradient_directions for record in evidence.trace.records):
        yield NotChecked("directions", "this case has no gradient that one rank holds whole")
        return
    for family, cause in _CAUSES.items():
        rooms = [x for step in evidence.trace.applied[:1] for x in _room(evidence, family, step.step)]
        blind = sum(room >= _BLIND for room in rooms)
        if blind > _MOST * len(rooms):
            yield NotChecked(cause, f"rounding alone could turn {blind} of {len(rooms)} tensors anywhere")
