"""Shows progress: bars with the time left on a terminal, and occasional plain lines in a CI log."""

from __future__ import annotations

import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import rich.progress
from rich.console import Console

from convcheck.core.findings import Finding
from convcheck.core.results import CaseResult
from convcheck.judge.progress import Progress
from convcheck.report import text
from convcheck.report.screen import STYLES, say
from convcheck.trace.writer import trace_file

_SECONDS_BETWEEN_LOG_LINES = 15


def _describe_time_left(spent: float, share_done: float) -> str:
    left = spent * (1 - min(share_done, 1)) / share_done
    return f"about {left / 60:.0f} min left" if left > 100 else f"about {left:.0f} s left"


@dataclass
class _Recording:
    """Counts the runs of a reference and its twins."""

    started: float
    total: int = 0
    done: int = 0


@dataclass
class _RunningCase:
    steps: int
    cost: float
    trace: Path
    steps_taken: int = 0
    bytes_read: int = 0
    bar: rich.progress.TaskID | None = None

    def count_new_steps(self) -> None:
        if self.trace.exists():
            with self.trace.open("rb") as stream:
                stream.seek(self.bytes_read)
                whole_lines = stream.read().rpartition(b"\n")[0]
            self.bytes_read += len(whole_lines)
            self.steps_taken += len(re.findall(rb'"kind":"step","step":\d+,"optimizer":0,', whole_lines))


class TerminalProgress(Progress):
    def __init__(self, console: Console, is_check: bool = False) -> None:
        """With `is_check`, a case's findings are printed when it finishes, and the baseline is not mentioned."""
        self._console, self._is_check = console, is_check
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[note]}"),
            console=console,
            transient=True,
            disable=not console.is_interactive,
        )
        self._overall_bar: rich.progress.TaskID | None = None
        self._overall_started = self._last_line_at = time.monotonic()
        self._total_cost = 0.0
        self._cases: dict[tuple[str, str], _RunningCase] = {}
        self._recording, self._recording_lock = _Recording(time.monotonic()), threading.Lock()
        self._printed_findings: set[tuple[str, str, str]] = set()

    def __enter__(self) -> TerminalProgress:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear_bars()

    def clear_bars(self) -> None:
        """Call this before printing a table or asking a question."""
        if self._console.is_interactive:
            self._bars.stop()
        for task in self._bars.task_ids:
            self._bars.remove_task(task)
        self._overall_bar = None

    def remark(self, words: str) -> None:
        self._print(words)

    def recording(self, suite: str, runs: int) -> None:
        self.clear_bars()
        if not self._is_check:
            self._print(f"Recording the baseline of {text.one_line(suite)}, in {runs} runs.")
        self._start_overall_bar("recording")
        self._recording = _Recording(time.monotonic(), runs)
        # Delay the next log line: runs that `check` has cached finish at once, and would skew the time estimate.
        self._last_line_at = time.monotonic()

    def making_twins(self, suite: str, number_format: str, runs: int, made: int = 0) -> None:
        with self._recording_lock:
            if self._recording.done >= self._recording.total:
                self._recording = _Recording(time.monotonic())
            self._recording.total += runs
            if made:
                self._print(f"Those {made} runs are too few to judge the {number_format} curves. Making {runs} more.")
                return
            self._print(
                f"Measuring the range that {number_format} rounding explains for {text.one_line(suite)}, "
                f"with {runs} runs of the reference that have rounding noise added."
            )

    def recorded_one(self, suite: str) -> None:
        with self._recording_lock:
            runs = self._recording
            runs.done += 1
            if not self._cases:
                self._update_overall_bar(runs.done / runs.total)
            if self._is_log_line_due() and runs.done < runs.total:
                left = _describe_time_left(time.monotonic() - runs.started, runs.done / runs.total)
                self._print(f"{runs.done} of {runs.total} runs done, {left}.")

    def found(self, suite: str, case: str, findings: list[Finding]) -> None:
        for finding in findings:
            if (key := (suite, case, finding.cause)) not in self._printed_findings:
                self._printed_findings.add(key)
                seen = text.one_line(finding.seen or finding.message)
                self._print(f"{finding.severity} {text.label(suite, case)}  {finding.cause}: {seen}")

    def planned(self, suite: str, case: str, steps: int, cost: float, folder: Path) -> None:
        if not self._cases:
            self._start_overall_bar("all cases")
        self._cases[suite, case] = _RunningCase(steps, cost, trace_file(folder, 0))
        self._total_cost += cost

    def finished(self, suite: str, result: CaseResult) -> None:
        if case := self._cases.pop((suite, result.name), None):
            if case.bar is not None:
                self._bars.remove_task(case.bar)
            if self._is_check and self._cases:  # after the last case, the full report follows at once
                self.found(suite, result.name, result.findings)
            line = f"{result.outcome:<7} {text.label(suite, result.name)}  {result.seconds:.1f} s"
            if any(finding.cause == "no-bands" for finding in result.warnings):
                line += f"  {text.no_bands(result)}"
            self._print(line, STYLES[result.outcome])

    def tick(self) -> None:
        if self._console.is_interactive:
            self._update_case_bars()
        elif self._is_log_line_due() and self._recording.done >= self._recording.total:
            self._print_steps_taken()

    def _start_overall_bar(self, title: str) -> None:
        self.clear_bars()
        self._bars.start()
        self._total_cost, self._overall_started = 0.0, time.monotonic()
        self._overall_bar = self._bars.add_task(title, total=1.0, note="")

    def _update_overall_bar(self, share_done: float) -> None:
        if self._overall_bar is not None and share_done > 0.02:
            note = _describe_time_left(time.monotonic() - self._overall_started, share_done)
            self._bars.update(self._overall_bar, completed=share_done, note=note)

    def _update_case_bars(self) -> None:
        for (suite, name), case in self._cases.items():
            case.count_new_steps()
            if case.steps_taken:
                if case.bar is None:
                    case.bar = self._bars.add_task(text.label(suite, name), total=case.steps, note="")
                note = f"step {case.steps_taken} of {case.steps}" if case.steps_taken < case.steps else "judging"
                self._bars.update(case.bar, completed=case.steps_taken, note=note)
        # Training counts as nine tenths of a case's cost, and judging as the rest.
        cost_left = sum(x.cost * (1 - 0.9 * min(x.steps_taken / x.steps, 1)) for x in self._cases.values())
        self._update_overall_bar(1 - cost_left / (self._total_cost or 1))

    def _print_steps_taken(self) -> None:
        parts = []
        for (suite, name), case in self._cases.items():
            case.count_new_steps()
            if 0 < case.steps_taken < case.steps:
                parts.append(f"{text.label(suite, name)} is at step {case.steps_taken} of {case.steps}")
        if parts:
            self._print("; ".join(parts) + ".")

    def _is_log_line_due(self) -> bool:
        return not self._console.is_interactive and time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LOG_LINES

    def _print(self, line: str, style: str = "") -> None:
        self._last_line_at = time.monotonic()
        say(self._console, line, style)
