"""`convcheck check`: judges a command that has no suite against the same command in fp32.

A short run of the command (the "first look") decides the cases and the number of steps. These form a suite in memory,
which runs like any other. Its baseline is recorded in the same session and is not stored.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convcheck.api import output
from convcheck.api.first_look import FIRST_LOOK_STEPS, FirstLookFailed, Program, parse_precisions, take_first_look
from convcheck.api.session import Session
from convcheck.baseline import learning
from convcheck.baseline.model import Baseline
from convcheck.core.errors import ConvcheckError, RefreshRefused, RunError
from convcheck.core.formats import FORMATS
from convcheck.core.results import CaseResult, Results
from convcheck.core.secrets import Secrets
from convcheck.judge import record
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.judge.verdict import judge_alone
from convcheck.runner.machine import Machine, Placement, open_machine
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.model import Suite, file_name
from convcheck.suite.schema import Case, Reference, SuiteFile
from convcheck.trace.folder import remove_run
from convcheck.trace.reader import Trace

_LAUNCHES, _QUICK_LAUNCHES = 25, 7
"""About how many times an fp32 command is launched. A mixed-precision command has only one case, and needs fewer."""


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
        return Secrets([os.environ], [command]).command_line(words)


@dataclass(frozen=True)
class CheckOutcome:
    results: Results
    init_command: str | None
    """The command that saves this check as a suite. It is None if the program did not run."""


def check_command(request: CheckRequest, out: Path, progress: Progress) -> CheckOutcome:
    output.mark_reports_stale(out)
    precisions = parse_precisions(request.precisions)
    with open_machine(request.placement, progress.remark) as machine, output.claim_runs_folder(out) as folder:
        session = _CheckSession(request, machine, folder, progress)
        suite = session.plan_suite(precisions)
        results = session.run([(suite, suite.cases)])
    if session.failure:
        return CheckOutcome(results, None)
    flags = ["--steps", str(suite.steps), *(word for name in precisions for word in ("--precision", name))]
    return CheckOutcome(results, request.command_line("init", flags))


def choose_steps(step_seconds: float, precisions: list[str]) -> int:
    if step_seconds <= 0.5:
        return 40
    # A dynamic loss scale may skip a dozen steps before it is low enough.
    if step_seconds <= 2 or any(FORMATS[name].needs_scale for name in precisions):
        return 20
    return 10


def _count_later_stage_steps(trace: Trace) -> int:
    """Count the steps of optimizers that start only after the first optimizer has taken its last step."""
    first_stage = {0} | {x.optimizer for x in trace.records if x.step < len(trace.steps)}
    return sum(x.optimizer not in first_stage for x in trace.records)


class _CheckSession(Session):
    def __init__(self, request: CheckRequest, machine: Machine, folder: Path, progress: Progress) -> None:
        super().__init__(machine, folder, progress, strict=request.strict, fresh_baseline=True)
        self._request = request
        self._later_steps = 0
        self.failure: FirstLookFailed | None = None

    def plan_suite(self, precisions: list[str]) -> Suite:
        request, program = self._request, self._request.program
        folder = self._folder / file_name(program.name)
        launches = _QUICK_LAUNCHES if request.quick else _LAUNCHES
        try:
            look = take_first_look(program, FIRST_LOOK_STEPS, launches, self._machine, folder, self._progress)
        except FirstLookFailed as failure:
            self.failure = failure
            precision = failure.look.precision if failure.look.steps_taken else "fp32"
            return self._build_suite(FIRST_LOOK_STEPS, [program.make_case(precision, precision)])
        forced = look.choose_forced_precisions(precisions)
        cases = [program.make_case(name, name, force_amp=bool(forced)) for name in forced or [look.precision]]
        steps = request.steps or choose_steps(look.usage.step_seconds or 0, [x.precision for x in cases])
        plan = f"running it under {' and '.join(forced)} autocast" if forced else "comparing it with itself in fp32"
        self._progress.remark(f"The command trains in {look.precision}. Checking {steps} steps by {plan}.")
        suite = self._build_suite(steps, cases, look.needs_forced_fp32, look.find_preload())
        self._run_reference_and_cases(suite)
        if request.quick:
            self._machine.notice(
                "This was a quick check: the loss curve and the gradients were not compared with the range that "
                "rounding explains. Remove --quick to compare them."
            )
        return self._shorten_to_steps_taken(suite)

    def _build_suite(
        self, steps: int, cases: list[Case], force_fp32: bool = False, preload: list[str] | None = None
    ) -> Suite:
        program = self._request.program
        reference = Reference(command=program.command, force_fp32=force_fp32)
        file = SuiteFile(steps=steps, reference=reference, preload=False if preload is None else preload)
        return Suite(Path("convcheck.yaml"), "", program.name, file, program.make_case("reference"), cases)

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
        reference = jobs.reference()
        taken = min((len(trace.steps) for trace in reference.ranks), default=0)
        finished = reference.ending.status == "finished" and all(x.stop in (None, "done") for x in reference.ranks)
        if not finished or not 2 <= taken < suite.steps:
            return suite
        self._later_steps = _count_later_stage_steps(reference.ranks[0])
        subject = "The program's first optimizer stops" if self._later_steps else "The program finishes"
        self._progress.remark(f"{subject} after {taken} steps, so only those steps are checked.")
        for case in suite.cases:
            remove_run(jobs.folder_of(case))
        return replace(suite, file=suite.file.model_copy(update={"steps": taken}))

    def _make_jobs(self, suite: Suite) -> Jobs:
        return replace(super()._make_jobs(suite), quick=self._request.quick, later_steps=self._later_steps)

    def _announce_launches(self, jobs: Jobs, cases: list[Case]) -> None:
        """Do nothing, because `take_first_look` has already printed the number of launches."""

    def _get_baseline(self, jobs: Jobs) -> Baseline:
        if self.failure:
            raise self.failure
        baseline = record.record(jobs, formats=[], must_learn=False)
        falls = list(learning.falls(baseline.signals).values())
        if falls and not any(fall.is_clear for fall in falls):
            self._machine.notice(
                f"In fp32 the loss goes {falls[0]} in {jobs.suite.steps} steps, which is not a clear decrease. "
                "This check therefore does not show that the model learns. Try more --steps."
            )
        return baseline

    def _judge_without_baseline(self, jobs: Jobs, case: Case, error: ConvcheckError) -> CaseResult:
        """Diagnose the case's own run, which may show the fault that made the same program unusable as a reference."""
        unjudged = super()._judge_without_baseline(jobs, case, error)
        if not isinstance(error, RefreshRefused | RunError):
            return unjudged
        run = self.failure.look.run if self.failure else jobs.run(case)
        return judge_alone(jobs, case, run, str(error)) or replace(unjudged, seconds=round(run.ending.seconds, 3))

    def _reproduce_command(self, suite: Suite, case: Case) -> str:
        request = self._request
        flags = [] if self.failure else ["--steps", str(suite.steps)]
        flags += ["--precision", case.precision] if case.force_amp else []
        flags += [flag for flag, given in (("--quick", request.quick), ("--strict", request.strict)) if given]
        flags += ["--threads", str(request.placement.threads)] if request.placement.threads else []
        return request.command_line("check", flags)
