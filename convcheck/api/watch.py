"""`convcheck watch`: runs a real job, judges the samples that it writes, and keeps the reports current."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import convcheck
from convcheck.api import output
from convcheck.core.errors import UsageError, describe_internal_error
from convcheck.core.frames import PACKAGE_FOLDER
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.core.secrets import Secrets
from convcheck.runner.foreground import JobStatus, run_alone, run_in_foreground
from convcheck.trace.samples import EVERY_VARIABLE, FOLDER_VARIABLE, list_sample_files

if TYPE_CHECKING:
    from convcheck.judge.monitor import Monitor

Say = Callable[[str], None]
_POLL_SECONDS = 0.25
_REPORT_SHARE = 0.01
"""Unless there is a new finding, rewriting the reports takes at most this share of one core."""


def watch_command(command: list[str], every: int | None, max_loss_gap: float, out: Path, say: Say) -> int:
    """Run the job, and return its exit code, or minus the signal that ended it."""
    with contextlib.ExitStack() as stack:
        try:
            output.mark_reports_stale(out)
            folder = _make_sample_folder(stack.enter_context(output.claim_runs_folder(out)))
        except (UsageError, OSError) as error:  # a job that has waited in a queue must not be lost to this
            say(f"the job runs unwatched. {error}")
            return run_alone(command)
        boot = os.path.join(PACKAGE_FOLDER, "observe", "boot")
        env = os.environ | {FOLDER_VARIABLE: str(folder), EVERY_VARIABLE: str(every or "")}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, env.get("PYTHONPATH")]))
        return run_in_foreground(command, env, functools.partial(_follow_job, command, max_loss_gap, folder, out, say))


def _make_sample_folder(runs: Path) -> Path:
    """Each job gets a new folder, because an earlier job may have outlived its convcheck and still write samples."""
    for old in runs.glob("samples-*"):
        _remove_sample_folder(old)
    return Path(tempfile.mkdtemp(prefix="samples-", dir=runs))


def _remove_sample_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for file in list_sample_files(folder):
            (folder / file.name).unlink()
        folder.rmdir()


def _follow_job(command: list[str], max_loss_gap: float, folder: Path, out: Path, say: Say, job: JobStatus) -> None:
    """This runs in a process of its own. The slow imports are here, so that they do not delay the job."""
    output.keep_matplotlib_out_of_home()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    secrets = Secrets([os.environ], [command])
    try:
        gc.disable()  # collections would take a fifth of the time of the imports
        from convcheck.judge.monitor import Monitor, SampleReader

        monitor, reader, reporter = Monitor(max_loss_gap), SampleReader(folder), _Reporter(command, secrets, out, say)
        reporter.update(monitor, has_news=True)
        gc.freeze()
        gc.enable()
        while not job.has_ended(_POLL_SECONDS):
            reporter.update(monitor, has_news=reader.read_into(monitor))
        reader.read_rest_into(monitor)
        monitor.end(job.code)
        reporter.finish(monitor)
        _remove_sample_folder(folder)
    except Exception as error:
        say(secrets.hidden(f"watching has stopped, and the job goes on. {describe_internal_error(error)}"))
        while job.code is None and not job.has_ended(_POLL_SECONDS):  # this process also witnesses the job's signals
            pass


class _Reporter:
    """Rewrites the reports, and prints each finding once. A warning is printed again if it becomes a failure."""

    def __init__(self, command: list[str], secrets: Secrets, out: Path, say: Say) -> None:
        self._command, self._secrets, self._out, self._say = secrets.command_line(command), secrets, out, say
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._printed: set[object] = set()
        self._next_write = 0.0
        self._is_stale = False

    def update(self, monitor: Monitor, has_news: bool) -> None:
        self._is_stale |= has_news
        has_printed = has_news and self._print_news(monitor)
        if has_printed or (self._is_stale and time.monotonic() >= self._next_write):
            began = time.process_time()
            self._write(self._describe(monitor), is_running=True)
            # The first plots also import matplotlib, which says nothing of what the next ones will cost.
            self._next_write = time.monotonic() + min(time.process_time() - began, 0.1) / _REPORT_SHARE

    def finish(self, monitor: Monitor) -> None:
        from convcheck.report import files, text, writing

        self._print_news(monitor)
        case = self._describe(monitor)
        writing.append_job_summary(self._write(case, is_running=False))
        counts = {"failure": len(case.failures), "warning": len(case.warnings)}
        found = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
        summary = f"{found or 'no finding'} in {monitor.describe_samples()}."
        summary += f" Matmuls ran as {case.ran_as}." if case.ran_as else ""
        page = f" Report: {self._out / files.PAGE}" if (self._out / files.PAGE).exists() else ""
        self._say(self._secrets.hidden_in_prose(f"{text.headline(case) if case.reason else summary}{page}"))

    def _describe(self, monitor: Monitor) -> CaseResult:
        from convcheck.judge.verdict import quote_source_lines
        from convcheck.suite.advice import without_suite_advice

        case = replace(monitor.result(), command=self._command, seconds=round(time.monotonic() - self._clock, 3))
        return quote_source_lines(case.with_text(without_suite_advice), self._secrets, Path())

    def _print_news(self, monitor: Monitor) -> bool:
        from convcheck.report import text

        count, case = len(self._printed), self._describe(monitor)
        for finding in case.findings:
            place = None if finding.cause == "non-finite" else finding.source  # its origin may be found only later
            self._print_once((finding.cause, place, finding.severity), text.describe_finding(finding))
        for dropped in (x for x in case.not_checked if x.due):
            self._print_once(dropped.check, text.one_line(f"no longer checking {dropped.check}: {dropped.reason}."))
        return len(self._printed) > count

    def _print_once(self, key: object, message: str) -> None:
        if key not in self._printed:
            self._printed.add(key)
            self._say(message)

    def _write(self, case: CaseResult, is_running: bool) -> Results:
        from convcheck.report.writing import write_reports

        results = Results(
            [SuiteResult("watch", "Samples of a real job", [case], is_watched=True)],
            started=self._started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            seconds=case.seconds,
            device=case.environment.get("device", "cpu"),
            convcheck=convcheck.__version__,
            interrupted=is_running,
        )
        results, self._is_stale = write_reports(results, self._out), False
        for problem in results.problems:
            self._print_once("problem", self._secrets.hidden_in_prose(problem))
        return results
