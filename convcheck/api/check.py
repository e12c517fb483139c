"""Judges a command that has no suite, against an fp32 reference that is derived from it and not kept."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convcheck.api import first_look as sighting
from convcheck.api import output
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
from convcheck.report.files import refuse_foreign_files, remove_stale_reports
from convcheck.runner.machine import Machine, Placement, open_machine
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.model import Suite, file_name
from convcheck.suite.schema import Case, Reference, SuiteFile
from convcheck.trace.folder import remove_run
from convcheck.trace.reader import Trace

_STEPS = ((40, 0.5), (20, 2.0))
"""So many steps, if one takes no more than so many seconds."""
_FEWEST_STEPS, _FEWEST_WITH_A_SCALE = 10, 20
"""A dynamic loss scale may skip a dozen steps before it has come down."""
_LAUNCHES, _QUICK_LAUNCHES = 25, 7
"""For a program in fp32, which gets two cases. One in mixed precision needs fewer."""
_QUICK = "This was a quick check, by invariants, probes and the shadow step. No curve was held to fp32's bands."


@dataclass(frozen=True)
class Request:
    command: list[str]
    precisions: Sequence[str] = ()
    steps: int | None = None
    quick: bool = False
    strict: bool = False
    placement: Placement = Placement()  # noqa: RUF009  # it is frozen
    writable: Sequence[str] = ()
    timeout: float | None = None
    max_loss_gap: float | None = None

    @property
    def program(self) -> sighting.Program:
        return sighting.Program(self.command, self.writable, self.timeout)

    @property
    def name(self) -> str:
        """That of its script or module."""
        words = self.command
        module = words[words.index("-m") + 1 :][:1] if "-m" in words else []
        return next((Path(x).stem for x in words if x.endswith((".py", ".sh"))), [*module, Path(words[0]).name][0])

    def line(self, verb: str, flags: list[str]) -> str:
        secrets = Secrets([os.environ], [self.command])
        flags = flags + self.program.flags
        flags = flags + ([] if self.max_loss_gap is None else ["--max-loss-gap", f"{100 * self.max_loss_gap:g}%"])
        flags = flags + (["--device", self.placement.device] if self.placement.device != "auto" else [])
        return secrets.command_line(["convcheck", verb, *flags, "--", *self.command])


@dataclass(frozen=True)
class Checked:
    results: Results
    init: str | None
    """The command that writes it as a suite. None if the program could not be watched."""


def check(request: Request, out: Path, progress: Progress) -> Checked:
    output.retire_reports(out)
    asked = sighting.forceable(request.precisions)
    with open_machine(request.placement, progress.remark) as machine:
        refuse_foreign_files(out)
        with output.claimed(out / "runs") as folder:
            remove_stale_reports(out)
            session = _Check(request, machine, folder, progress)
            suite = session.plan(asked)
            results = session.run([(suite, suite.cases)], None)
    forced = [word for name in asked for word in ("--precision", name)]
    return Checked(results, None if session.unsighted else request.line("init", ["--steps", str(suite.steps), *forced]))


def steps_for(step_seconds: float, precisions: list[str]) -> int:
    steps = next((steps for steps, most in _STEPS if step_seconds <= most), _FEWEST_STEPS)
    return max(steps, _FEWEST_WITH_A_SCALE) if any(FORMATS[x].needs_scale for x in precisions) else steps


def _later_steps(trace: Trace) -> int:
    """The steps of the optimizers that begin only once the first has taken its last."""
    earlier = {0} | {x.optimizer for x in trace.records if x.step < len(trace.steps)}
    return sum(x.optimizer not in earlier for x in trace.records)


class _Check(Session):
    def __init__(self, request: Request, machine: Machine, folder: Path, progress: Progress) -> None:
        super().__init__(machine, folder, progress, request.strict, fresh=True)
        self._request = request
        self._later_steps = 0
        self.unsighted: sighting.Unsighted | None = None

    def plan(self, asked: list[str]) -> Suite:
        request = self._request
        folder = self._folder / file_name(request.name)
        first_look = sighting.jobs_for(request.program, sighting.LOOK, self._machine, folder, self._progress)
        first_look.announce(_QUICK_LAUNCHES if request.quick else _LAUNCHES)
        try:
            seen = sighting.sight(first_look)
        except sighting.Unsighted as error:
            self.unsighted = error
            declared = error.sighting.precision if error.sighting.taken else "fp32"
            return self._suite(sighting.LOOK, [Case(name=declared, precision=declared)], False, None)
        forced = seen.precisions_to_force(asked)
        cases = [Case(name=name, precision=name, force_amp=bool(forced)) for name in forced or [seen.precision]]
        steps = request.steps or steps_for(seen.usage.step_seconds or 0, [x.precision for x in cases])
        what = f"{' and '.join(forced)} will be applied from outside" if forced else "the reference is the same in fp32"
        self._progress.remark(f"It trains in {seen.precision}, so {what}. Checking {steps} steps.")
        suite = self._suite(steps, cases, seen.needs_forced_fp32, seen.preload())
        if (taken := self._start_runs(suite)) < steps:
            self._later_steps = _later_steps(self._jobs(suite).reference().ranks[0])
            ends = "Its first stage ends" if self._later_steps else "It ends by itself"
            self._progress.remark(f"{ends} after {taken} steps, so those are checked.")
            for case in suite.cases:
                remove_run(self._jobs(suite).folder_of(case))
            suite = replace(suite, file=suite.file.model_copy(update={"steps": taken}))
        if request.quick:
            self._machine.notice(_QUICK)
        return suite

    def _suite(self, steps: int, cases: list[Case], force_fp32: bool, preload: list[str] | None) -> Suite:
        program = self._request.program
        reference = Reference(command=program.command, force_fp32=force_fp32)
        file = SuiteFile(steps=steps, reference=reference, preload=False if preload is None else preload)
        own = program.keys | {"max_loss_gap": self._request.max_loss_gap}
        first, *rest = (x.model_copy(update=own) for x in (Case(name="reference"), *cases))
        return Suite(Path("convcheck.yaml"), "", self._request.name, file, first, rest)

    def _start_runs(self, suite: Suite) -> int:
        """Returns how many steps the program has in it. All these runs are needed, and are kept for then."""
        jobs = self._jobs(suite)

        def reference() -> None:
            first = jobs.reference()
            if not find_run_error(first) and not explain_unreadable_layout(first.ranks) and first.ranks[0].applied:
                record.shadowed_reference(jobs, first)  # meanwhile the cases, which are slower, still run

        runs: list[Callable[[], object]] = [reference]
        runs += [functools.partial(jobs.run, case) for case in suite.cases if jobs.can_run(case)]
        self._machine.map(lambda run: run(), runs)
        first = jobs.reference()
        taken = min((len(trace.steps) for trace in first.ranks), default=0)
        is_whole = first.ending.status == "finished" and all(trace.stop in (None, "done") for trace in first.ranks)
        return taken if is_whole and taken >= 2 else suite.steps

    def _jobs(self, suite: Suite) -> Jobs:
        return replace(super()._jobs(suite), quick=self._request.quick, later_steps=self._later_steps)

    def _announce(self, jobs: Jobs, cases: list[Case]) -> None:
        """That was done before the first look."""

    def _load(self, jobs: Jobs) -> Baseline:
        if self.unsighted:
            raise self.unsighted
        baseline = record.record(jobs, formats=[], must_learn=False)
        falls = list(learning.falls(baseline.signals).values())
        if falls and not any(fall.is_clear for fall in falls):
            self._machine.notice(
                f"In fp32 the loss goes {falls[0]} in these {jobs.suite.steps} steps, which is no clear fall. So this "
                "does not show that it learns; more --steps may."
            )
        return baseline

    def _without_baseline(self, jobs: Jobs, case: Case, error: ConvcheckError) -> CaseResult:
        """The fault that spoils the reference is in the command too, and is then the answer."""
        if isinstance(error, RefreshRefused | RunError):
            run = self.unsighted.sighting.run if self.unsighted else jobs.run(case)
            if failed := judge_alone(jobs, case, run, str(error)):
                return self._placed(jobs.suite, failed)
        return super()._without_baseline(jobs, case, error)

    def _reproduce(self, suite: Suite, case: Case) -> str:
        request = self._request
        flags = [] if self.unsighted else ["--steps", str(suite.steps)]
        flags += ["--precision", case.precision] if case.force_amp else []
        flags += [flag for flag, given in (("--quick", request.quick), ("--strict", request.strict)) if given]
        flags += ["--threads", str(request.placement.threads)] if request.placement.threads else []
        return request.line("check", flags)
