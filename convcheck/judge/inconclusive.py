"""Passes that say little about the real training: of a short first stage, or of steps in which nothing was learned."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from convcheck.baseline import learning
from convcheck.core.findings import Finding, found, percent, some
from convcheck.core.formats import FORMATS
from convcheck.judge.evidence import Evidence
from convcheck.trace.reader import Trace

_SHORT_STAGE = 10
"""Steps. `check` never chooses fewer by itself."""
_LEAST_TRAVEL = FORMATS["fp16"].roundoff
"""Weights that change by a smaller share are still the same numbers in half precision."""


def check(evidence: Evidence, later_steps: int = 0) -> Iterator[Finding]:
    """For a case that passes. `later_steps` are those that a longer run took after its first optimizer's last."""
    for seen, remedy in (*_first_stage_only(evidence.trace, later_steps), *_learns_nothing(evidence)):
        yield found("inconclusive", None, None, seen, remedy, severity="warning")


def _first_stage_only(trace: Trace, later_steps: int) -> Iterator[tuple[str, str]]:
    judged = len(trace.steps)
    if later_steps > judged:
        rest = f"The program then takes at least {later_steps:,} steps with another optimizer, which were never judged."
    elif trace.unjudged and judged < _SHORT_STAGE:
        rest = f"What the program trains after that was never judged: {some(trace.unjudged, 2)}."
    else:
        return
    remedy = "Check a command that skips the first stage, so that the real training comes first."
    yield f"Only a first stage of {judged} step{'s' * (judged != 1)} was judged. {rest}", remedy


def _learns_nothing(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """A flat loss alone is not enough, since a run from a late checkpoint has one too."""
    trace = evidence.trace
    falls = [x for signals in (evidence.signals, evidence.baseline.signals) for x in learning.falls(signals).values()]
    if not evidence.must_learn or not falls or any(fall.is_clear for fall in falls):
        return
    flat = f"In these {len(trace.steps)} steps the loss goes {falls[0]}, which is no clear fall"
    gradients = [norm for record in trace.records if not record.skipped for norm in record.gradients.values()]
    if gradients and not any(gradients):
        yield f"{flat}, and every gradient is zero.", "Check that the loss depends on the weights."
    elif (travel := _typical_travel(trace)) < _LEAST_TRAVEL:
        seen = f"{flat}, and a typical weight tensor changes by at most {percent(travel)}."
        yield seen, "Run more steps, shorten the warm-up or raise the learning rate, so that the run shows learning."


def _typical_travel(trace: Trace) -> float:
    """The sum of a tensor's update norms as a share of its starting norm: the median over the tensors that change."""
    sizes = {name: math.sqrt(tensor.start[0]) for name, (_, tensor) in trace.tensors.items() if tensor.start}
    travel: dict[str, float] = defaultdict(float)
    for record in trace.records:
        for name, update in record.updates.items():
            if update and (size := sizes.get(name)):
                travel[name] += update / size
    return median(travel.values()) if travel else math.inf
