"""The output folder. convcheck removes nothing there that it cannot prove it wrote."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from convcheck.core.errors import UsageError
from convcheck.core.files import locked
from convcheck.report.files import set_reports_aside
from convcheck.trace.folder import holds_a_run, remove_run

DEFAULT = "convcheck-out"
MARKER = ".convcheck"
BASELINE_COPY = "+baseline.json"
COMPARISON, COMPARISON_PLOT = "comparison.md", "comparison.png"
_DEEPEST = 3
"""SUITE/+reruns/RERUN. What lies deeper is a stranger's, and may be large."""


@contextlib.contextmanager
def claimed(folder: Path, wait: bool = False, keep: bool = False) -> Iterator[Path]:
    """A folder that no other convcheck uses meanwhile. Unless `keep`, the runs of an earlier one are removed."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait))
            if not (folder / MARKER).exists() and any(folder.iterdir()):
                raise UsageError(f"{folder} holds files that convcheck did not write. Choose another --out.")
            (folder / MARKER).touch()
            if not keep:
                _remove_runs(folder, 0)
        except BlockingIOError:
            raise UsageError(
                f"Another convcheck is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}. Choose another --out.") from None
        yield folder.absolute()


def retire_reports(out: Path) -> None:
    """For a run that may never start, so that an earlier run's reports do not pass for this one's."""
    try:
        with locked(out / "runs", wait=False) if (out / "runs").is_dir() else contextlib.nullcontext():
            set_reports_aside(out)
    except BlockingIOError:
        pass  # they are those of a convcheck that is still running


def _remove_runs(folder: Path, depth: int) -> bool:
    """Returns whether there was anything of convcheck's."""
    found = holds_a_run(folder)
    remove_run(folder)
    for name in (BASELINE_COPY,) if depth else (BASELINE_COPY, COMPARISON, COMPARISON_PLOT):
        if (folder / name).is_file() and (name == BASELINE_COPY or folder.parent.name == "refresh"):
            (folder / name).unlink()
            found = True
    if depth < _DEEPEST:
        with os.scandir(folder) as entries:
            inner = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        for path in inner:
            if os.access(path, os.R_OK | os.X_OK) and _remove_runs(path, depth + 1):
                found = True
                with contextlib.suppress(OSError):  # it holds a stranger's files too
                    path.rmdir()
    return found
