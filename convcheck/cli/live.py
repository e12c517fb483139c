"""Progress on the terminal: bars with the time left, or plain lines in CI."""

from __future__ import annotations

import re
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType

from rich import progress as bars
from rich.console import Console

from convcheck.core.findings import Finding
from convcheck.core.results import CaseResult
from convcheck.judge.progress import Progress
from convcheck.report import text
from convcheck.report.screen import STYLES, say
from convcheck.trace.writer import trace_file

_QUIET_SECONDS = 15
"""In a pipe, the least time between two lines of progress."""


def _time_left(spent: float, share: float) -> str:
    left = spent * (1 - min(share, 1)) / share
    return f"about {left / 60:.0f} min left" if left > 100 else f"about {left:.0f} s left"


@dataclass
class _Runs:
    """Those of a reference and its twins."""

    due: int = 0
    done: int = 0
    since: float = field(default_factory=lambda: time.monotonic())


@dataclass
class _Case:
    steps: int
    cost: float
    trace: Path
    taken: int = 0
    read: int = 0
    bar: bars.TaskID | None = None

    def follow(self) -> None:
        if self.trace.exists():
            with self.trace.open("rb") as stream:
                stream.seek(self.read)
                new = stream.read().rpartition(b"\n")[0]
            self.read += len(new)
            self.taken += len(re.findall(rb'"kind":"step","step":\d+,"optimizer":0,', new))


class Live(Progress):
    def __init__(self, screen: Console, tells_findings: bool = False) -> None:
        """Findings that are known long before their verdict are told in any case."""
        self._screen, self._tells_findings = screen, tells_findings
        self._told: set[tuple[str, str, str]] = set()
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[note]}"),
        )
        self._bars = bars.Progress(*columns, console=screen, transient=True, disable=not screen.is_interactive)
        self._cases: dict[tuple[str, str], _Case] = {}
        self._overall: bars.TaskID | None = None
        self._cost, self._since = 0.0, time.monotonic()
        self._runs, self._lock = _Runs(), threading.Lock()
        self._said = time.monotonic()

    def __enter__(self) -> Live:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.pause()

    def pause(self) -> None:
        """Clears the bars, so that something else can be printed or asked."""
        if self._screen.is_interactive:
            self._bars.stop()
        for task in self._bars.task_ids:
            self._bars.remove_task(task)
        self._overall = None

    def _begin(self, title: str) -> bars.TaskID:
        self.pause()
        self._bars.start()
        self._cost, self._since = 0.0, time.monotonic()
        self._overall = self._bars.add_task(title, total=1.0, note="")
        return self._overall

    def _show(self, share: float) -> None:
        if self._overall is not None and share > 0.02:
            self._bars.update(self._overall, completed=share, note=_time_left(time.monotonic() - self._since, share))

    def _say(self, line: str, style: str = "") -> None:
        self._said = time.monotonic()
        say(self._screen, line, style)

    def _is_due(self) -> bool:
        return not self._screen.is_interactive and time.monotonic() - self._said >= _QUIET_SECONDS

    def remark(self, words: str) -> None:
        self._say(words)

    def recording(self, suite: str, runs: int) -> None:
        self.pause()
        if not self._tells_findings:
            self._say(f"Recording a baseline for {text.one_line(suite)}: {runs} runs of the reference and its twins.")
        self._begin("recording")
        self._runs = _Runs(runs)
        self._said = time.monotonic()  # a run that `check` has already made ends at once, and gives no estimate

    def making_twins(self, suite: str, number_format: str, runs: int) -> None:
        with self._lock:
            if self._runs.done >= self._runs.due:
                self._runs = _Runs()
            self._runs.due += runs
            self._say(f"Making {runs} {number_format} twins of {text.one_line(suite)}'s reference, for the bands.")

    def recorded_one(self, suite: str) -> None:
        with self._lock:
            runs = self._runs
            runs.done += 1
            if not self._cases:
                self._show(runs.done / runs.due)
            if self._is_due() and runs.done < runs.due:
                left = _time_left(time.monotonic() - runs.since, runs.done / runs.due)
                self._say(f"{runs.done} of {runs.due} runs done, {left}.")

    def found(self, suite: str, case: str, findings: list[Finding]) -> None:
        for finding in (x for x in findings if (suite, case, x.cause) not in self._told):
            self._told.add((suite, case, finding.cause))
            seen = text.one_line(finding.seen or finding.message)
            self._say(f"{finding.severity} {text.label(suite, case)}  {finding.cause}: {seen}")

    def planned(self, suite: str, case: str, steps: int, cost: float, folder: Path) -> None:
        if not self._cases:
            self._begin("all cases")
        self._cases[suite, case] = _Case(steps, cost, trace_file(folder, 0))
        self._cost += cost

    def finished(self, suite: str, result: CaseResult) -> None:
        if case := self._cases.pop((suite, result.name), None):
            if case.bar is not None:
                self._bars.remove_task(case.bar)
            if self._tells_findings and self._cases:  # or else the full account comes next
                self.found(suite, result.name, result.findings)
            line = f"{result.outcome:<7} {text.label(suite, result.name)}  {result.seconds:.1f} s"
            if any(finding.cause == "no-bands" for finding in result.warnings):
                line += f"  {text.no_bands(result)}"
            self._say(line, STYLES[result.outcome])

    def tick(self) -> None:
        if not self._screen.is_interactive:
            if self._is_due() and self._runs.done >= self._runs.due:
                self._say_steps()
            return
        for (suite, name), case in self._cases.items():
            case.follow()
            if case.taken:
                if case.bar is None:
                    case.bar = self._bars.add_task(text.label(suite, name), total=case.steps, note="")
                note = f"step {case.taken} of {case.steps}" if case.taken < case.steps else "judging"
                self._bars.update(case.bar, completed=case.taken, note=note)
        left = sum(case.cost * (1 - 0.9 * min(case.taken / case.steps, 1)) for case in self._cases.values())
        self._show(1 - left / (self._cost or 1))

    def _say_steps(self) -> None:
        for case in self._cases.values():
            case.follow()
        running = [(key, x) for key, x in self._cases.items() if 0 < x.taken < x.steps]
        if running:
            self._say("; ".join(f"{text.label(*key)} is at step {x.taken} of {x.steps}" for key, x in running) + ".")
