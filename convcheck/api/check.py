"""`convcheck check`: judges a command that has no suite against the same command in fp32.

A short run of the command (the "first look") decides the cases and the number of steps. These form a suite in memory,
which runs like any other. Its baseline is recorded in the same session and is not stored. If the command cannot be
forced into fp32, it is judged with no baseline.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convcheck.api import output
from convcheck.api.first_look import (
    FIRST_LOOK_STEPS,
    FirstLookFailed,
    Program,
    open_machine_without_suite,
    parse_precisions,
    take_first_look,
)
from convcheck.api.init import FIRST_RUN_TIMEOUT, list_suite_commands
from convcheck.api.reference_trial import explain_failed_forcing, find_refusal
from convcheck.api.session import Session
from convcheck.baseline import learning
from convcheck.baseline.model import Baseline, NoBaseline
from convcheck.core.errors import ConvcheckError, NotFp32, RefreshRefused, RunError
from convcheck.core.formats import FORMATS
from convcheck.core.results import CaseResult, Results
from convcheck.judge import record
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.judge.verdict import judge_alone
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine, Placement
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.advice import without_suite_advice
from convcheck.suite.model import DEFAULT_TIMEOUT, Suite, file_name
from convcheck.suite.schema import Case
from convcheck.trace.folder import remove_run
from convcheck.trace.reader import Trace

_LAUNCHES, _QUICK_LAUNCHES = 25, 7
"""About how many times an fp32 command is launched. A mixed-precision command has only one case, and needs fewer."""
_UNUSABLE = "Forcing the program into fp32 gave no usable reference."
_WITHOUT_REFERENCE = (
    "The command is judged by the checks that need no reference. If the program has an fp32 mode of its own, give "
    'that command as --reference "COMMAND" to compare the two.'
)


@dataclass(frozen=True)
class CheckRequest:
    program: Program
    precisions: Sequence[str] = ()
    steps: int | None = None
    quick: bool = False
    strict: bool = False
    placement: Placement = field(default_factory=Placement)

    def command_line(self, subcommand: str, flags: list[str]) -> str:
        """Build a convcheck command line for the same program, with secrets hidden."""
        command = self.program.command
        device = [] if self.placement.device == "auto" else ["--device", self.placement.device]
        words = ["convcheck", subcommand, *flags, *self.program.flags, *device, "--", *command]
        return self.program.secrets.command_line(words)


@dataclass(frozen=True)
class CheckOutcome:
    results: Results
    next_commands: list[str]
    """The commands that keep this check as a suite. There are none if one of them would refuse."""


def check_command(request: CheckRequest, out: Path, progress: Progress) -> CheckOutcome:
    output.mark_reports_stale(out)
    precisions = parse_precisions(request.precisions)
    with open_machine_without_suite(request.placement, progress) as machine, output.claim_runs_folder(out) as folder:
        session = _CheckSession(request, machine, folder, progress)
        suite = session.plan_suite(precisions)
        results = session.run([(suite, suite.cases)])
    # `init` runs the command as it is, and refuses one that does not finish.
    has_crashed = any(x.cause == "ended-early" for case in results.cases if not case.force_amp for x in case.warnings)
    if not session.can_be_kept or has_crashed or results.count("error") or results.interrupted:
        return CheckOutcome(results, [])
    flags = ["--steps", str(suite.steps), *(word for name in precisions for word in ("--precision", name))]
    if not request.program.timeout and session.first_look_seconds > FIRST_RUN_TIMEOUT / 2:
        flags += ["--timeout", f"{DEFAULT_TIMEOUT:g}"]
    names = itertools.chain([suite.path], (Path(f"convcheck_{number}.yaml") for number in itertools.count(2)))
    path = next(x for x in names if not os.path.lexists(x))
    init = request.command_line("init", flags if path == suite.path else [*flags, "--file", str(path)])
    has_reference = session.failed_forcing is None
    return CheckOutcome(results, [init, *list_suite_commands(path, request.placement.device, has_reference)])


def choose_steps(step_seconds: float, precisions: list[str]) -> int:
    if step_seconds <= 0.5:
        return 40
    # A dynamic loss scale may skip a dozen steps before it is low enough.
    if step_seconds <= 2 or any(FORMATS[name].needs_scale for name in precisions):
        return 20
    return 10


def _count_steps_if_finished(run: Run) -> int | None:
    """Return the number of steps of a program that ended by itself, unless they are too few to judge."""
    taken = min((len(trace.steps) for trace in run.ranks), default=0)
    finished = run.ending.status == "finished" and all(x.stop in (None, "done") for x in run.ranks)
    return taken if finished and taken >= 2 else None


def _count_later_stage_steps(trace: Trace) -> int:
    """Count the steps of optimizers that start only after the first optimizer has taken its last step."""
    first_stage = {0} | {x.optimizer for x in trace.records if x.step < len(trace.steps)}
    return sum(x.optimizer not in first_stage for x in trace.records)


class _CheckSession(Session):
    def __init__(self, request: CheckRequest, machine: Machine, folder: Path, progress: Progress) -> None:
        super().__init__(machine, folder, progress, strict=request.strict, fresh_baseline=True)
        self._request = request
        self._later_steps = 0
        self._is_shortened = False
        self.failure: FirstLookFailed | None = None
        self.failed_forcing: str | None = None
        """Why the command cannot serve as its own reference in fp32."""
        self.can_be_kept = False
        """Whether a suite with the same reference would work."""
        self.first_look_seconds = 0.0

    def plan_suite(self, precisions: list[str]) -> Suite:
        request, program = self._request, self._request.program
        folder = self._folder / file_name(program.name)
        launches = _QUICK_LAUNCHES if request.quick else _LAUNCHES
        try:
            look = take_first_look(program, FIRST_LOOK_STEPS, launches, self._machine, folder, self._progress)
        except FirstLookFailed as failure:
            self.failure = failure
            precision = failure.look.precision if failure.look.steps_taken else "fp32"
            return program.make_suite(FIRST_LOOK_STEPS, [program.make_case(precision, precision)])
        self.first_look_seconds = look.run.ending.seconds
        forced = look.choose_forced_precisions(precisions, bool(program.reference))
        cases = [program.make_case(name, name, force_amp=bool(forced)) for name in forced or [look.precision]]
        steps = request.steps or choose_steps(look.usage.step_seconds or 0, [x.precision for x in cases])
        reference = "the reference" if program.reference else "itself in fp32"
        plan = f"running it under {' and '.join(forced)} autocast" if forced else f"comparing it with {reference}"
        self._progress.remark(f"The command trains in {look.precision}. Checking {steps} steps by {plan}.")
        suite = program.make_suite(steps, cases, look.needs_forced_fp32, look.find_preload())
        self._run_reference_and_cases(suite)
        suite = self._shorten_to_steps_taken(suite)
        if request.quick and not self.failed_forcing:
            self._machine.notice(
                "This was a quick check: the loss curve and the gradients were not compared with the range that "
                "rounding explains. Remove --quick to compare them."
            )
        return suite

    def _run_reference_and_cases(self, suite: Suite) -> None:
        """Run the reference and the cases in parallel. The judge later takes the finished runs from the job cache."""
        jobs = self._make_jobs(suite)

        def run_reference() -> None:
            first = jobs.reference()
            if not find_run_error(first) and not explain_unreadable_layout(first.ranks) and first.ranks[0].applied:
                record.probe_reference(jobs, first)  # the cases are slower, so they are still running

        runs: list[Callable[[], object]] = [run_reference]
        runs += [functools.partial(jobs.run, case) for case in suite.cases if jobs.can_run(case)]
        self._machine.map(lambda run: run(), runs)

    def _shorten_to_steps_taken(self, suite: Suite) -> Suite:
        """Reduce the suite's steps to the number that the program took, if it finished early."""
        jobs = self._make_jobs(suite)
        run = jobs.reference()
        if suite.forces_fp32 and _count_steps_if_finished(run) is None and find_run_error(run):
            # Decide this now. With fewer steps it would be another job, which could time out a second time.
            self.failed_forcing = explain_failed_forcing(run, own := jobs.run(suite.cases[0]))
            run = own
        if (taken := _count_steps_if_finished(run)) is None or taken >= suite.steps:
            return suite
        self._is_shortened, self._later_steps = True, _count_later_stage_steps(run.ranks[0])
        subject = "The program's first optimizer stops" if self._later_steps else "The program finishes"
        self._progress.remark(f"{subject} after {taken} steps, so only those steps are checked.")
        for case in suite.cases:
            remove_run(jobs.folder_of(case))
        return replace(suite, file=suite.file.model_copy(update={"steps": taken}))

    def _make_jobs(self, suite: Suite) -> Jobs:
        return replace(super()._make_jobs(suite), quick=self._request.quick, later_steps=self._later_steps)

    def _announce_launches(self, jobs: Jobs, cases: list[Case]) -> None:
        """Do nothing, because `take_first_look` has already printed the number of launches."""

    def _get_baseline(self, jobs: Jobs) -> Baseline | NoBaseline:
        if self.failure:
            raise self.failure
        if jobs.suite.forces_fp32:
            own = jobs.run(jobs.suite.cases[0])
            self.failed_forcing = self.failed_forcing or explain_failed_forcing(jobs.reference(), own)
        if self.failed_forcing:
            no_baseline = self._drop_reference(jobs, self.failed_forcing)
            self.can_be_kept = True
            return no_baseline
        try:
            baseline = record.record(jobs, formats=[], must_learn=False)
        except (RunError, NotFp32) as error:
            if not jobs.suite.forces_fp32:
                raise
            return self._drop_reference(jobs, f"{_UNUSABLE} {error}")
        reference = jobs.reference()
        self.can_be_kept = find_refusal(reference) is None
        if fall := learning.find_missing_fall(reference.ranks):
            advice = "let the program train for longer" if self._is_shortened else "raise --steps"
            self._machine.notice(
                f"In fp32 the loss goes {fall} in {jobs.suite.steps} steps, which is not a clear decrease. This check "
                f"therefore does not show that the model learns. If this loss should still be falling, {advice}."
            )
        return baseline

    def _drop_reference(self, jobs: Jobs, why: str) -> NoBaseline:
        """Tell the user that forcing fp32 failed. If the program also fails by itself, raise that error instead."""
        if error := find_run_error(jobs.run(jobs.suite.cases[0])):
            raise RunError(error)
        headline, *log = jobs.suite.secrets.hidden_in_prose(why).splitlines()
        headline = headline.removesuffix(".")
        self._machine.notice("\n".join([f"{headline}. {_WITHOUT_REFERENCE}", *log]))
        return NoBaseline(headline, due=self._request.strict)

    def _judge(self, jobs: Jobs, baseline: Baseline | NoBaseline, case: Case) -> CaseResult:
        result = super()._judge(jobs, baseline, case)
        if "fp8" in result.ran_as and case.precision != "fp8":  # emulated fp8, which only the shadow step can see
            self.can_be_kept = False
            return self._judge(jobs, baseline, case.model_copy(update={"precision": "fp8"}))
        is_unjudged = result.outcome == "error" and not result.checks
        uses_forcing = jobs.suite.forces_fp32 and isinstance(baseline, Baseline)
        if is_unjudged and uses_forcing and not find_run_error(jobs.run(case)):  # a twin may run out of memory, say
            self.can_be_kept = False
            return self._judge(jobs, self._drop_reference(jobs, f"{_UNUSABLE} {result.reason}"), case)
        return result

    def _judge_after_baseline_error(self, jobs: Jobs, case: Case, error: ConvcheckError) -> CaseResult:
        """Diagnose the case's own run, which may show the fault that made the same program unusable as a reference."""
        unjudged = super()._judge_after_baseline_error(jobs, case, error)
        if not isinstance(error, RefreshRefused | RunError):
            return unjudged
        run = self.failure.look.run if self.failure else jobs.run(case)
        return judge_alone(jobs, case, run, str(error)) or replace(unjudged, seconds=round(run.ending.seconds, 3))

    def _store_result(self, suite: Suite, result: CaseResult) -> CaseResult:
        return super()._store_result(suite, result.with_text(without_suite_advice))

    def _reproduce_command(self, suite: Suite, case: Case) -> str:
        request = self._request
        flags = [] if self.failure else ["--steps", str(suite.steps)]
        flags += ["--precision", case.precision] if case.force_amp else []
        flags += [flag for flag, given in (("--quick", request.quick), ("--strict", request.strict)) if given]
        flags += ["--threads", str(request.placement.threads)] if request.placement.threads else []
        return request.command_line("check", flags)
