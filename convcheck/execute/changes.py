"""What a job did to files, measured once it has ended."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convcheck.observe.file_guard import NO_SPACE, stamp
from convcheck.trace.watch import FILES_LOG

_ROOM = 2**16


@dataclass(frozen=True)
class Changes:
    discarded: list[str] = field(default_factory=list)
    """What it wrote or deleted in its view, relative to its working folder."""
    created: list[str] = field(default_factory=list)
    """This and the next two are real files, which it named by absolute paths."""
    overwritten: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """Paths that it was not allowed to change, with the reason."""
    full_disk: str = ""
    """A sentence on the disk that was found full."""
    overlaid: bool = True
    """False where the machine allowed no overlay mounts."""
    intercepted: bool = True
    """False where the machine allowed no interception of system calls."""


def logged(folder: Path) -> list[dict[str, Any]]:
    """The file guard's entries, in order. A line that a kill or a full disk cut short is left out."""
    log = folder / FILES_LOG
    entries = []
    for line in log.read_text(encoding="utf-8").splitlines() if log.exists() else []:
        try:
            entries.append(json.loads(line))
        except ValueError:
            continue
    return entries


def measure(folder: Path, scratch: Path, cwd: str, overlaid: bool, intercepted: bool) -> Changes:
    """`cwd` is the working folder in the view, which must still be there."""
    entries = logged(folder)
    full_disk = ""
    if any(entry["kind"] == "full" for entry in entries) or _is_full(scratch):
        full_disk = scratch_disk_is_full(scratch.parent)
    elif _is_full(folder):
        full_disk = output_disk_is_full(folder)
    elif other := _full_folder(entries):
        full_disk = f"The disk that holds {other} is full. Free some space there, or have the program write elsewhere."
    refused = {entry["path"]: entry["reason"] for entry in entries if entry["kind"] == "refused"}
    changes = Changes(refused=refused, full_disk=full_disk, overlaid=overlaid, intercepted=intercepted)
    first = {entry["path"]: entry for entry in reversed(entries) if "before" in entry}
    exact = {entry["path"]: entry["before"] for entry in reversed(entries) if entry.get("exact")}
    for path, entry in sorted(first.items()):
        before, after = entry["before"], stamp(path)
        # A new mode or name moves the ctime too, so that counts only after a call that could replace the content.
        if before == after or (before and after and before[:2] == after[:2] and exact.get(path, after) == after):
            continue
        if entry["kind"] == "discarded":
            changes.discarded.append(os.path.relpath(path, cwd))
        elif after is None:
            changes.deleted.append(path)
        elif before is not None:
            changes.overwritten.append(path)
        elif not os.path.isdir(path):
            changes.created.append(path)
    return changes


def scratch_disk_is_full(folder: Path | str) -> str:
    return f"The scratch disk is full ({folder}). Free some space there, or point TMPDIR at another disk."


def output_disk_is_full(folder: Path | str) -> str:
    return f"The output disk is full ({folder}). Free some space there, or point --out at another disk."


def _is_full(folder: Path) -> bool:
    """Tried by writing, since a quota does not show in a disk's free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_ROOM))
    except OSError as error:
        return error.errno in NO_SPACE
    return False


def _full_folder(entries: list[dict[str, Any]]) -> str | None:
    """A real one that the job wrote to. It is the user's, so no trial file goes there."""
    folders: list[str] = [os.path.dirname(entry["path"]) for entry in entries if entry["kind"] == "wrote"]
    for folder in dict.fromkeys(folders + [entry["path"] for entry in entries if entry["kind"] == "used"]):
        try:
            disk = os.statvfs(folder)
        except OSError:
            continue
        blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
        is_full = (disk.f_blocks and blocks * disk.f_frsize < _ROOM) or (disk.f_files and not disk.f_ffree)
        if is_full and not disk.f_flag & os.ST_RDONLY:
            return folder
    return None
