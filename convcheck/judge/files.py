"""What a run did to files, as its verdict tells it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from convcheck.checks.finding import Finding, more, some
from convcheck.judge.runs import Run


def file_problem(run: Run) -> str | None:
    """Why the run cannot be judged."""
    order = run.files()
    for at, (action, path) in enumerate(order):
        if action == "loaded" and ("wrote", path) in order[at:] and not _is_private(path):
            return f"It resumed from {path}, which runs also write. Point it at {{scratch}}, which starts empty."
    return None


def file_warnings(run: Run) -> Iterator[Finding]:
    if shared := [path for action, path in run.files() if action == "wrote" and not _is_private(path)]:
        message = f"It wrote {shared[0]}, where other runs can find it.{more(len(shared) - 1, 'file')}"
        yield Finding("files", None, shared[0], f"{message}\nPoint its output at {{scratch}}.", "warning")


def file_notes(run: Run) -> Iterator[str]:
    if own := run.ending.wrote_in_cwd:
        yield f"It wrote {some(own, 3)} in its working folder. That was a private copy, and has been discarded."


def _is_private(path: str) -> bool:
    return re.search(r"/convcheck-[^/]+/cwd/", path) is not None
