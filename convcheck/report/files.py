"""The names of the report files, and how old ones are replaced without harming a user's file of the same name."""

import os
import re
from pathlib import Path

from convcheck.core.errors import UsageError

RESULTS, JUNIT, SUMMARY, PAGE = REPORTS = ("results.json", "junit.xml", "summary.md", "report.html")
PLOT, HISTORY = "plot.png", "history.html"
_STALE = ".stale"
_BEGINNINGS = {
    RESULTS: rb'\{\s*"format": \d+,\s*"exit_code": \d+,\s*"suites": \[',
    JUNIT: rb'<\?xml [^>]*>\s*<testsuites name="convcheck"',
    SUMMARY: rb"## convcheck: [^\n]*\n\nOn \w+, in \d+ s\.\n",
    PAGE: rb"(?s)\s*<!doctype html>.*<title>convcheck: ",
    HISTORY: rb"(?s)\s*<!doctype html>.*<title>convcheck: history",
}
"""A file counts as convcheck's own only if its content starts with the pattern for its name."""


def _is_report(path: Path, name: str) -> bool:
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as stream:
        return re.match(_BEGINNINGS[name], stream.read(1024)) is not None


def refuse_foreign_files(out: Path, names: tuple[str, ...] = REPORTS) -> None:
    if foreign := [name for name in names if os.path.lexists(out / name) and not _is_report(out / name, name)]:
        raise UsageError(f"{out} holds {', '.join(foreign)}, which convcheck did not write. Choose another --out.")


def set_reports_aside(out: Path) -> None:
    """Rename old reports, so that no CI server reads them. They are kept in case the new run never starts."""
    for name in REPORTS:
        try:
            if _is_report(out / name, name):
                (out / name).replace(_stale_path(out, name))
        except OSError as error:
            raise UsageError(f"{out / name} cannot be replaced: {error.strerror}. Choose another --out.") from None


def remove_stale_reports(out: Path) -> None:
    """Delete the reports that `set_reports_aside` renamed."""
    for name in REPORTS:
        if _is_report(stale := _stale_path(out, name), name):
            stale.unlink()


def _stale_path(out: Path, name: str) -> Path:
    path = out / f"{name}{_STALE}"
    while os.path.lexists(path) and not _is_report(path, name):
        path = path.with_name(f"{path.name}{_STALE}")
    return path
