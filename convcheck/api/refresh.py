"""Records baselines anew, and replaces the stored ones."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from convcheck.api import output
from convcheck.baseline import store
from convcheck.baseline.change import Change
from convcheck.baseline.model import Baseline
from convcheck.core.errors import BaselineError, ConvcheckError, Exit, RefreshRefused, RunError
from convcheck.core.files import locked, write_whole
from convcheck.judge import record
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.report import markdown
from convcheck.runner.machine import Placement, open_machine
from convcheck.runner.requirements import why_it_cannot_run
from convcheck.suite.model import Suite, file_name
from convcheck.suite.selection import load_suites

Review = Callable[[Suite, Change, Path], None]
"""Sees old against new, and the folder of their plot, before anything is replaced. It may raise RefreshRefused."""


@dataclass(frozen=True)
class Refreshed:
    suite: str
    path: Path
    exit_code: Exit = Exit.PASSED
    reason: str | None = None
    """Why the baseline was not written."""


def refresh(
    *suites: str | os.PathLike[str],
    allow_worse: bool = False,
    device: str = "auto",
    jobs: int | None = None,
    threads: int | None = None,
    out: str | os.PathLike[str] = output.DEFAULT,
    executor: str = "local",
    address: str | None = None,
    review: Review | None = None,
    progress: Progress | None = None,
) -> list[Refreshed]:
    """As `convcheck baseline refresh --yes`. One suite's refusal does not stop the others."""
    loaded = {os.path.realpath(suite.baseline_path): suite for suite in reversed(load_suites(suites))}
    done = []
    progress = progress or Progress()
    with open_machine(Placement(device, jobs, threads, executor, address), progress.remark) as machine:
        for suite in reversed(loaded.values()):
            outcome = Refreshed(suite.name, suite.baseline_path)
            if why := why_it_cannot_run(suite, suite.reference, machine.hardware):
                done.append(Refreshed(suite.name, suite.baseline_path, Exit.NOTHING_RAN, f"It cannot run here: {why}"))
                continue
            try:
                _refuse_strangers(suite.baseline_path)
                with output.claimed(Path(out) / "refresh" / file_name(suite.name), wait=True) as folder:
                    suite_jobs = Jobs(suite, machine, folder, progress)
                    suite_jobs.announce(record.runs_for(record.formats_of(suite)))
                    new = record.record(suite_jobs)
                    _replace(suite, new, folder, allow_worse, review)
            except ConvcheckError as error:
                outcome = Refreshed(suite.name, suite.baseline_path, error.exit_code, str(error))
            done.append(outcome)
    return done


def _refuse_strangers(path: Path) -> None:
    if not store.may_replace(path):
        raise RefreshRefused(f"{path} is no baseline, and stays as it is. Name another file under `baseline:`.")


def _replace(suite: Suite, new: Baseline, folder: Path, allow_worse: bool, review: Review | None) -> None:
    path = Path(os.path.realpath(suite.baseline_path))
    try:
        # Held from reading the old one to writing the new, so that what is replaced is what was shown.
        with locked(path.parent):
            _refuse_strangers(path)
            change = _change(path, new)
            (folder / output.COMPARISON).write_text(markdown.change(suite.name, change), encoding="utf-8")
            from convcheck.report.drawing import png  # imports matplotlib

            (folder / output.COMPARISON_PLOT).write_bytes(png.plot_refresh(suite.name, change))
            if review:
                review(suite, change, folder)
            if change.worse and not allow_worse:
                raise RefreshRefused(f"{change.worse}\nIf that is meant, add --allow-worse.")
            write_whole(path, store.dumps(new))
    except OSError as error:
        raise RunError(
            f"{error.filename or path} cannot be written: {error.strerror}. The baseline is as it was."
        ) from None


def _change(path: Path, new: Baseline) -> Change:
    try:
        return Change(store.read(path), new)
    except BaselineError as error:
        return Change(None, new, str(error) if path.exists() else None)
