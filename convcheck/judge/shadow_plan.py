"""Chooses the steps and evaluations that the shadow step's rerun repeats in fp32."""

from __future__ import annotations

from convcheck.core.formats import FORMATS
from convcheck.judge.jobs import Variation
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Evaluation, Lasting
from convcheck.trace.watch import ProbePlan

_SHADOWED_UPDATES = 3
"""An update to optimizer state can only be seen to round away once that state has existed for a step or two."""
_FEWEST_GAP_STEPS, _MOST_GAP_STEPS = 5, 8
"""A quarter of the steps, within these limits. Each costs about five plain steps."""


def shadow_variation(trace: Trace, logs_all: bool, precision: str = "fp32") -> Variation:
    """Plan the rerun from the case's own trace. With `logs_all`, the bands already cover every evaluation."""
    evaluations = [] if logs_all else sorted({x.step for x in trace.probed(Evaluation)})
    last = trace.applied[:_SHADOWED_UPDATES][-1].step
    # Some faults appear late: a weight average may start late, updates shrink, and an fp8 scale goes stale.
    if precision == "fp8" or any(x.half_copies for x in trace.probed(Lasting)):
        last = trace.applied[-1].step
    steps = max([last, *evaluations])
    last_applied = max(x.step for x in trace.applied if x.step <= steps)
    gap_steps = _late_steps(trace) if FORMATS[FORMATS[precision].within or precision].is_half else []
    plan = ProbePlan(shadow_steps=sorted({1, last_applied}), shadow_evaluations=[0, *evaluations], gap_steps=gap_steps)
    return Variation(steps=max([steps, *gap_steps]), eager=True, probes=plan)


def _late_steps(trace: Trace) -> list[int]:
    """At the start, the loss is too large for the format's rounding to show in it."""
    later_half = trace.applied[len(trace.applied) // 2 :]
    count = min(max(len(trace.applied) // 4, _FEWEST_GAP_STEPS), _MOST_GAP_STEPS)
    return [x.step for x in later_half[-count:] if x.step > 1]
