"""The --out folder. convcheck deletes only the files there that it can recognise as its own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from convcheck.core.errors import UsageError
from convcheck.core.files import locked
from convcheck.report.files import refuse_foreign_files, remove_stale_reports, set_reports_aside
from convcheck.sandbox.policy import cache_home
from convcheck.trace.folder import holds_a_run, remove_run

DEFAULT = "convcheck-out"
BASELINE_COPY = "+baseline.json"
COMPARISON, COMPARISON_PLOT = "comparison.md", "comparison.png"
_MARKER = ".convcheck"
_MAX_DEPTH = 3
"""The deepest run folder is SUITE/+reruns/RERUN. Deeper files are not ours, and there may be many."""


def keep_matplotlib_out_of_home() -> None:
    """By default, matplotlib would write its settings and its font cache into the user's home folder."""
    os.environ.setdefault("MPLCONFIGDIR", f"{cache_home(os.environ)}/convcheck/matplotlib")


def mark_reports_stale(out: Path) -> None:
    """Rename an earlier run's reports. Call this first, so that CI cannot publish them if this run fails to start."""
    runs = out / "runs"
    with (
        contextlib.suppress(BlockingIOError),  # the reports belong to a convcheck that is still running
        locked(runs, wait=False) if runs.is_dir() else contextlib.nullcontext(),
    ):
        set_reports_aside(out)


@contextlib.contextmanager
def claim_runs_folder(out: Path, keep: bool = False) -> Iterator[Path]:
    """Lock OUT/runs for a command that writes reports. Unless `keep` is set, delete old runs and stale reports."""
    refuse_foreign_files(out)
    with claim_folder(out / "runs", keep=keep) as folder:
        if not keep:
            remove_stale_reports(out)
        yield folder


@contextlib.contextmanager
def claim_folder(folder: Path, wait: bool = False, keep: bool = False) -> Iterator[Path]:
    """Lock a folder against other convcheck processes. Unless `keep` is set, earlier runs in it are deleted."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait))
            if not (folder / _MARKER).exists() and any(folder.iterdir()):
                raise UsageError(f"{folder} contains files that convcheck did not write. Choose another --out.")
            (folder / _MARKER).touch()
            if not keep:
                _remove_runs(folder, 0)
        except BlockingIOError:
            raise UsageError(
                f"Another convcheck is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}. Choose another --out.") from None
        yield folder.absolute()


def _remove_runs(folder: Path, depth: int) -> bool:
    """Delete convcheck's files under a folder, and return whether there were any."""
    found = holds_a_run(folder)
    remove_run(folder)
    is_refresh = depth == 0 and folder.parent.name == "refresh"
    for name in (BASELINE_COPY, COMPARISON, COMPARISON_PLOT) if is_refresh else (BASELINE_COPY,):
        if (folder / name).is_file():
            (folder / name).unlink()
            found = True
    if depth < _MAX_DEPTH:
        with os.scandir(folder) as entries:
            subfolders = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        for path in subfolders:
            if os.access(path, os.R_OK | os.X_OK) and _remove_runs(path, depth + 1):
                found = True
                with contextlib.suppress(OSError):  # the folder also holds files that are not ours
                    path.rmdir()
    return found
