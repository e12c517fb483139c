"""`convcheck fix` on a suite's case. On a command, it is `check` with `CheckRequest.fixes` set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from convcheck.api import output
from convcheck.api.session import Session
from convcheck.core.results import Results
from convcheck.judge.progress import Progress
from convcheck.runner.machine import Placement, open_machine
from convcheck.suite.selection import load_suites, select


def fix_suites(
    suites: Sequence[str | Path],
    k: str | None,
    strict: bool,
    fresh_baseline: bool,
    placement: Placement,
    out: Path,
    progress: Progress,
) -> Results:
    output.mark_reports_stale(out)
    selection = select(load_suites(suites), k)
    flags = [] if placement.device == "auto" else ["--device", placement.device]
    with open_machine(placement, progress.remark) as machine, output.claim_runs_folder(out) as folder:
        return Session(machine, folder, progress, strict, fresh_baseline, flags, fixes=True).run(selection)
