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
    refused = {entry["path"]: entry["reason"] for entry in entries if entry["kind"] == "refused"}
    changes = Changes(refused=refused, full_disk=full_disk, overlaid=overlaid, intercepted=intercepted)
    first = {entry["path"]: entry for entry in reversed(entries) if "before" in entry}
    for path, entry in sorted(first.items()):
        before, after = entry["before"], stamp(path)
        if before == after:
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
