"""`convcheck run`: runs suites against their baselines, and writes the reports."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from convcheck.api import output
from convcheck.core.errors import UsageError
from convcheck.judge.progress import Progress
from convcheck.suite.selection import load_suites, select

if TYPE_CHECKING:
    from convcheck.core.results import Results


class Interrupted(KeyboardInterrupt):
    """Raised after the reports of an interrupted run have been written."""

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
    """Do what `convcheck run` does, with the command's options as keywords, and print nothing.

    A bad argument or an invalid suite raises ConvcheckError. Every other problem is reported in the results.
    """
    out = Path(out)
    output.mark_reports_stale(out)
    if not suites:
        raise UsageError("Name at least one suite.")
    selection = select(load_suites(suites), k)
    # These modules import numpy, which is slow, so an invalid suite is refused before they are loaded.
    from convcheck.api.history import HistoryWriter
    from convcheck.api.session import Session
    from convcheck.runner.machine import Placement, open_machine

    progress = progress or Progress()
    flags = [] if device == "auto" else ["--device", device]
    flags += ["--threads", str(threads)] if threads else []
    with open_machine(Placement(device, jobs, threads, executor, address), progress.remark) as machine:
        if strict and machine.hardware.unusable and not machine.hardware.gpus:
            raise UsageError(
                "No GPU is usable, and --strict does not fall back to the CPU. To run on the CPU, add --device cpu."
            )
        writer = None if history is None else HistoryWriter(Path(history), [suite for suite, _ in selection], jobs)
        with output.claim_runs_folder(out, keep=not selection) as folder:
            session = Session(machine, folder, progress, strict, fresh_baseline, flags, writer)
            results = session.run(selection, max_ranks)
    if results.interrupted:
        raise Interrupted(results)
    return results
