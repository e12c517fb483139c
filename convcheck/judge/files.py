"""What a run did to files, as its verdict tells it."""

from __future__ import annotations

from collections.abc import Iterator

from convcheck.findings import Finding, found, more, some
from convcheck.judge.runs import Run

_REMEDY = "Point its output at {scratch}, or use a relative path."


def file_problem(run: Run) -> str | None:
    """Why the run cannot be judged."""
    changes = run.ending.changes
    if changes.full_disk and run.ending.status != "finished":
        return changes.full_disk
    for path, reason in changes.refused.items():
        others = more(len(changes.refused) - 1, "path")
        return f"It was not allowed to change {path}, since {reason}.{others} Point its output at {{scratch}}."
    loaded = set()
    for action, path in run.files():
        if action == "loaded":
            loaded.add(path)
        elif path in loaded:
            return f"It resumed from {path}, which runs also write. Point it at {{scratch}}, which starts empty."
    return None


def file_warnings(run: Run) -> Iterator[Finding]:
    changes = run.ending.changes
    for paths, text in (
        (changes.deleted, "It deleted {}, a real file or folder, by its absolute path."),
        (changes.overwritten, "It overwrote {}, a real file, by its absolute path."),
        (changes.created, "It wrote {}, where other runs can find it."),
    ):
        if paths:
            message = text.format(paths[0]) + more(len(paths) - 1, "file")
            yield found("files", None, paths[0], message, _REMEDY, severity="warning")


def file_notes(run: Run) -> Iterator[str]:
    if own := run.ending.changes.discarded:
        yield f"It wrote or deleted {some(own, 3)} in a private view of its working folder, which has been discarded."


def unguarded(run: Run) -> str | None:
    """What the machine that ran it leaves unguarded."""
    changes = run.ending.changes
    if run.job.spans_nodes:
        return (
            "A command spans nodes. On the others, and under srun on this one, real files are guarded against Python's "
            "own calls and torch.save, and unguarded against other C code and child processes."
        )
    if changes.overlaid and changes.intercepted:
        return None
    if changes.intercepted:
        return (
            "No overlay could be mounted here, so C code or a child process that resolves links in a relative path, as "
            "`realpath` does, can add files to a real folder, though it is refused any change to those that are there."
        )
    if changes.overlaid:
        return (
            "System calls cannot be intercepted here, so real files are unguarded against C code and child processes "
            "that reach them by an absolute link below the working folder's top level, or by `..` on another disk."
        )
    return (
        "No overlay could be mounted here and system calls cannot be intercepted, so real files are guarded against "
        "Python's own calls and torch.save, and unguarded against other C code and child processes."
    )
