"""`convcheck baseline refresh`: records new baselines, and replaces the stored ones."""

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
from convcheck.core.files import locked, write_atomically
from convcheck.judge import record
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.report import markdown
from convcheck.runner.machine import Placement, open_machine
from convcheck.runner.requirements import why_it_cannot_run
from convcheck.suite.model import Suite, file_name
from convcheck.suite.selection import load_suites

Review = Callable[[Suite, Change, Path], None]
"""Called before a baseline is replaced, with the comparison of old and new and the folder that holds its plot.

It may raise RefreshRefused to keep the old baseline.
"""


@dataclass(frozen=True)
class Refreshed:
    """The outcome for one suite."""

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
    """Do what `convcheck baseline refresh --yes` does. If one suite is refused, the others are still refreshed."""
    by_baseline: dict[str, Suite] = {}  # suites can share a baseline, which is then recorded once
    for suite in load_suites(suites):
        by_baseline.setdefault(os.path.realpath(suite.baseline_path if suite.has_reference else suite.path), suite)
    outcomes = []
    progress = progress or Progress()
    with open_machine(Placement(device, jobs, threads, executor, address), progress.remark) as machine:
        for suite in by_baseline.values():
            if not suite.has_reference:
                reason = f"{suite.name} has `reference: none`, so it needs no baseline."
                outcomes.append(Refreshed(suite.name, suite.baseline_path, reason=reason))
                continue
            if why := why_it_cannot_run(suite, suite.reference, machine.hardware):
                reason = f"The reference cannot run here: {why}"
                outcomes.append(Refreshed(suite.name, suite.baseline_path, Exit.NOTHING_RAN, reason))
                continue
            try:
                _require_replaceable(suite.baseline_path)
                with output.claim_folder(Path(out) / "refresh" / file_name(suite.name), wait=True) as folder:
                    suite_jobs = Jobs(suite, machine, folder, progress)
                    suite_jobs.announce(record.runs_for(record.formats_of(suite)))
                    _replace_baseline(suite, record.record(suite_jobs), folder, allow_worse, review)
                outcomes.append(Refreshed(suite.name, suite.baseline_path))
            except ConvcheckError as error:
                outcomes.append(Refreshed(suite.name, suite.baseline_path, error.exit_code, str(error)))
    return outcomes


def _require_replaceable(path: Path) -> None:
    if not store.may_replace(path):
        raise RefreshRefused(
            f"{path} is not a convcheck baseline, so it will not be overwritten. Name another file under `baseline:`."
        )


def _replace_baseline(suite: Suite, new: Baseline, folder: Path, allow_worse: bool, review: Review | None) -> None:
    from convcheck.report.drawing import png  # imports matplotlib, which is slow

    path = Path(os.path.realpath(suite.baseline_path))
    try:
        # The lock is held from reading the old baseline to writing the new, so what is replaced is what was reviewed.
        with locked(path.parent):
            _require_replaceable(path)
            change = _compare_with_stored(path, new)
            (folder / output.COMPARISON).write_text(markdown.change(suite.name, change), encoding="utf-8")
            (folder / output.COMPARISON_PLOT).write_bytes(png.plot_refresh(suite.name, change))
            if review:
                review(suite, change, folder)
            if change.worse and not allow_worse:
                raise RefreshRefused(f"{change.worse}\nTo accept this reference anyway, add --allow-worse.")
            write_atomically(path, store.dumps(new))
    except OSError as error:
        raise RunError(
            f"{error.filename or path} cannot be written: {error.strerror}. The stored baseline is unchanged."
        ) from None


def _compare_with_stored(path: Path, new: Baseline) -> Change:
    try:
        return Change(store.read(path), new)
    except BaselineError as error:
        return Change(None, new, str(error) if path.exists() else None)
