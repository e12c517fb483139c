"""`convcheck compare`: judges the logs of finished runs, and writes the reports."""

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
from convcheck.report.writing import write_reports

_SUITE = "logs"


def compare_logs(
    logs: Sequence[str], references: Sequence[str], choice: Choice, pattern: str | None, out: Path
) -> Results:
    """Judge each log. An unreadable log gets the outcome `error`, and an unreadable reference raises UsageError."""
    started, clock = datetime.now(UTC), time.monotonic()
    output.mark_reports_stale(out)
    reader = _LogReader(choice, pattern)
    for argument in [*logs, *references]:
        if not os.path.exists(_split_run_name(argument)[0]):
            raise UsageError(f"{argument}: no such file or folder.")
    flags = [word for path in references for word in ("--reference", path)] + reader.flags
    with np.errstate(all="ignore"):  # the values of a diverged run overflow any sum
        healthy = [x for path in dict.fromkeys(references) for x in reader.read_references(path)]
        with output.claim_runs_folder(out) as folder:
            cases: list[CaseResult] = []
            for path in dict.fromkeys(logs):
                command = shlex.join(["convcheck", "compare", path, *flags])
                for name, log in reader.read_runs(path).items():
                    result = _judge_log(name, log, healthy, folder / _SUITE / str(len(cases) + 1), out)
                    cases.append(replace(result, reproduce=command))
            names = ", ".join(x.log.name for x in healthy)
            results = Results(
                [SuiteResult(_SUITE, f"References: {names}" if names else "No reference", cases, of_logs=True)],
                started=started.strftime("%Y-%m-%dT%H:%M:%SZ"),
                seconds=round(time.monotonic() - clock, 3),
                device="logs",
                convcheck=convcheck.__version__,
                notices=list(dict.fromkeys(f"Reference {x.log.name}: {' '.join(x.log.notes)}" for x in healthy)),
            )
            return write_reports(results, out)


class _LogReader:
    """Reads logs with the columns and the pattern that the command line chose."""

    def __init__(self, choice: Choice, pattern: str | None) -> None:
        self._choice = choice
        self._pattern = None if pattern is None else regex.compile_pattern(pattern)
        given = {"--metric": choice.metric, "--held-out": choice.held_out, "--step": choice.step, "--pattern": pattern}
        self.flags = [word for flag, value in given.items() if value for word in (flag, value)]

    def read_runs(self, argument: str) -> dict[str, Log | Unreadable]:
        """Read each run in FILE, or only the one named by FILE::RUN."""
        path, wanted = _split_run_name(argument)
        try:
            tables = readers.read(Path(path), self._pattern, self._choice.named)
        except Unreadable as error:
            return {argument: error}
        if wanted and wanted not in (runs := [table.run for table in tables]):
            hint = f"Its runs are {', '.join(filter(None, runs))}." if any(runs) else "It has only one run."
            raise UsageError(f"{path} has no run named {wanted}. {hint}")
        logs: dict[str, Log | Unreadable] = {}
        for table in (x for x in tables if wanted in ("", x.run)):
            name = f"{path}::{table.run}" if table.run else path
            try:
                logs[name] = extract_log(name, table, self._choice)
            except Unreadable as error:
                logs[name] = error
        return logs

    def read_references(self, argument: str) -> list[verdict.Reference]:
        references = []
        for name, log in self.read_runs(argument).items():
            try:
                if isinstance(log, Unreadable):
                    raise log
                references.append(verdict.Reference.of(log))
            except Unreadable as error:
                raise UsageError(f"The reference {name} cannot be used. {error}") from None
        return references


def _split_run_name(argument: str) -> tuple[str, str]:
    """Split FILE::RUN, unless the whole argument names a file."""
    if os.path.exists(argument):
        return argument, ""
    path, _, run = argument.partition("::")
    return path, run


def _judge_log(
    name: str, log: Log | Unreadable, references: list[verdict.Reference], folder: Path, out: Path
) -> CaseResult:
    if isinstance(log, Unreadable):
        return CaseResult(name, "error", reason=f"Cannot judge {name}. {log}", precision="")
    began = time.monotonic()
    # A run that is also given as a reference would be compared with itself, and always pass.
    others = [x for x in references if not _is_same_run(x.log.name, name)]
    result, bands = verdict.judge(log, others or references)
    try:
        plot_data.save(log, bands, folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}. Choose another --out.") from None
    return replace(result, folder=os.path.relpath(folder, out), seconds=round(time.monotonic() - began, 3))


def _is_same_run(one: str, other: str) -> bool:
    (path, run), (other_path, other_run) = _split_run_name(one), _split_run_name(other)
    return run == other_run and os.path.samefile(path, other_path)
