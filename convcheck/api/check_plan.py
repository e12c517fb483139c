"""Makes the suite that `convcheck check` runs in memory.

A short run of the command (the "first look") decides the cases and the number of steps. The first full runs then show
whether the program takes that many steps, and whether it can be forced into fp32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from convcheck.api.first_look import FIRST_LOOK_STEPS, FirstLookFailed, Program, take_first_look
from convcheck.api.reference_trial import explain_failed_forcing, find_refusal
from convcheck.core.formats import FORMATS
from convcheck.judge.checks.nonfinite import is_scale_settling
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.model import file_name
from convcheck.trace.folder import remove_run
from convcheck.trace.reader import Trace

_LAUNCHES, _QUICK_LAUNCHES = 25, 7
"""About how many times an fp32 command is launched. A mixed-precision command has only one case, and needs fewer."""


@dataclass(frozen=True)
class Plan:
    jobs: Jobs
    failure: FirstLookFailed | None = None
    first_look_seconds: float = 0.0
    is_shortened: bool = False
    """Whether the program finishes before the steps that were chosen."""
    failed_forcing: str | None = None
    """Why the command cannot serve as its own reference in fp32."""
    fits_a_suite: bool = False
    """Whether `init` and a refresh would accept the first runs."""


def plan_check(
    program: Program,
    precisions: list[str],
    steps: int | None,
    quick: bool,
    machine: Machine,
    folder: Path,
    progress: Progress,
) -> Plan:
    folder, launches = folder / file_name(program.name), _QUICK_LAUNCHES if quick else _LAUNCHES
    try:
        look = take_first_look(program, FIRST_LOOK_STEPS, launches, machine, folder, progress)
    except FirstLookFailed as failure:
        precision = failure.look.precision if failure.look.steps_taken else "fp32"
        suite = program.make_suite(FIRST_LOOK_STEPS, [program.make_case(precision, precision)])
        return Plan(Jobs(suite, machine, folder, progress, quick), failure)
    forced = look.choose_forced_precisions(precisions, bool(program.reference))
    cases = [program.make_case(name, name, force_amp=bool(forced)) for name in forced or [look.precision]]
    steps = steps or choose_steps(look.usage.step_seconds or 0, [x.precision for x in cases])
    reference = "the reference" if program.reference else "itself in fp32"
    how = f"running it under {' and '.join(forced)} autocast" if forced else f"comparing it with {reference}"
    progress.remark(f"The command trains in {look.precision}. Checking {steps} steps by {how}.")
    suite = program.make_suite(steps, cases, look.needs_forced_fp32, look.find_preload())
    plan = _fit_to_first_runs(Jobs(suite, machine, folder, progress, quick))
    return replace(plan, first_look_seconds=look.run.ending.seconds)


def choose_steps(step_seconds: float, precisions: list[str]) -> int:
    if step_seconds <= 0.5:
        return 40
    # A dynamic loss scale may skip a dozen steps before it is low enough.
    if step_seconds <= 2 or any(FORMATS[name].needs_scale for name in precisions):
        return 20
    return 10


def _fit_to_first_runs(planned: Jobs) -> Plan:
    _run_reference_and_cases(planned)
    planned = _lengthen_until_scale_settles(planned)
    case, reference = planned.suite.cases[0], planned.reference()
    if planned.suite.forces_fp32 and _count_steps_if_finished(reference) is None and find_run_error(reference):
        # This run decides. With fewer steps it would be another job, which could time out a second time.
        why = explain_failed_forcing(reference, planned.run(case))
        jobs = _shorten_to_steps_taken(planned, planned.run(case))
    else:
        jobs = _shorten_to_steps_taken(planned, reference)
        why = explain_failed_forcing(jobs.reference(), jobs.run(case)) if jobs.suite.forces_fp32 else None
    # `init` runs the command as it is, and refuses one that does not finish.
    finishes = case.force_amp or not find_run_error(jobs.run(case))
    fits_a_suite = finishes and bool(why or find_refusal(jobs.reference()) is None)
    return Plan(jobs, is_shortened=jobs is not planned, failed_forcing=why, fits_a_suite=fits_a_suite)


def _run_reference_and_cases(jobs: Jobs) -> None:
    """Run the reference and the cases in parallel. The judge later takes the finished runs from the job cache."""

    runs: list[Callable[[], object]] = [jobs.reference]
    runs += [functools.partial(jobs.run, case) for case in jobs.suite.cases if jobs.can_run(case)]
    jobs.machine.map(lambda run: run(), runs)


def _shorten_to_steps_taken(jobs: Jobs, run: Run) -> Jobs:
    """Reduce the suite's steps to the number that this run took, if it finished early."""
    if (taken := _count_steps_if_finished(run)) is None or taken >= jobs.suite.steps:
        return jobs
    later_steps = _count_later_stage_steps(run.ranks[0])
    subject = "The program's first optimizer stops" if later_steps else "The program finishes"
    jobs.progress.remark(f"{subject} after {taken} steps, so only those steps are checked.")
    return replace(_with_steps(jobs, taken), later_steps=later_steps)


def _lengthen_until_scale_settles(jobs: Jobs) -> Jobs:
    """If a loss scale is still coming down, add as many steps as it would take to halve its way to 1."""
    traces = [x for case in jobs.suite.cases if jobs.can_run(case) for x in jobs.run(case).ranks[:1]]
    scales = [x.steps[-1].scale or 1 for x in traces if x.stop == "done" and is_scale_settling(x)]
    if not scales:
        return jobs
    steps = jobs.suite.steps + math.ceil(math.log2(max(scales)))
    jobs.progress.remark(f"Most steps were skipped while the loss scale came down, so {steps} steps are checked.")
    _run_reference_and_cases(jobs := _with_steps(jobs, steps))
    return jobs


def _with_steps(jobs: Jobs, steps: int) -> Jobs:
    for case in jobs.suite.cases:
        remove_run(jobs.folder_of(case))
    return replace(jobs, suite=replace(jobs.suite, file=jobs.suite.file.model_copy(update={"steps": steps})))


def _count_steps_if_finished(run: Run) -> int | None:
    """Return the number of steps of a program that ended by itself, unless they are too few to judge."""
    taken = min((len(trace.steps) for trace in run.ranks), default=0)
    finished = run.ending.status == "finished" and all(x.stop in (None, "done") for x in run.ranks)
    return taken if finished and taken >= 2 else None


def _count_later_stage_steps(trace: Trace) -> int:
    """Count the steps of optimizers that start only after the first optimizer has taken its last step."""
    first_stage = {0} | {x.optimizer for x in trace.records if x.step < len(trace.steps)}
    return sum(x.optimizer not in first_stage for x in trace.records)
