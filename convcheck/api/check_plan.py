"""Makes the suite that `convcheck check` runs in memory.

The first launch runs the command as it is, and chooses the number of steps as it goes. It shows which cases to make.
It then serves as the case's own run or, if the command trains in fp32, as the reference. The other first runs show
whether the program can be forced into fp32. A quick check has no run but that first launch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from convcheck.api.first_look import (
    FirstLook,
    FirstLookFailed,
    Program,
    prepare_first_look,
    reveal_compiled_fp8,
    take_first_look,
)
from convcheck.api.reference_trial import explain_failed_forcing, find_refusal
from convcheck.core.errors import UsageError
from convcheck.judge.checks.nonfinite import is_scale_settling
from convcheck.judge.experiments.twins import FIRST_TWINS
from convcheck.judge.jobs import Jobs, Variation
from convcheck.judge.progress import Progress
from convcheck.judge.record import TWINS
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine
from convcheck.runner.run_errors import crashed_in_observer, find_run_error
from convcheck.suite.model import file_name
from convcheck.trace.events import FORCED_AMP, SkippedLoss
from convcheck.trace.folder import remove_run
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import LengthPlan

_MOST_STEPS = 40
"""The steps to check by default. The observer takes fewer if they are slow (`observe/run_length.py`)."""
_STEP_AFTER_FORCING = 3
"""The first step in which a forced precision meets weights that were updated in that precision."""
_CRASHED = (
    "If the program does not crash without convcheck, a probe may be the cause. Remove --quick to have the program "
    "started again without the probes."
)
_LENGTHENED = "Most steps were skipped while the loss scale came down, so {} steps are checked."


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
    if quick and program.reference:
        raise UsageError("--quick launches only the command, so it cannot use --reference. Remove one of the two.")
    jobs = prepare_first_look(program, steps or _MOST_STEPS, machine, folder / file_name(program.name), progress)
    jobs, may_shorten = replace(jobs, quick=quick), steps is None
    try:
        return (_plan_quick_check if quick else _plan_full_check)(program, precisions, may_shorten, jobs)
    except FirstLookFailed as failure:
        precision = failure.look.precision if failure.look.steps_taken else "fp32"
        suite = program.make_suite(jobs.suite.steps, [program.make_case(precision, precision)])
        return Plan(replace(jobs, suite=suite), failure)


def _plan_full_check(program: Program, precisions: list[str], may_shorten: bool, jobs: Jobs) -> Plan:
    _announce_full_check(jobs, precisions, bool(program.reference))
    may_force_fp16 = "fp16" in precisions or not (precisions or program.reference)
    look = take_first_look(jobs, Variation(length=LengthPlan(may_shorten, may_force_fp16)))
    forced = look.choose_forced_precisions(precisions, bool(program.reference))
    jobs, is_shortened = _fit_to_first_look(jobs, look)
    steps, preload, as_it_is = jobs.suite.steps, look.find_preload(), jobs.suite.cases
    jobs = replace(jobs, suite=program.make_suite(steps, as_it_is, preload=preload))
    precision = (look if forced else replace(look, run=reveal_compiled_fp8(jobs, as_it_is[0], look.run))).precision

    cases = [program.make_case(name, name, force_amp=bool(forced)) for name in forced or [precision]]
    reference = "the reference" if program.reference else "itself in fp32"
    how = f"running it under {' and '.join(forced)} autocast" if forced else f"comparing it with {reference}"
    jobs.progress.remark(f"The command trains in {precision}. Checking {steps} steps by {how}.")
    jobs = replace(jobs, suite=program.make_suite(steps, cases, look.needs_forced_fp32, preload))
    # A run that finished before its planned last step lacks the probes of that step. Under `tf32`, runs start with it.
    if not is_shortened and precision != "tf32":
        if not forced:
            jobs.machine.runs.adopt(jobs.of(cases[0]), look.run)
        elif not program.reference and not program.keep_fp32:
            jobs.machine.runs.adopt(jobs.of(jobs.suite.reference), look.run)
    plan = _fit_to_first_runs(jobs)
    return replace(plan, is_shortened=is_shortened or plan.is_shortened, first_look_seconds=look.run.ending.seconds)


def _announce_full_check(jobs: Jobs, precisions: list[str], has_reference: bool) -> None:
    can_fork = jobs.machine.hardware.device == "cpu"

    def count(formats: int) -> int:
        fork_tests = int(can_fork)
        return 1 + fork_tests + formats * (1 + FIRST_TWINS)  # the reference, and each case with its twins

    in_fp32 = "" if precisions or has_reference else f", or {count(2)} if it trains in fp32"
    when = "If it cannot be forked after its set-up, a" if can_fork else "A"
    more = (
        f". {when} verdict often needs up to {TWINS - FIRST_TWINS} more launches. Further ones are needed if a curve "
        "leaves its band, or if the program is compiled, skips steps or ends early"
    )
    jobs.announce(count(len(precisions) or 1), in_fp32 + more)


def _plan_quick_check(program: Program, precisions: list[str], may_shorten: bool, jobs: Jobs) -> Plan:
    jobs.announce(len(precisions) or 1)
    first, *others = precisions or ["bf16"]
    look = _launch_with_all_probes(jobs, first, may_shorten)
    # The note is first written with step 2, which the program may not have survived.
    is_forced = FORCED_AMP in look.run.ranks[0].notes or not look.needs_forced_fp32
    if not is_forced:
        look.choose_forced_precisions(precisions)  # refuses a precision that differs from the command's own
    jobs, is_shortened = _fit_to_first_look(jobs, look)
    runs = {first if is_forced else look.precision: look.run}
    runs |= {name: _launch_with_all_probes(jobs, name, may_shorten=False).run for name in others if is_forced}

    cases = [program.make_case(name, name, force_amp=is_forced) for name in runs]
    jobs = replace(jobs, suite=program.make_suite(jobs.suite.steps, cases))
    for case in cases:
        jobs.machine.runs.adopt(jobs.of(case), runs[case.name])
    if is_forced:
        forced = f"it was put under {' and '.join(runs)} autocast"
        fp16 = "" if precisions else " To check fp16, add --precision fp16."
        subject = "With the places that are kept in fp32, the command" if program.keep_fp32 else "The command"
        jobs.progress.remark(f"{subject} trains in fp32, so {forced} from step 2 on.{fp16}")
    finishes = look.run.ending.status == "finished"
    return Plan(jobs, first_look_seconds=look.run.ending.seconds, is_shortened=is_shortened, fits_a_suite=finishes)


def _launch_with_all_probes(jobs: Jobs, precision: str, may_shorten: bool) -> FirstLook:
    """Nothing is compared with this launch bit for bit, so it runs in eager mode, where every probe can run."""
    plan, steps = jobs.probes_of(jobs.suite.cases[0]), jobs.suite.steps
    assert plan.shadow is not None
    shadow = replace(plan.shadow, may_end_early=may_shorten)
    module_steps = sorted({min(_STEP_AFTER_FORCING, steps), steps})
    probes = replace(plan, module_steps=module_steps, shadow=shadow, traces_next_step=True)
    variation = Variation(
        probes=probes, eager=True, keep_checkpointing=True, length=LengthPlan(may_shorten), force_amp_if_fp32=precision
    )
    if crashed_in_observer(jobs.rerun("look", jobs.suite.cases[0], variation)):
        jobs.progress.remark(_CRASHED)
    try:
        return take_first_look(jobs, variation)
    except FirstLookFailed as failure:
        if not failure.look.steps_taken and not any(x.probed(SkippedLoss) for x in failure.look.run.ranks):
            raise
        return failure.look  # the precision that was forced after the first step may be why it failed


def _fit_to_first_look(jobs: Jobs, look: FirstLook) -> tuple[Jobs, bool]:
    """Give the suite the steps that the first launch took, and return whether the program finished before the last."""
    steps = _count_steps_if_finished(look.run)
    if steps is None:
        return jobs, False
    if not look.has_reached_last_step:
        return _shorten_to_steps_taken(_with_steps(jobs, steps + 1), look.run), True
    if steps > jobs.suite.steps:
        jobs.progress.remark(_LENGTHENED.format(steps))
    return _with_steps(jobs, steps), False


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
    """If a forced loss scale is still coming down, add as many steps as it would take to halve its way to 1."""
    traces = [x for case in jobs.suite.cases if case.force_amp and jobs.can_run(case) for x in jobs.run(case).ranks[:1]]
    scales = [x.steps[-1].scale or 1 for x in traces if x.stop == "done" and is_scale_settling(x)]
    if not scales:
        return jobs
    steps = jobs.suite.steps + math.ceil(math.log2(max(scales)))
    jobs.progress.remark(_LENGTHENED.format(steps))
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
