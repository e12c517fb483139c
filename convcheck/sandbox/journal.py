"""The record of what a run did to files.

The supervisor and the run's Python processes append to one `Journal` during the run. Afterwards,
`summarize_changes` converts it into the `Changes` that the verdict reports.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from convcheck.sandbox.policy import Policy, is_within
from convcheck.sandbox.scratch import NO_SPACE, Mailbox, describe_full_output_disk, describe_full_scratch_disk
from convcheck.sandbox.view import Action, Refused

Kind = Literal["changed", "refused", "full", "wrote", "loaded", "used"]
"""What happened to a path. "changed" is a change in the view, and "full" is one that failed for lack of space.

"wrote" and "loaded" apply to the user's writable paths, and "used" to a cache or a shared temporary folder.
"""

_MIN_FREE_BYTES = 2**16


class Entry(NamedTuple):
    kind: Kind
    path: str
    reason: str = ""


class Journal:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._file = Mailbox(policy.scratch).journal
        self._recorded: set[Entry] = set()
        self.temporary: set[str] = set()
        """The entries that the run has created in shared temporary folders and has not removed."""

    def entries(self) -> list[Entry]:
        """Read the journal. A line that a kill or a full disk cut short is left out."""
        entries = []
        for line in self._file.read_text(encoding="utf-8").splitlines() if self._file.exists() else []:
            with contextlib.suppress(ValueError):
                entries.append(Entry(*json.loads(line)))
        return entries + [entry for entry in self._recorded.difference(entries) if entry.kind in ("refused", "full")]

    @contextlib.contextmanager
    def redirecting(self, action: Action, path: str) -> Iterator[None]:
        """Wrap the work that makes a path private, and record the outcome. An error is passed on to the program."""
        try:
            yield
        except Refused as why:
            self.refuse(path, str(why))
        except OSError as error:
            if error.errno not in NO_SPACE:
                self.refuse(path, f"no private copy could be made ({error.strerror})")
            self._record("full", path)
            raise
        if action == "unlink" and not shutil.disk_usage(self._policy.scratch).free:
            self._record("full", path)  # a program that deletes its file after a failed write leaves no other sign
        if action != "enter":
            self._record("changed", path)

    def refuse(self, path: str, reason: str) -> NoReturn:
        self._record("refused", path, reason)
        raise PermissionError(errno.EACCES, "convcheck refused this write, and its report says how to allow it", path)

    def record_real_write(self, action: Action, path: str) -> None:
        if action == "enter":
            return
        if self._is_writable(path):
            self._record("wrote", path)
        elif area := self._policy.area_of(path):
            self._record("used", area)
        elif entry := self._policy.new_temporary(path):
            self._record("used", os.path.dirname(entry))
            if not os.path.lexists(entry):
                self.temporary.add(entry)
            elif action == "unlink" and entry == path:  # a DataLoader makes and removes one for each tensor
                self.temporary.discard(entry)

    def record_load(self, path: str) -> None:
        if self._is_writable(path := os.path.realpath(path)):
            self._record("loaded", path)

    def _is_writable(self, path: str) -> bool:
        is_ours = any(is_within(path, area) for area in [*self._policy.own, *self._policy.caches])
        return not is_ours and any(is_within(path, area) for area in self._policy.writable)

    def _record(self, kind: Kind, path: str, reason: str = "") -> None:
        if (entry := Entry(kind, path, reason)) not in self._recorded:
            self._recorded.add(entry)
            with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(entry) + "\n")


@dataclass(frozen=True)
class Changes:
    """What a run did to files."""

    discarded: list[str] = field(default_factory=list)
    """The files that the run wrote or deleted in its view. Paths in its working folder are relative."""
    refused: dict[str, str] = field(default_factory=dict)
    """The paths that the run was not allowed to change, each with the reason."""
    missing_writable: list[str] = field(default_factory=list)
    """Writable paths that still do not exist after the run, and so may be mistyped."""
    resumed_from: str = ""
    """A checkpoint under a writable path that the run loaded and then overwrote."""
    full_disk: str = ""
    """A message that names the disk that was found full, if any."""
    python_only: bool = False
    """Whether the machine allowed neither overlay mounts nor interception."""


def summarize_changes(
    policy: Policy, entries: list[Entry], locate: Callable[[str], str], cwd: str, output: Path
) -> Changes:
    """Compare the view with the real files. Call this before the view is removed.

    `locate` returns the place of a path in the view.
    """
    changed = sorted(
        {x.path for x in entries if x.kind == "changed" and _size_and_mtime(locate(x.path)) != _size_and_mtime(x.path)}
    )
    changed = [path for path in changed if "__pycache__" not in Path(path).parts]  # Python's doing, not the program's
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
        full_disk=_find_full_disk(entries, Path(policy.scratch), output),
        python_only=policy.level.is_python_only,
    )


def _size_and_mtime(path: str) -> tuple[int, int] | None:
    """Return None for a missing file, and for a folder, since only the files in it are worth naming."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return None if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)


def _find_full_disk(entries: list[Entry], scratch: Path, output: Path) -> str:
    if any(entry.kind == "full" for entry in entries) or _write_fails(scratch):
        return describe_full_scratch_disk(scratch.parent)
    if _write_fails(output):
        return describe_full_output_disk(output)
    folders = (os.path.dirname(x.path) if x.kind == "wrote" else x.path for x in entries if x.kind in ("wrote", "used"))
    if folder := next(filter(_has_no_free_space, dict.fromkeys(folders)), None):
        return f"The disk that holds {folder} is full. Free some space there, or have the program write elsewhere."
    return ""


def _write_fails(folder: Path) -> bool:
    """Test for a full disk by writing to it, since a quota does not show in the disk's free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_MIN_FREE_BYTES))
    except OSError as error:
        return error.errno in NO_SPACE
    return False


def _has_no_free_space(folder: str) -> bool:
    """Test for a full disk without writing, since the folder belongs to the user."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    is_full = (disk.f_blocks and blocks * disk.f_frsize < _MIN_FREE_BYTES) or (disk.f_files and not disk.f_ffree)
    return bool(is_full) and not disk.f_flag & os.ST_RDONLY
