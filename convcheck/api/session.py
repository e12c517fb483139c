"""One run of several suites. Its reports are kept up to date, so that they hold what had finished whenever it dies."""

from __future__ import annotations

import math
import os
import shlex
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import convcheck
from convcheck.api import output
from convcheck.api.history import History
from convcheck.baseline import store
from convcheck.baseline.model import Baseline
from convcheck.core.errors import BaselineError, ConvcheckError, own_fault
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.judge import record
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.judge.verdict import judge, unjudged
from convcheck.report.writing import write_reports
from convcheck.runner.job import Cancelled
from convcheck.runner.machine import Machine
from convcheck.runner.requirements import count_ranks, why_it_cannot_run
from convcheck.suite.model import Suite, file_name
from convcheck.suite.schema import Case

UNFINISHED = "convcheck was stopped before this case finished."


@dataclass(frozen=True)
class _Task:
    jobs: Jobs
    baseline: Baseline
    case: Case


class Session:
    def __init__(self, machine: Machine, folder: Path, progress: Progress, strict: bool, fresh: bool) -> None:
        self.flags = [flag for flag, given in (("--fresh-baseline", fresh), ("--strict", strict)) if given]
        """What a command needs to reproduce a case."""
        self.history: History | None = None
        self._machine, self._folder, self._progress, self._strict, self._fresh = (
            machine,
            folder,
            progress,
            strict,
            fresh,
        )
        self._out = folder.parent
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._suites: dict[str, SuiteResult] = {}
        self._left_out: list[str] = []
        self._cases: dict[str, dict[str, CaseResult]] = {}

    def run(self, selection: list[tuple[Suite, list[Case]]], max_ranks: int | None) -> Results:

        def fits(case: Case) -> bool:
            return count_ranks(case, self._machine.hardware) <= (max_ranks or math.inf)

        self._left_out = [f"{suite.name}::{x.name}" for suite, cases in selection for x in cases if not fits(x)]
        fitting = ((suite, [x for x in cases if fits(x)]) for suite, cases in selection)
        selection = [(suite, cases) for suite, cases in fitting if cases]
        for suite, cases in selection:
            self._suites[suite.name] = SuiteResult(suite.name, str(suite.path), [], fresh_baseline=self._fresh)
            self._cases[suite.name] = {case.name: self._unjudged(suite, case, UNFINISHED) for case in cases}
        try:
            self._write(interrupted=True, final=False)
            self._judge([task for suite, cases in selection for task in self._prepare(suite, cases)])
        except KeyboardInterrupt:
            self._machine.close()
            return self._write(interrupted=True, final=True)
        self._machine.close()
        return self._write(interrupted=False, final=True)

    def _unjudged(self, suite: Suite, case: Case, reason: str) -> CaseResult:
        return self._placed(suite, replace(unjudged(suite, case), reason=reason))

    def _placed(self, suite: Suite, result: CaseResult) -> CaseResult:
        folder, replay = (x and os.path.relpath(x, self._out) for x in (result.folder, result.replay_folder))
        probes, twins = (
            [os.path.relpath(x, self._out) for x in y] for y in (result.probe_folders, result.twin_folders)
        )
        command = self._reproduce(suite, suite.case(result.name))
        return replace(
            result, folder=folder, replay_folder=replay, probe_folders=probes, twin_folders=twins, reproduce=command
        )

    def _reproduce(self, suite: Suite, case: Case) -> str:
        return shlex.join(["convcheck", "run", suite.argument, "-k", case.name, *self.flags])

    def _jobs(self, suite: Suite) -> Jobs:
        return Jobs(suite, self._machine, self._folder / file_name(suite.name), self._progress)

    def _announce(self, jobs: Jobs, cases: list[Case]) -> None:
        recording = record.runs_for(record.formats_of(jobs.suite)) if self._fresh else 0
        jobs.announce(recording + sum(case.seeds + 1 for case in cases))  # each has a rerun for the shadow step

    def _load(self, jobs: Jobs) -> Baseline:
        return record.record(jobs) if self._fresh else store.load_for(jobs.suite)

    def _without_baseline(self, jobs: Jobs, case: Case, error: ConvcheckError) -> CaseResult:
        return self._unjudged(jobs.suite, case, str(error))

    def _finish(self, suite: Suite, result: CaseResult) -> None:
        self._cases[suite.name][result.name] = result
        self._progress.finished(suite.name, result)

    def _prepare(self, suite: Suite, cases: list[Case]) -> list[_Task]:
        runnable = []
        for case in cases:
            if why := why_it_cannot_run(suite, case, self._machine.hardware):
                if self._strict:
                    self._finish(
                        suite, self._unjudged(suite, case, f"It cannot run here: {why} --strict forbids a skip.")
                    )
                else:
                    self._finish(
                        suite, replace(self._unjudged(suite, case, f"It cannot run here: {why}"), outcome="skipped")
                    )
            else:
                runnable.append(case)
        jobs = self._jobs(suite)
        if runnable:
            self._announce(jobs, runnable)
        try:
            baseline = self._baseline(jobs) if runnable else None
        except ConvcheckError as error:
            if isinstance(error, BaselineError):
                self._suites[suite.name] = replace(self._suites[suite.name], baseline_problem=str(error))
            for case in runnable:
                self._finish(suite, self._without_baseline(jobs, case, error))
            return []
        return [_Task(jobs, baseline, case) for case in runnable if baseline]

    def _baseline(self, jobs: Jobs) -> Baseline:
        name = jobs.suite.name
        baseline = self._load(jobs)
        self._suites[name] = replace(self._suites[name], baseline=baseline.provenance)
        with suppress(OSError):  # on a full disk the cases will say so
            copy = jobs.folder / output.BASELINE_COPY
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(store.dumps(baseline), encoding="utf-8")
            self._suites[name] = replace(self._suites[name], baseline_copy=str(copy.relative_to(self._out)))
        return baseline

    def _judge(self, tasks: list[_Task]) -> None:
        costs = {id(task): task.jobs.of(task.case).cost for task in tasks}
        tasks.sort(key=lambda task: -costs[id(task)])
        for task in tasks:
            suite, folder = task.jobs.suite, task.jobs.folder_of(task.case)
            self._progress.planned(suite.name, task.case.name, suite.steps, costs[id(task)], folder)
        waiting = dict(zip(self._machine.start(self._verdict, tasks), tasks, strict=True))
        unwritten, next_write = False, 0.0
        while waiting:
            for future in wait(waiting, 0.25, FIRST_COMPLETED).done:
                self._finish(waiting.pop(future).jobs.suite, future.result())
                unwritten = True
            if unwritten and waiting and (now := time.monotonic()) >= next_write:
                self._write(interrupted=True, final=False)
                # However many cases there are, rewriting the reports takes no more than a twentieth of the time.
                unwritten, next_write = False, now + 20 * (time.monotonic() - now)
            self._progress.tick()

    def _verdict(self, task: _Task) -> CaseResult:
        suite = task.jobs.suite
        try:
            return self._placed(suite, judge(task.jobs, task.baseline, task.case, strict=self._strict))
        except Cancelled:
            return self._unjudged(suite, task.case, UNFINISHED)
        except OSError as error:
            return self._unjudged(suite, task.case, f"{error.filename or self._out}: {error.strerror}.")
        except Exception as error:  # one case's odd trace must not cost the others their verdicts
            reason = f"convcheck itself broke while judging it, at {own_fault(error)}. Please report this."
            return self._unjudged(suite, task.case, reason)

    def _write(self, interrupted: bool, final: bool) -> Results:
        suites = [replace(suite, cases=list(self._cases[name].values())) for name, suite in self._suites.items()]
        used = {x.environment["device"] for suite in suites for x in suite.cases if "device" in x.environment}
        results = Results(
            suites=suites,
            started=self._started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            seconds=round(time.monotonic() - self._clock, 3),
            device="cpu" if used == {"cpu"} else self._machine.hardware.device,
            convcheck=convcheck.__version__,
            interrupted=interrupted,
            left_out=self._left_out,
            notices=self._machine.notices,
        )
        if self.history and not interrupted:
            results = self.history.remember(results, self._started, self._out)
        return write_reports(results, self._out, final, self.history.problems if self.history else ())
