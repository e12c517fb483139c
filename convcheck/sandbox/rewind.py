"""Undoes what a process does to files, so that several forks of one process can each start from the same files.

Like `python_guard.py`, this sees only Python's own calls and the native writers that convcheck announces.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from convcheck.sandbox.policy import KERNEL_FOLDERS, Policy, is_within
from convcheck.sandbox.python_guard import AUDITED, affected_paths
from convcheck.sandbox.scratch import Mailbox

_MAX_SAVED_BYTES = 2**26


class Rewind:
    """Records nothing until `mark` is called. What outlives a run, such as a writable path, is never touched."""

    def __init__(self, policy: Policy, output: Path) -> None:
        self._view, self._writable = policy.view, policy.writable
        own = [os.path.realpath(output), str(Mailbox(policy.scratch).folder)]
        self._kept = [*policy.writable, *policy.caches, *KERNEL_FOLDERS, *own]
        self._undo: dict[str, Callable[[], object] | None] = {}
        """For each changed path, how to restore it, or None if that is not possible."""
        self._offsets: dict[int, int] = {}
        self._saved_bytes, self._is_recording = 0, False
        sys.addaudithook(self._audit)

    def mark(self) -> None:
        """Make the present state the one to return to."""
        self._undo, self._saved_bytes, self._is_recording = {}, 0, True
        self._offsets = {x: os.lseek(x, 0, os.SEEK_CUR) for x in _list_open_files()}

    def has_real_database(self) -> bool:
        """Whether a file in a writable path is open for both reading and writing. Forks could corrupt such a file."""
        updated = (x for x in _list_open_files() if fcntl.fcntl(x, fcntl.F_GETFL) & os.O_RDWR)
        paths = (os.readlink(f"/dev/fd/{x}").removeprefix(self._view) for x in updated)
        return any(is_within(path, x) for path in paths for x in self._writable)

    def restore_offsets(self) -> None:
        """A fork shares its position in each open file with its parent, and so with the forks before it."""
        for descriptor, offset in self._offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)

    def restore_files(self) -> bool:
        """Undo this process's changes since the mark, and return whether that was possible."""
        self._is_recording = False
        steps = [x for x in reversed(self._undo.values()) if x]
        if len(steps) < len(self._undo):
            return False
        try:
            for undo in steps:
                undo()
        except OSError:
            return False
        return True

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in AUDITED or not self._is_recording:
            return
        for action, path in affected_paths(event, args):
            changes_nothing = action in ("enter", "touch") or (action == "create" and os.path.lexists(path))
            if not changes_nothing and path not in self._undo and not self._is_kept(path):
                self._undo[path] = self._plan_undo(Path(path), removes_empty_folder=action == "rmdir")

    def _is_kept(self, path: str) -> bool:
        real = os.path.realpath(path).removeprefix(self._view)
        return any(is_within(real, x) for x in self._kept)

    def _plan_undo(self, path: Path, removes_empty_folder: bool) -> Callable[[], object] | None:
        if not os.path.lexists(path):
            return lambda: _remove(path)
        if removes_empty_folder:
            return lambda: path.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):
            self._saved_bytes += path.stat().st_size
            if path.is_file() and self._saved_bytes <= _MAX_SAVED_BYTES:
                content = path.read_bytes()
                return lambda: path.write_bytes(content)
        return None


def _list_open_files() -> list[int]:
    """List the descriptors of regular files, other than the standard streams."""
    descriptors = map(int, os.listdir("/dev/fd"))  # that of the listing itself is closed by the time it is tested
    return [x for x in descriptors if x > 2 and os.path.isfile(x)]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
