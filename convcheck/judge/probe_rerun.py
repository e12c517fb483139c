"""Makes the probe rerun: a disposable, eager run for the probes that a program's own run could not carry.

Most programs need none. Compiled code, CUDA graphs and reentrant checkpointing hide operators from the shadow step.
And an extra backward pass, which measures underflow, could disturb a program that runs code of its own in backward.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from convcheck.judge.evidence import Purpose, Rerun
from convcheck.judge.jobs import Jobs, Variation
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case
from convcheck.trace.events import Unprobed
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import Shadowed


def has_deferred_probes(trace: Trace, plan: ProbePlan) -> bool:
    """Whether a run that was given this plan left some of it to the rerun."""
    is_compiled = bool(trace.notes.get("graphs"))
    return is_compiled or any(x.rerun for x in trace.probed(Unprobed)) or _lacks_shadow(trace, plan)


def _lacks_shadow(trace: Trace, plan: ProbePlan) -> bool:
    """A run has no trace of the shadow step if it had to be repeated without it (see `Jobs`)."""
    if obstacles := [x for x in trace.probed(Unprobed) if x.probe == "shadow"]:
        return any(x.rerun for x in obstacles)
    return plan.shadow is not None and not trace.probed(Shadowed)


def collect_deferred_probes(jobs: Jobs, case: Case, own: Run) -> list[Trace]:
    """Make the probe rerun if this run needs one, and return the traces."""

    def rerun(variation: Variation) -> Rerun:
        run = jobs.rerun(Purpose.PROBES.value, case, variation)
        return Rerun(Purpose.PROBES, run.ranks, problem=find_run_error(run))

    trace, plan = merged(own.ranks), jobs.probes_of(case)
    reruns = run_probes(rerun, trace, plan) if has_deferred_probes(trace, plan) else []
    return [trace for x in reruns for trace in x.ranks]


def run_probes(rerun: Callable[[Variation], Rerun], trace: Trace, plan: ProbePlan) -> list[Rerun]:
    """Make the probe rerun for the run that had this plan, and gave `trace`."""
    last = max(len(trace.steps), 1)
    steps = sorted({1, trace.applied[0].step if trace.applied else 1, last})
    shadow = plan.shadow if _lacks_shadow(trace, plan) else None
    # The hooks that compare modules do not run in compiled code, or in the forward pass of a reentrant checkpoint.
    compares_modules = shadow is not None or bool(trace.notes.get("graphs"))

    def run(steps: list[int], probes: ProbePlan) -> Rerun:
        probes = replace(probes, steps=steps, module_steps=steps if compares_modules else [])
        return rerun(Variation(steps=steps[-1], eager=True, probes=probes))

    together = run(steps, ProbePlan(shadow=shadow))
    if not together.problem:
        return [together]
    # A program may detect that a probe ran its code twice, and exit. So retry with runs that each end at their probe.
    separate = [rerun(Variation(steps=last, eager=True, probes=ProbePlan(shadow=shadow)))] if shadow else []
    for step in steps:
        partial = run([step], ProbePlan())
        is_recorded = len(partial.ranks) == trace.world and all(len(x.steps) >= step for x in partial.ranks)
        separate.append(replace(partial, problem=None) if is_recorded else partial)
    return separate
