"""`run --history`: stores a run in the history folder, and annotates its results from the earlier runs."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import convcheck
from convcheck.baseline.build import commit_of
from convcheck.core.errors import UsageError
from convcheck.core.results import CaseResult, Note, Results, SuiteResult
from convcheck.history import records
from convcheck.history.records import Entry, Record
from convcheck.history.trends import CaseHistory, collect_case_histories, find_trend_warnings
from convcheck.report import text
from convcheck.suite.model import Suite
from convcheck.trace.usage import Usage

_HARDWARE_KEYS = ("device", "gpu", "cpu", "threads")
_MAX_REASON_LENGTH = 600


class HistoryWriter:
    def __init__(self, folder: Path, suites: list[Suite], jobs: int | None) -> None:
        """Refuse a folder that cannot be written, before any time is spent on training."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"{folder} cannot be created: {error.strerror}. Choose another --history.") from None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise UsageError(f"{folder} cannot be written. Choose another --history.")
        self._folder, self._jobs = folder, jobs
        self._suites = {suite.name: suite for suite in suites}
        # Read now, because someone may check out another commit during the run.
        self._commits = {folder: commit_of(folder) for folder in {suite.folder for suite in suites}}
        self.problems: list[str] = []

    def add_run(self, results: Results, started: datetime, out: Path) -> Results:
        """Store the run. The returned results say since when each case has failed, and warn of trends."""
        if not results.cases:
            return results
        entries = [self._make_entry(suite, case, out) for suite in results.suites for case in suite.cases]
        names = {name: [case.name for case in suite.cases] for name, suite in self._suites.items()}
        record = Record(started, entries, suites=names)
        earlier = []
        try:
            earlier = [x for x in records.read_all(self._folder) if x.started <= started]
            records.add(self._folder, record)
        except OSError as error:
            self.problems.append(f"{self._folder} cannot be written: {error.strerror}.")
        except UsageError as error:
            self.problems.append(str(error))
        histories = {(x.suite, x.case): x for x in collect_case_histories([*earlier, record])}
        suites = [
            replace(suite, cases=[_add_history_note(case, histories[suite.name, case.name]) for case in suite.cases])
            for suite in results.suites
        ]
        judged = [histories[entry.suite, entry.case] for entry in entries if entry.outcome != "skipped"]
        trends = [f"{x.suite}::{x.case}: {warning}" for x in judged for warning in find_trend_warnings(x)]
        return replace(results, suites=suites, notices=[*results.notices, *trends])

    def _make_entry(self, result: SuiteResult, case: CaseResult, out: Path) -> Entry:
        suite = self._suites[result.name]
        usage = Usage.load(out / case.folder) if case.folder else Usage()
        hardware = [*(case.environment.get(x, "") for x in _HARDWARE_KEYS), usage.processor]
        hardware += [f"{self._jobs} jobs"] if self._jobs else []
        return Entry(
            suite.name,
            case.name,
            case.outcome,
            case.cause,
            None if case.band_used is None else min(case.band_used, 1e6),
            usage.step_seconds and float(f"{usage.step_seconds:.4g}"),
            usage.memory,
            self._commits[suite.folder],
            _hash_definition(suite, case.name),
            "" if result.fresh_baseline else result.baseline.get("recorded", ""),
            ", ".join(filter(None, hardware)),
            case.environment | {"convcheck": convcheck.__version__},
            _summarise_reason(case),
        )


def _summarise_reason(case: CaseResult) -> str | None:
    """Say in one line why a case did not pass. Keep a crash log's last line, since the next run overwrites --out."""
    if case.reason:
        first, rest = text.split_reason(case)
        last = next(filter(None, map(str.strip, reversed(rest))), "")
        return text.clipped(first if last in first else f"{first} {last}", _MAX_REASON_LENGTH)
    if case.outcome == "failed" and case.failures:
        return text.clipped(text.split_message(case.failures[0])[0], _MAX_REASON_LENGTH)
    return None


def _hash_definition(suite: Suite, case: str) -> str:
    """Hash the case and its reference. Keys at their defaults are left out, so a new key changes no stored hash."""
    cases = [x.model_dump_json(exclude_defaults=True) for x in (suite.reference, suite.case(case))]
    return hashlib.sha256(suite.secrets.hidden(json.dumps([suite.steps, cases])).encode()).hexdigest()[:12]


def _add_history_note(case: CaseResult, history: CaseHistory) -> CaseResult:
    if case.outcome in ("failed", "error") and history.red_since:
        return case.with_notes([Note("history", history.red_since)])
    return case
