"""`convcheck check`: judges a command that has no suite against another command, or against itself in fp32.

The command becomes a suite in memory (see `check_plan`), which runs like any other. Its baseline is recorded in the
same session and is not stored. If the command cannot be forced into fp32, it is judged with no baseline.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convcheck.api import output
from convcheck.api.check_plan import Plan, plan_check
from convcheck.api.first_look import Program, open_machine_without_suite, parse_precisions
from convcheck.api.init import FIRST_RUN_TIMEOUT, list_suite_commands
from convcheck.api.session import Session
from convcheck.baseline import learning
from convcheck.baseline.model import Baseline, NoBaseline
from convcheck.core.errors import ConvcheckError, NotFp32, RefreshRefused, RunError
from convcheck.core.findings import NEEDS_REFERENCE
from convcheck.core.results import CaseResult, Results
from convcheck.judge import record
from convcheck.judge.acceptance import find_acceptance
from convcheck.judge.checks.nonfinite import is_scale_settling
from convcheck.judge.fix.remedy import is_fixable
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.judge.verdict import judge_alone
from convcheck.runner.machine import Placement
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.advice import without_suite_advice
from convcheck.suite.model import DEFAULT_TIMEOUT, Suite
from convcheck.suite.schema import Case

_QUICK = "this is a quick check, which launches the program only once. Remove --quick to compare it with fp32"
_UNTRACED = (
    "A quick check can trace only an inf or NaN that recurs in the next step. Remove --quick to have the failing step "
    "repeated and traced."
)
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
    fixes: bool = False
    """Whether this is `convcheck fix`, which goes on to look for a remedy."""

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
    fix_commands: list[str]
    """A `convcheck fix` command for each failure that it may remove."""


def check_command(request: CheckRequest, out: Path, progress: Progress) -> CheckOutcome:
    began = time.monotonic()
    output.mark_reports_stale(out)
    precisions = parse_precisions(request.precisions)
    with open_machine_without_suite(request.placement, progress) as machine, output.claim_runs_folder(out) as folder:
        is_quick = request.quick and not request.fixes  # a remedy is proven by a full check
        plan = plan_check(request.program, precisions, request.steps, is_quick, machine, folder, progress)
        suite = plan.jobs.suite
        results = _CheckSession(request, plan, folder, began).run([(suite, suite.cases)])
    request = _drop_unused_acceptances(request, results)
    next_commands = _list_next_commands(request, precisions, plan) if _can_be_kept(plan, results) else []
    fixable = [suite.case(x.name) for x in results.cases if x.outcome == "failed" and is_fixable(x)]
    return CheckOutcome(results, next_commands, [_command_for_case("fix", request, plan, x) for x in fixable])


def _drop_unused_acceptances(request: CheckRequest, results: Results) -> CheckRequest:
    """The suggested commands make a full check, in which an acceptance that a quick one did not use may still match."""
    if request.quick:
        return request
    findings = [x for case in results.cases for x in case.findings]
    used = [known for known in request.program.accept if any(find_acceptance(x, [known]) for x in findings)]
    return replace(request, program=replace(request.program, accept=used))


def _can_be_kept(plan: Plan, results: Results) -> bool:
    """Whether a suite for this command would be judged as the check was."""
    if not plan.fits_a_suite or results.interrupted or results.count("error"):
        return False
    lost_reference = any(x.check == NEEDS_REFERENCE for case in results.cases for x in case.not_checked)
    return lost_reference == bool(plan.failed_forcing or plan.jobs.quick)


def _list_next_commands(request: CheckRequest, precisions: list[str], plan: Plan) -> list[str]:
    suite = plan.jobs.suite
    flags = ["--steps", str(suite.steps), *(word for name in precisions for word in ("--precision", name))]
    if not request.program.timeout and plan.first_look_seconds > FIRST_RUN_TIMEOUT / 2:
        flags += ["--timeout", f"{DEFAULT_TIMEOUT:g}"]
    names = itertools.chain([suite.path], (Path(f"convcheck_{number}.yaml") for number in itertools.count(2)))
    path = next(x for x in names if not os.path.lexists(x))
    init = request.command_line("init", flags if path == suite.path else [*flags, "--file", str(path)])
    return [init, *list_suite_commands(path, request.placement.device, has_reference=not plan.failed_forcing)]


def _command_for_case(subcommand: str, request: CheckRequest, plan: Plan, case: Case) -> str:
    """Build a command for this case alone, with the steps that were checked."""
    flags = [] if plan.failure else ["--steps", str(plan.jobs.suite.steps)]
    flags += ["--precision", case.precision] if case.force_amp else []
    flags += ["--quick"] if request.quick and subcommand == "check" else []
    flags += ["--strict"] if request.strict else []
    flags += ["--threads", str(request.placement.threads)] if request.placement.threads else []
    return request.command_line(subcommand, flags)


class _CheckSession(Session):
    def __init__(self, request: CheckRequest, plan: Plan, folder: Path, began: float) -> None:
        machine, progress = plan.jobs.machine, plan.jobs.progress
        super().__init__(machine, folder, progress, strict=request.strict, fresh_baseline=True, fixes=request.fixes)
        self._request, self._plan = request, plan
        self._clock = began  # the first runs were made for the plan

    def _make_jobs(self, suite: Suite) -> Jobs:
        return self._plan.jobs

    def _announce_launches(self, jobs: Jobs, cases: list[Case]) -> None:
        """Do nothing, because `plan_check` has already printed the number of launches."""

    def _get_baseline(self, jobs: Jobs) -> Baseline | NoBaseline:
        if self._plan.failure:
            raise self._plan.failure
        if jobs.quick:
            return NoBaseline(_QUICK, due=False)
        if self._plan.failed_forcing:
            return self._drop_reference(jobs, self._plan.failed_forcing)
        is_same = not self._request.program.reference and not self._fixes  # a remedy is a further case
        try:
            baseline = record.record(jobs, formats=[], must_learn=False, for_same_command=is_same)
        except (RunError, NotFp32) as error:
            if not jobs.suite.forces_fp32:
                raise
            return self._drop_reference(jobs, f"{_UNUSABLE} {error}")
        if fall := learning.find_missing_fall(jobs.reference().ranks):
            advice = "let the program train for longer" if self._plan.is_shortened else "raise --steps"
            self._machine.notice(
                f"The reference's loss goes {fall} in {jobs.suite.steps} steps, which is not a clear decrease. This "
                f"check therefore does not show that the model learns. If this loss should still be falling, {advice}."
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
        if jobs.quick and result.cause == "non-finite" and not (first := result.findings[0]).source:
            return replace(result, findings=[first.with_remarks(_UNTRACED), *result.findings[1:]])
        is_unjudged = result.outcome == "error" and not result.checks
        uses_forcing = jobs.suite.forces_fp32 and isinstance(baseline, Baseline)
        if is_unjudged and uses_forcing and not find_run_error(own := jobs.run(case)):
            if is_scale_settling(own.ranks[0]):
                return result
            # A twin may have run out of memory, say.
            return self._judge(jobs, self._drop_reference(jobs, f"{_UNUSABLE} {result.reason}"), case)
        return result

    def _judge_after_baseline_error(self, jobs: Jobs, case: Case, error: ConvcheckError) -> CaseResult:
        """Diagnose the case's own run, which may show the fault that made the same program unusable as a reference."""
        unjudged = super()._judge_after_baseline_error(jobs, case, error)
        if not isinstance(error, RefreshRefused | RunError):
            return unjudged
        run = self._plan.failure.look.run if self._plan.failure else jobs.run(case)
        return judge_alone(jobs, case, run, str(error)) or replace(unjudged, seconds=round(run.ending.seconds, 3))

    def _store_result(self, suite: Suite, result: CaseResult) -> CaseResult:
        return super()._store_result(suite, result.with_text(without_suite_advice))

    def _reproduce_command(self, suite: Suite, case: Case) -> str:
        return _command_for_case("fix" if self._fixes else "check", self._request, self._plan, case)
