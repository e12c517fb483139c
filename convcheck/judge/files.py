"""What a run did to files, as its verdict tells it."""

from __future__ import annotations

from collections.abc import Iterator

from convcheck.core.findings import Finding, found, more, some
from convcheck.judge.runs import Run

_LIMITS = (
    "only Python's own calls, torch.save and safetensors are guarded. Their writes by an absolute path are refused. "
    "Other C code and child processes can change your real files. The program's runs take turns."
)
PYTHON_ONLY = f"This machine allows neither overlay mounts nor the interception of system calls, so {_LIMITS}"
ACROSS_NODES = f"A command spans nodes, so {_LIMITS}"
_REMEDY = (
    "Give the program a path under {scratch} for that, which is a new folder in each run. If every run may really "
    "write there, pass --writable PATH, or list it under `writable:` in a suite."
)


def file_problem(run: Run, is_whole: bool) -> str | None:
    """Why the run cannot be judged. A program that carried on after a refused write can be."""
    changes = run.ending.changes
    if changes.full_disk and run.ending.status != "finished":
        return changes.full_disk
    if changes.refused and not is_whole:
        return f"{_refusal(changes.refused)} {_REMEDY}"
    if path := changes.resumed_from:
        return (
            f"It resumed from {path}, which is writable, and which its runs also write. "
            "Keep checkpoints out of the writable paths, so that no run finds another's."
        )
    return None


def file_warnings(run: Run) -> Iterator[Finding]:
    if (refused := run.ending.changes.refused) and run.ending.status != "crashed":
        yield found("files", None, next(iter(refused)), _refusal(refused), _REMEDY, severity="warning")


def file_notes(run: Run) -> Iterator[str]:
    if own := run.ending.changes.discarded:
        yield f"It wrote or deleted {some(own, 3)} in a private view of your files, which has been discarded."


def _refusal(refused: dict[str, str]) -> str:
    path, reason = list(refused.items())[-1]
    return f"convcheck refused the program's use of {path}, because {reason}.{more(len(refused) - 1, 'path')}"
