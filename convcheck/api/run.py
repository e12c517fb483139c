"""Runs suites against their baselines, and writes the reports."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from convcheck.api import output
from convcheck.core.errors import UsageError
from convcheck.judge.progress import Progress
from convcheck.report.files import refuse_foreign_files, remove_stale_reports
from convcheck.suite.selection import load_suites, select

if TYPE_CHECKING:
    from convcheck.core.results import Results


class Interrupted(KeyboardInterrupt):
    """Raised once the reports of an interrupted run are written."""

    def __init__(self, results: Results) -> None:
        self.results = results


def run(
    *suites: str | os.PathLike[str],
    k: str | None = None,
    device: str = "auto",
    jobs: int | None = None,
    threads: int | None = None,
    out: str | os.PathLike[str] = output.DEFAULT,
    max_ranks: int | None = None,
    strict: bool = False,
    fresh_baseline: bool = False,
    executor: str = "local",
    address: str | None = None,
    history: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Results:
    """As `convcheck run`. Bad usage or a bad suite raises ConvcheckError; all else is in the results."""
    out = Path(out)
    output.retire_reports(out)  # before anything can go wrong, so that no old report passes for this run's
    if not suites:
        raise UsageError("Name at least one suite.")
    selection = select(load_suites(suites), k)
    # Imported only now, which keeps the refusal of a bad suite quick.
    from convcheck.api.history import History
    from convcheck.api.session import Session
    from convcheck.runner.machine import Placement, open_machine

    progress = progress or Progress()
    with open_machine(Placement(device, jobs, threads, executor, address), progress.remark) as machine:
        if strict and machine.hardware.unusable and not machine.hardware.gpus:
            raise UsageError(
                "--strict forbids running on the CPU in place of a GPU. If that is meant, add --device cpu."
            )
        refuse_foreign_files(out)
        nights = None if history is None else History(Path(history), [suite for suite, _ in selection], jobs)
        with output.claimed(out / "runs", keep=not selection) as folder:
            if selection:
                remove_stale_reports(out)
            session = Session(machine, folder, progress, strict, fresh_baseline)
            if device != "auto":
                session.flags += ["--device", device]
            if threads:
                session.flags += ["--threads", str(threads)]
            session.history = nights
            results = session.run(selection, max_ranks)
    if results.interrupted:
        raise Interrupted(results)
    return results
