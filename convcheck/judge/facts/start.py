"""How a run's starting weights differ from the reference's."""

from __future__ import annotations

from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.sketches import same_values
from convcheck.trace.events import Masters

STALE = 0.01
"""More than rounding to bf16 moves a tensor in any direction."""


def other_start(evidence: Evidence) -> list[str]:
    """The tensors that start from other values. Where there are masters, it is theirs that count."""
    ours, theirs = evidence.trace.tensors, evidence.reference.tensors
    return [name for name in theirs if name in ours and not same_values(ours[name][1], theirs[name][1])]


def is_before_any_update(masters: Masters, evidence: Evidence) -> bool:
    return all(x.step >= masters.step for x in evidence.trace.applied)
