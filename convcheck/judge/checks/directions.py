"""Early gradients and updates point the reference's way."""

from __future__ import annotations

import numpy as np

from convcheck.baseline.bands import ALARM
from convcheck.baseline.comparison import Departure
from convcheck.core.findings import NotChecked, Verdicts, found, more, percent
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.half_weights import held_in_half
from convcheck.judge.facts.parting import Parting, Phase, parting
from convcheck.trace.signals import GRADIENT, GRADIENT_TURN, TRAVEL, UPDATE, UPDATE_TURN

_BARELY = 0.05
"""A norm that leaves a narrow band is still right, if it moves by less than this: few terms are quite orthogonal."""
_BLIND = 1.41
"""The distance between unrelated directions. A band that holds it catches nothing."""
_MOST = 1 / 2
_BLUNT = 1 / 4
"""A rate that may be off by more than this, and still stay in every band of travel, is hardly judged."""
_CAUSES = {GRADIENT_TURN: "gradient-direction", UPDATE_TURN: "update-direction"}
_OF_GRADIENT = "Look for a term that is missing from its gradient: a detach, a custom backward, a hook or a mask."
_OF_UPDATE = "Check that each gradient and each state reaches its own elements: memory layout, flat buffers, order."


def check(evidence: Evidence) -> Verdicts:
    yield from _unchecked(evidence)
    first = parting(evidence)
    named = next((x for x in first.turned if x.subject == first.tensor), None) if first else None
    if first is None or named is None or _split_may_explain(first, evidence):
        return
    resized = _resized(named, evidence)
    if resized > named.value:  # its size is the larger part of what is wrong
        return
    size = f"is {percent(resized)} off in size" if resized else "has the right size"
    if first.phase is Phase.BACKWARD:
        noun, agrees, remedy = "gradient", "the loss agrees", _OF_GRADIENT
    else:
        noun, agrees, remedy = "update", "the gradients agree", _OF_UPDATE
    expected = f"up to {percent(named.high)}"
    seen = (
        f"The {noun} of {named.subject} {size} and is turned by {percent(named.value)}, though {agrees}; "
        f"rounding explains {expected}.{more(len(first.turned) - 1, 'tensor')}"
    )
    yield found(_CAUSES[named.family], first.step, named.subject, seen, remedy, expected=expected)


def _resized(turned: Departure, evidence: Evidence) -> float:
    """The share by which its norm is off, or 0 if that is right."""
    norm = (GRADIENT if turned.family == GRADIENT_TURN else UPDATE).of(str(turned.subject))
    if norm not in evidence.comparison.bands:
        return np.inf
    size = evidence.comparison.departure(norm, turned.step)
    share = abs(size.value / size.expected - 1) if size.expected else np.inf
    return share if abs(size.z) > ALARM and share > _BARELY else 0.0


def _split_may_explain(first: Parting, evidence: Evidence) -> bool:
    """The parts of a batch can be weighted wrongly, and they are BatchNorm's batches. Then the loss is another
    function though its value may agree, and gradients turn all over, from the last layer on.
    """
    is_split = any(x.world > 1 or x.records[0].backwards > 1 for x in (evidence.trace, evidence.reference))
    if not is_split or first.phase is not Phase.BACKWARD:
        return False
    last = next(name for name in reversed(evidence.reference.tensors) if GRADIENT.of(name) in evidence.baseline.signals)
    from_the_end = str(first.tensor).rpartition(".")[0] == last.rpartition(".")[0]
    judged = _room(evidence, GRADIENT_TURN, first.step)
    return len(first.turned) > _MOST * len(judged) and (from_the_end or evidence.other_layout)


def _room(evidence: Evidence, family: str, step: int) -> list[float]:
    """How far each tensor may be turned at that step."""
    bands = (band for name, band in evidence.comparison.bands.items() if name.family == family)
    return [room for band in bands if not np.isnan(room := float(band.at(ALARM)[step - 1]))]


def _unchecked(evidence: Evidence) -> Verdicts:
    if not evidence.trace.applied or (evidence.meant_to_differ and not evidence.banded_steps):
        return
    families = {name.family for name in evidence.baseline.early}
    if held_in_half(evidence.trace):
        yield from _unchecked_rate(evidence, recorded=TRAVEL in families)
    if GRADIENT_TURN not in families:
        yield NotChecked("directions", "the baseline has none; refresh it to band them")
        return
    if not any(record.gradient_directions for record in evidence.trace.records):
        yield NotChecked("directions", "this case's trace has none")
        return
    for family, cause in _CAUSES.items():
        rooms = [x for step in evidence.trace.applied[:1] for x in _room(evidence, family, step.step)]
        blind = sum(room >= _BLIND for room in rooms)
        if blind > _MOST * len(rooms):
            yield NotChecked(cause, f"rounding alone could turn {blind} of {len(rooms)} tensors anywhere")


def _unchecked_rate(evidence: Evidence, recorded: bool) -> Verdicts:
    if not recorded:
        yield NotChecked("update-scale", "half-precision weights are judged by their travel; refresh to band that")
    bands = (band for name, band in evidence.comparison.bands.items() if name.family == TRAVEL)
    shares = [top / mid - 1 for x in bands for top, mid in zip(x.at(ALARM), x.at(0), strict=True) if mid > 0]
    if shares and min(shares) > _BLUNT:
        reason = f"against the spacing of half-precision weights, a rate {percent(min(shares))} off would not show"
        yield NotChecked("update-scale", reason)
