"""A view whose folders are overlay mounts: the kernel shows the real files, and keeps every change to itself."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from convcheck.execute import namespace
from convcheck.observe.file_guard import NO_SPACE, stamp
from convcheck.observe.view import CHANGES_A_FILE, Action, View, is_within, original, placeholder_for, swap

_MOST_SCANNED = 5000
_MOST_NEIGHBOURS = 40
_UNMAPPED = 65534  # how a user namespace shows every other user and group


class OverlayView(View):
    """Making one moves this process into a mount namespace of its own."""

    def __init__(self, root: str, cwd: str) -> None:
        super().__init__(root)
        self._cwd = cwd
        # In a user namespace the kernel cannot copy up a folder of another user or group, so we make those ourselves.
        self._premade = [] if os.geteuid() == 0 else [cwd, *_shared_folders(cwd)]
        namespace.enter()
        self._real_mounts = namespace.mount_points()
        self._mounts: list[str] = []

    def expand(self, folder: str, real: str, known: Iterable[str] = ()) -> None:
        # An overlay would not show the mounts below it, and a mount point cannot move with its parent.
        if self._holds_mounts(real) or folder != self.root + real:
            super().expand(folder, real, known)
            return
        draft = self._draft(folder)
        os.mkdir(draft)
        swap(draft, folder)
        try:
            self._mount(folder, real)
        except OSError as error:
            os.rmdir(folder)
            os.symlink(placeholder_for(real), folder)
            if error.errno in NO_SPACE:
                raise
            super().expand(folder, real, known)  # a file system that overlays reject

    def cover_neighbours(self) -> None:
        """Mounts what `..` reaches on the same disks. Other disks wait until they are needed: one may hang."""
        above = [self.root + str(folder).rstrip("/") for folder in Path(self._cwd).parents]
        covered = 0
        for folder in above:
            if any(is_within(folder, mount) for mount in self._mounts):
                continue
            for entry in (os.path.join(folder, name) for name in os.listdir(folder)):
                real = original(entry)
                if not real or real in self._real_mounts or self._holds_mounts(real) or not self.shows(real):
                    continue
                if covered < _MOST_NEIGHBOURS and os.path.isdir(real) and os.access(real, os.X_OK):
                    self.expand(entry, real)
                    covered += 1

    def make_changeable(self, path: str, action: Action) -> None:
        if action == "rmdir" and path in self._mounts and not os.listdir(path):
            self._unmount(path)
        if not any(is_within(path, mount) for mount in self._mounts):
            return
        if os.geteuid() != 0:
            self._adopt(path, action)
        # The kernel would find this out too, but would leave no sign of which disk it was.
        is_copied = action in ("write", "touch") and self._is_unchanged(path)
        if is_copied and os.path.getsize(path) > shutil.disk_usage(self.root).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def move(self, source: str, target: str) -> None:
        """Renames as on one disk. The kernel will not between mounts, nor a lower folder in a user namespace."""
        try:
            os.rename(source, target)
            return
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EBUSY, errno.EOVERFLOW):
                raise
        if os.path.isdir(source) and not os.path.islink(source):
            if is_within(target, source):
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            if os.path.lexists(target):
                self._remove_folder(target)
            os.mkdir(target)
            for name in os.listdir(source):
                self._move_entry(os.path.join(source, name), os.path.join(target, name))
            self._remove_folder(source)
        else:
            self._move_entry(source, target)

    def close(self) -> None:
        """Without this, removing the scratch folder would walk through every file that the view shows."""
        while self._mounts:
            with contextlib.suppress(OSError):
                namespace.unmount(self._mounts.pop())

    def _move_entry(self, source: str, target: str) -> None:
        if os.path.isdir(source) and not os.path.islink(source):
            self.move(source, target)
            return
        draft = self._draft(target)
        try:
            if self.holds(target) and self._is_unchanged(source):
                os.symlink(placeholder_for(source.removeprefix(self.root)), draft)
            else:
                shutil.copy2(source, draft, follow_symlinks=False)
            os.replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        os.unlink(source)

    def _remove_folder(self, folder: str) -> None:
        if self.holds(folder):
            self.make_changeable(folder, "rmdir")
        os.rmdir(folder)

    def _adopt(self, path: str, action: Action) -> None:
        """Makes our own what the kernel cannot copy up: the folders and the file of another user or group."""
        folder = path if action == "enter" else os.path.dirname(path)
        if not os.access(folder, os.W_OK) and not os.access(path, os.W_OK):
            return
        for step in map(str, reversed([Path(folder), *Path(folder).parents])):
            if self.holds(step) and os.path.isdir(step) and not _copies_up(step):
                self._mount(step, step.removeprefix(self.root))
        if action in CHANGES_A_FILE and self._is_unchanged(path):
            status = os.stat(path)
            if _UNMAPPED in (status.st_uid, status.st_gid):
                self.copy(path, path.removeprefix(self.root), content=action != "truncate")

    def _is_unchanged(self, path: str) -> bool:
        """Whether it is a file that the view still shows as it really is."""
        is_file = self.holds(path) and os.path.isfile(path) and not os.path.islink(path)
        return is_file and stamp(path) == stamp(path.removeprefix(self.root))

    def _holds_mounts(self, real: str) -> bool:
        return any(point != real and is_within(point, real) for point in self._real_mounts)

    def _mount(self, folder: str, real: str) -> None:
        layers = tempfile.mkdtemp(prefix="layers-", dir=self.scratch)
        for name in ("upper", "work"):
            os.mkdir(f"{layers}/{name}")
        for premade in self._premade:
            if is_within(premade, real):
                os.makedirs(f"{layers}/upper{premade.removeprefix(real)}", exist_ok=True)
        namespace.mount_overlay(folder, real, layers)
        self._mounts.append(folder)

    def _unmount(self, folder: str) -> None:
        namespace.unmount(folder)
        self._mounts.remove(folder)


def _copies_up(folder: str) -> bool:
    try:
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode))
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOVERFLOW):
            return False
        raise
    return True


def _shared_folders(cwd: str) -> list[str]:
    """Those of another user or group that we may write to, in the working folder and then beside it."""
    found, seen, budget = [], set(), _MOST_SCANNED
    for top in (cwd, os.path.dirname(cwd)):
        waiting = deque([top])
        while waiting and budget > 0:
            folder = waiting.popleft()
            if folder in seen or not os.access(folder, os.W_OK):
                continue
            seen.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                status = os.stat(folder)
                if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                    found.append(folder)
                entries = list(itertools.islice(listing, _MOST_SCANNED // 10))
                waiting.extend(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
                budget -= len(entries) + 1
    return found
