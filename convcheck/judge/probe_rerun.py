"""Plans and makes the probe rerun: one disposable, eager run for everything that could disturb a case's own run.

The rerun includes the shadow step, the comparison of modules with their fp32 copies, and any probe that the case's own
run deferred. Both a case and a reference have a probe rerun.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from convcheck.core.formats import main_format
from convcheck.judge.evidence import Rerun
from convcheck.judge.jobs import Variation
from convcheck.trace.events import Unprobed
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Evaluation, PersistentDtypes
from convcheck.trace.watch import ProbePlan

_SHADOWED_UPDATES = 3
"""Shadow this many updates, since lost updates to optimizer state appear only after it has existed a step or two."""
_FEWEST_GAP_STEPS, _MOST_GAP_STEPS = 5, 8
"""The loss gap is measured at a quarter of the steps, within these limits. Each costs about five plain steps."""


def has_deferred_probes(trace: Trace) -> bool:
    """Whether a probe asked for the rerun, or compiled code hid part of the model from the probes."""
    return bool(trace.notes.get("graphs")) or any(x.rerun for x in trace.probed(Unprobed))


def run_probes(
    rerun: Callable[[Variation], Rerun],
    trace: Trace,
    shadow: Variation | None,
    to_last_step: bool,
    all_probes: bool = False,
) -> list[Rerun]:
    """Make the probe rerun for the run that gave `trace`. Unless `to_last_step`, it may end with the shadow step.

    With `all_probes`, it repeats the probes of the case's own run even if none was deferred.
    """
    is_deferred = all_probes or has_deferred_probes(trace)
    last = shadow.steps if shadow and shadow.steps else 0
    if to_last_step or is_deferred or not last:
        last = max(last, len(trace.steps), 1)
    first_update = trace.applied[0].step if trace.applied and is_deferred else 1
    steps = sorted({1, first_update, last})

    def run_at(steps: list[int], plan: ProbePlan) -> Rerun:
        plan = replace(plan, module_steps=steps, steps=steps if is_deferred else [])
        return rerun(Variation(steps=steps[-1], eager=True, probes=plan))

    together = run_at(steps, shadow.probes if shadow and shadow.probes else ProbePlan())
    if not together.problem:
        return [together]
    # A program may detect that a probe ran its code twice, and exit. So retry with runs that each end at their probe.
    separate = [rerun(shadow)] if shadow else []
    for step in steps:
        run = run_at([step], ProbePlan())
        is_recorded = len(run.ranks) == trace.world and all(len(x.steps) >= step for x in run.ranks)
        separate.append(replace(run, problem=None) if is_recorded else run)
    return separate


def shadow_variation(trace: Trace, logs_all: bool, precision: str = "fp32") -> Variation:
    """Plan the shadow step from a trace. With `logs_all`, bands cover every evaluation, so none is shadowed."""
    evaluations = [] if logs_all else sorted({x.step for x in trace.probed(Evaluation)})
    last = trace.applied[:_SHADOWED_UPDATES][-1].step
    # Some faults appear late: a weight average may start late, updates shrink, and an fp8 scale goes stale.
    if precision == "fp8" or any(x.half_copies for x in trace.probed(PersistentDtypes)):
        last = trace.applied[-1].step
    steps = max([last, *evaluations])
    last_applied = max(x.step for x in trace.applied if x.step <= steps)
    gap_steps = _late_steps(trace) if main_format(precision).is_half else []
    plan = ProbePlan(shadow_steps=sorted({1, last_applied}), shadow_evaluations=[0, *evaluations], gap_steps=gap_steps)
    return Variation(steps=max([steps, *gap_steps]), eager=True, probes=plan)


def _late_steps(trace: Trace) -> list[int]:
    """Choose the steps for the loss gap. Early in training, the loss is too large for rounding to affect it."""
    later_half = trace.applied[len(trace.applied) // 2 :]
    count = min(max(len(trace.applied) // 4, _FEWEST_GAP_STEPS), _MOST_GAP_STEPS)
    return [x.step for x in later_half[-count:] if x.step > 1]
