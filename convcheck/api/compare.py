"""Judges the logs of finished runs, and writes the reports."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

import convcheck
from convcheck.api import output
from convcheck.core.errors import UsageError
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.logs import plot_data, readers, verdict
from convcheck.logs.curves import Choice, extract_log
from convcheck.logs.model import Log, Unreadable
from convcheck.logs.readers import regex
from convcheck.report.files import refuse_foreign_files, remove_stale_reports
from convcheck.report.writing import write_reports

_SUITE = "logs"


def compare(logs: Sequence[str], references: Sequence[str], choice: Choice, pattern: str | None, out: Path) -> Results:
    """A log that cannot be read is an error among the results. A reference that cannot be is bad usage."""
    started, clock = datetime.now(UTC), time.monotonic()
    output.retire_reports(out)
    reading = _Reading(choice, pattern, [*logs, *references])
    flags = [word for path in references for word in ("--reference", path)] + reading.flags
    with np.errstate(all="ignore"):  # a diverged run's values overflow any sum
        standards = [x for path in dict.fromkeys(references) for x in _references(reading, path)]
        refuse_foreign_files(out)
        with output.claimed(out / "runs") as folder:
            remove_stale_reports(out)
            cases: list[CaseResult] = []
            for path in dict.fromkeys(logs):
                command = shlex.join(["convcheck", "compare", path, *flags])
                for name, log in reading.runs(path).items():
                    place = folder / _SUITE / str(len(cases) + 1)
                    cases.append(replace(_judged(name, log, standards, place, out), reproduce=command))
            named = ", ".join(x.log.name for x in standards)
            suite = SuiteResult(_SUITE, f"References: {named}" if named else "No reference", cases, of_logs=True)
            results = Results(
                [suite],
                started=started.strftime("%Y-%m-%dT%H:%M:%SZ"),
                seconds=round(time.monotonic() - clock, 3),
                device="logs",
                convcheck=convcheck.__version__,
                notices=list(dict.fromkeys(f"Reference {x.log.name}: {' '.join(x.log.notes)}" for x in standards)),
            )
            return write_reports(results, out)


class _Reading:
    def __init__(self, choice: Choice, pattern: str | None, paths: list[str]) -> None:
        self._choice, self._pattern = choice, None if pattern is None else regex.compile_pattern(pattern)
        given = {"--metric": choice.metric, "--held-out": choice.held_out, "--step": choice.step, "--pattern": pattern}
        self.flags = [word for flag, value in given.items() if value for word in (flag, value)]
        if missing := [path for path in paths if not os.path.exists(_split(path)[0])]:
            raise UsageError(f"There is no {missing[0]}.")

    def runs(self, argument: str) -> dict[str, Log | Unreadable]:
        path, wanted = _split(argument)
        try:
            tables = readers.read(Path(path), self._pattern, self._choice.named)
        except Unreadable as why:
            return {argument: why}
        if wanted and wanted not in (runs := [table.run for table in tables]):
            raise UsageError(f"{path} has no run {wanted}. It has: {', '.join(filter(None, runs)) or 'only one'}.")
        found: dict[str, Log | Unreadable] = {}
        for table in (x for x in tables if wanted in ("", x.run)):
            name = f"{path}::{table.run}" if table.run else path
            try:
                found[name] = extract_log(name, table, self._choice)
            except Unreadable as why:
                found[name] = why
        return found


def _split(argument: str) -> tuple[str, str]:
    """FILE::RUN names one run of several."""
    path, _, run = (argument, "", "") if os.path.exists(argument) else argument.partition("::")
    return path, run


def _references(reading: _Reading, path: str) -> list[verdict.Reference]:
    found = []
    for name, log in reading.runs(path).items():
        try:
            if isinstance(log, Unreadable):
                raise log
            found.append(verdict.Reference.of(log))
        except Unreadable as why:
            raise UsageError(f"The reference {name} cannot be used. {why}") from None
    return found


def _judged(
    name: str, log: Log | Unreadable, standards: list[verdict.Reference], folder: Path, out: Path
) -> CaseResult:
    if isinstance(log, Unreadable):
        return CaseResult(name, "error", reason=f"Cannot judge {name}. {log}", precision="")
    began = time.monotonic()
    # A run among its own references would be judged by itself.
    others = [x for x in standards if not _is_same_run(x.log.name, name)]
    result, bands = verdict.judge(log, others or standards)
    try:
        plot_data.save(log, bands, folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}. Choose another --out.") from None
    return replace(result, folder=os.path.relpath(folder, out), seconds=round(time.monotonic() - began, 3))


def _is_same_run(one: str, other: str) -> bool:
    (path, run), (other_path, other_run) = _split(one), _split(other)
    return run == other_run and os.path.samefile(path, other_path)
