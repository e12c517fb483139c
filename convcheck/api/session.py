"""Judges the selected cases of several suites in parallel, and writes the reports.

The reports are rewritten as cases finish, so they hold the finished cases even if convcheck is killed.
"""

from __future__ import annotations

import math
import os
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import convcheck
from convcheck.api import output
from convcheck.api.history import HistoryWriter
from convcheck.baseline import store
from convcheck.baseline.model import Baseline, NoBaseline
from convcheck.core.errors import BaselineError, ConvcheckError, describe_internal_error
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.judge import record
from convcheck.judge.fix.remedy import fix_case
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.judge.verdict import judge, unjudged
from convcheck.report.writing import write_reports
from convcheck.runner.job import Cancelled
from convcheck.runner.machine import Machine
from convcheck.runner.requirements import count_ranks, why_it_cannot_run
from convcheck.suite.model import Suite, file_name
from convcheck.suite.schema import Case

_UNFINISHED = "convcheck was stopped before this case finished."


@dataclass(frozen=True)
class _Task:
    jobs: Jobs
    baseline: Baseline | NoBaseline
    case: Case


class Session:
    """One invocation of `convcheck run`. `convcheck check` uses a subclass."""

    def __init__(
        self,
        machine: Machine,
        folder: Path,
        progress: Progress,
        strict: bool,
        fresh_baseline: bool,
        placement_flags: Sequence[str] = (),
        history: HistoryWriter | None = None,
        fixes: bool = False,
    ) -> None:
        """`folder` is OUT/runs. `placement_flags` go into the command that reproduces a case.

        With `fixes`, the session is one of `convcheck fix`, and looks for a remedy after each verdict.
        """
        self._fixes = fixes
        self._machine = machine
        self._folder, self._out = folder, folder.parent
        self._progress = progress
        self._strict, self._fresh_baseline = strict, fresh_baseline
        self._placement_flags = placement_flags
        self._history = history
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._suites: dict[str, SuiteResult] = {}
        self._cases: dict[str, dict[str, CaseResult]] = {}
        self._left_out: list[str] = []

    def run(self, selection: list[tuple[Suite, list[Case]]], max_ranks: int | None = None) -> Results:
        selection = self._drop_large_cases(selection, max_ranks or math.inf)
        for suite, cases in selection:
            self._suites[suite.name] = SuiteResult(suite.name, str(suite.path), [], fresh_baseline=self._fresh_baseline)
            self._cases[suite.name] = {}
            for case in cases:
                self._store_result(suite, _error_result(suite, case, _UNFINISHED))
        interrupted = False
        try:
            self._write_reports(interrupted=True, final=False)
            self._judge_all([task for suite, cases in selection for task in self._prepare_tasks(suite, cases)])
        except KeyboardInterrupt:
            interrupted = True
        self._machine.close()
        return self._write_reports(interrupted, final=True)

    def _drop_large_cases(
        self, selection: list[tuple[Suite, list[Case]]], max_ranks: float
    ) -> list[tuple[Suite, list[Case]]]:
        kept = []
        for suite, cases in selection:
            large = {case.name for case in cases if count_ranks(case, self._machine.hardware) > max_ranks}
            self._left_out += [f"{suite.name}::{case.name}" for case in cases if case.name in large]
            if small := [case for case in cases if case.name not in large]:
                kept.append((suite, small))
        return kept

    def _prepare_tasks(self, suite: Suite, cases: list[Case]) -> list[_Task]:
        """Get the suite's baseline. Cases that cannot run here, or have no baseline, get their result at once."""
        runnable = []
        for case in cases:
            if why := why_it_cannot_run(suite, case, self._machine.hardware):
                self._finish(suite, cannot_run_result(suite, case, why, self._strict))
            else:
                runnable.append(case)
        if not runnable:
            return []
        jobs = self._make_jobs(suite)
        self._announce_launches(jobs, runnable)
        try:
            baseline = self._get_baseline(jobs)
        except ConvcheckError as error:
            if isinstance(error, BaselineError):
                self._suites[suite.name] = replace(self._suites[suite.name], baseline_problem=str(error))
            for case in runnable:
                self._finish(suite, self._judge_after_baseline_error(jobs, case, error))
            return []
        if isinstance(baseline, Baseline):
            self._copy_baseline(jobs, baseline)
        else:
            self._suites[suite.name] = replace(self._suites[suite.name], fresh_baseline=False)
        return [_Task(jobs, baseline, case) for case in runnable]

    def _copy_baseline(self, jobs: Jobs, baseline: Baseline) -> None:
        """Copy the baseline into --out, so that `convcheck report` can still draw its plots after a refresh."""
        name, copy = jobs.suite.name, jobs.folder / output.BASELINE_COPY
        self._suites[name] = replace(self._suites[name], baseline=baseline.provenance)
        with suppress(OSError):  # if the disk is full, the cases will report that
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(store.dumps(baseline), encoding="utf-8")
            self._suites[name] = replace(self._suites[name], baseline_copy=str(copy.relative_to(self._out)))

    def _judge_all(self, tasks: list[_Task]) -> None:
        """Judge the cases in threads, the slowest first."""
        costs = {id(task): task.jobs.of(task.case).cost for task in tasks}
        tasks.sort(key=lambda task: -costs[id(task)])
        for task in tasks:
            suite, folder = task.jobs.suite, task.jobs.folder_of(task.case)
            self._progress.planned(suite.name, task.case.name, suite.steps, costs[id(task)], folder)
        waiting = dict(zip(self._machine.start(self._judge_one, tasks), tasks, strict=True))
        has_new_results, next_write = False, 0.0
        while waiting:
            for future in wait(waiting, 0.25, FIRST_COMPLETED).done:
                self._finish(waiting.pop(future).jobs.suite, future.result())
                has_new_results = True
            if has_new_results and waiting and (now := time.monotonic()) >= next_write:
                self._write_reports(interrupted=True, final=False)
                # However many cases there are, rewriting the reports takes at most a twentieth of the time.
                has_new_results, next_write = False, now + 20 * (time.monotonic() - now)
            self._progress.tick()

    def _judge_one(self, task: _Task) -> CaseResult:
        try:
            if self._fixes:
                return fix_case(task.jobs, task.case, lambda jobs, case: self._judge(jobs, task.baseline, case))
            return self._judge(task.jobs, task.baseline, task.case)
        except Cancelled:
            reason = _UNFINISHED
        except OSError as error:
            reason = f"{error.filename or self._out}: {error.strerror}."
        except Exception as error:  # a bug that one case triggers must not cost the other cases their verdicts
            bug = describe_internal_error(error)
            reason = f"convcheck hit an internal error while judging this case: {bug}. Please report it."
        return _error_result(task.jobs.suite, task.case, reason)

    def _finish(self, suite: Suite, result: CaseResult) -> None:
        self._progress.finished(suite.name, self._store_result(suite, result))

    def _store_result(self, suite: Suite, result: CaseResult) -> CaseResult:
        """Add the command that reproduces the case, and make its folders relative so that --out can be moved."""

        def relative(path: str) -> str:
            return os.path.relpath(path, self._out)

        stored = self._cases[suite.name][result.name] = replace(
            result,
            folder=result.folder and relative(result.folder),
            replay_folder=result.replay_folder and relative(result.replay_folder),
            probe_folders=[relative(x) for x in result.probe_folders],
            twin_folders=[relative(x) for x in result.twin_folders],
            noise_folders=[relative(x) for x in result.noise_folders],
            reproduce=self._reproduce_command(suite, suite.case(result.name)),
        )
        return stored

    def _write_reports(self, interrupted: bool, final: bool) -> Results:
        suites = [replace(suite, cases=list(self._cases[name].values())) for name, suite in self._suites.items()]
        devices = {x.environment["device"] for suite in suites for x in suite.cases if "device" in x.environment}
        results = Results(
            suites=suites,
            started=self._started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            seconds=round(time.monotonic() - self._clock, 3),
            device="cpu" if devices == {"cpu"} else self._machine.hardware.device,
            convcheck=convcheck.__version__,
            interrupted=interrupted,
            left_out=self._left_out,
            notices=self._machine.notices,
        )
        if self._history and not interrupted:
            results = self._history.add_run(results, self._started, self._out)
        return write_reports(results, self._out, final, self._history.problems if self._history else ())

    def _records_baseline(self, suite: Suite) -> bool:
        return self._fresh_baseline and suite.has_reference

    # `convcheck check` overrides the methods below.

    def _make_jobs(self, suite: Suite) -> Jobs:
        return Jobs(suite, self._machine, self._folder / file_name(suite.name), self._progress)

    def _announce_launches(self, jobs: Jobs, cases: list[Case]) -> None:
        recording = record.runs_for(record.formats_of(jobs.suite)) if self._records_baseline(jobs.suite) else 0
        jobs.announce(recording + sum(case.seeds for case in cases))

    def _get_baseline(self, jobs: Jobs) -> Baseline | NoBaseline:
        return record.record(jobs) if self._records_baseline(jobs.suite) else store.load_if_any(jobs.suite)

    def _judge(self, jobs: Jobs, baseline: Baseline | NoBaseline, case: Case) -> CaseResult:
        return judge(jobs, baseline, case, strict=self._strict)

    def _judge_after_baseline_error(self, jobs: Jobs, case: Case, error: ConvcheckError) -> CaseResult:
        return _error_result(jobs.suite, case, str(error))

    def _reproduce_command(self, suite: Suite, case: Case) -> str:
        switches = {"--fresh-baseline": self._fresh_baseline, "--strict": self._strict}
        flags = [flag for flag, is_on in switches.items() if is_on]
        subcommand = "fix" if self._fixes else "run"
        return shlex.join(["convcheck", subcommand, suite.argument, "-k", case.name, *flags, *self._placement_flags])


def cannot_run_result(suite: Suite, case: Case, why: str, strict: bool) -> CaseResult:
    """Return the result of a case that this machine cannot run: a skip, or an error under --strict."""
    result = _error_result(suite, case, f"This case cannot run here: {why}")
    if strict:
        return replace(result, reason=f"{result.reason} --strict turns a skipped case into an error.")
    return replace(result, outcome="skipped")


def _error_result(suite: Suite, case: Case, reason: str) -> CaseResult:
    return replace(unjudged(suite, case), reason=reason)
