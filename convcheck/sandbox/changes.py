"""What a run did to files, measured once it has ended."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from convcheck.sandbox.actions import NO_SPACE
from convcheck.sandbox.journal import Entry
from convcheck.sandbox.policy import Policy, is_within

_ROOM = 2**16


@dataclass(frozen=True)
class Changes:
    discarded: list[str] = field(default_factory=list)
    """What it wrote or deleted in its view. Paths in its working folder are relative."""
    refused: dict[str, str] = field(default_factory=dict)
    """Paths that it was not allowed to change, with the reason."""
    missing_writable: list[str] = field(default_factory=list)
    """Writable paths that do not exist even now, and so may be mistyped."""
    resumed_from: str = ""
    """A checkpoint under `writable` that it loaded and then wrote."""
    full_disk: str = ""
    """A sentence on the disk that was found full."""
    python_only: bool = False
    """Whether the machine allowed neither overlay mounts nor interception."""


def measure(policy: Policy, entries: list[Entry], locate: Callable[[str], str], cwd: str, output: Path) -> Changes:
    """The view must still be there. `locate` gives the place of a path in it."""
    changed = sorted({x.path for x in entries if x.kind == "changed" and _stamp(locate(x.path)) != _stamp(x.path)})
    discarded = [os.path.relpath(path, cwd) if is_within(path, cwd) else path for path in changed]
    loaded, resumed_from = set(), ""
    for entry in entries:
        if entry.kind == "loaded":
            loaded.add(entry.path)
        elif entry.kind == "wrote" and entry.path in loaded:
            resumed_from = entry.path
    return Changes(
        discarded=sorted(discarded, key=os.path.isabs),
        refused={entry.path: entry.reason for entry in entries if entry.kind == "refused"},
        missing_writable=[path for path in policy.writable if not os.path.exists(path)],
        resumed_from=resumed_from,
        full_disk=_full_disk(entries, Path(policy.scratch), output),
        python_only=not policy.overlays and not policy.interception,
    )


def scratch_disk_is_full(folder: Path | str) -> str:
    return f"The scratch disk is full ({folder}). Free some space there, or point TMPDIR at another disk."


def output_disk_is_full(folder: Path | str) -> str:
    return f"The output disk is full ({folder}). Free some space there, or point --out at another disk."


def _stamp(path: str) -> tuple[int, int] | None:
    """None for a folder too, since it is the files in it that are worth naming."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return None if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)


def _full_disk(entries: list[Entry], scratch: Path, output: Path) -> str:
    if any(entry.kind == "full" for entry in entries) or _is_full(scratch):
        return scratch_disk_is_full(scratch.parent)
    if _is_full(output):
        return output_disk_is_full(output)
    folders = (os.path.dirname(x.path) if x.kind == "wrote" else x.path for x in entries if x.kind in ("wrote", "used"))
    if folder := next(filter(_has_no_free_space, dict.fromkeys(folders)), None):
        return f"The disk that holds {folder} is full. Free some space there, or have the program write elsewhere."
    return ""


def _is_full(folder: Path) -> bool:
    """Tried by writing, since a quota does not show in a disk's free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_ROOM))
    except OSError as error:
        return error.errno in NO_SPACE
    return False


def _has_no_free_space(folder: str) -> bool:
    """For a folder of the user's, where no trial file may go."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    is_full = (disk.f_blocks and blocks * disk.f_frsize < _ROOM) or (disk.f_files and not disk.f_ffree)
    return bool(is_full) and not disk.f_flag & os.ST_RDONLY
