"""A view made of overlay mounts: the kernel shows the real files, and keeps every change in the scratch folder.

The run is chrooted into the view, so each file keeps its real path. What an overlay cannot cover is mounted read-only.
"Copying up" is the overlay's term for making the private copy of a file or folder at its first change.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

from convcheck.sandbox import linux
from convcheck.sandbox.policy import KERNEL_FOLDERS, Policy, is_within, outermost
from convcheck.sandbox.scratch import NO_SPACE
from convcheck.sandbox.view import CHANGES_A_FILE, NO_OVERLAY, Action, Refused, View, copy_file, is_folder, require_room

_MAX_SCANNED_ENTRIES = 5000
_MAX_COPY_BYTES = 256 * 1024
_DISK_TIMEOUT_SECONDS = 2.0
_UNMAPPED = 65534  # the id that every other user and group has inside a user namespace


class OverlayView(View):
    """Creating this view moves the calling process into a mount namespace of its own."""

    def __init__(self, policy: Policy, cwd: str) -> None:
        super().__init__(policy)
        self.has_late_mounts = False
        """Whether a folder that the program already holds open may lie under a newer mount."""
        self._is_root = os.geteuid() == 0
        # In a user namespace the kernel cannot copy up a folder of another user or group, so create these first.
        self._premade = [] if self._is_root else [cwd, *_find_shared_folders(cwd), *map(_nearest_folder, policy.areas)]
        linux.enter_mount_namespace()
        self._mounts = linux.list_mounts()
        self._writable_mounts = _find_writable_mounts(self._mounts)
        self._own_mounts: set[str] = set()
        """Paths that are mount points only in the view."""
        self._shown: set[str] = set()
        os.mkdir(self.root)
        linux.bind_mount(self.root, self.root)  # so that one unmount detaches everything

    def build(self) -> None:
        self._cover("/")
        for folder, names in self.policy.temporary.items():
            for name in names:
                with contextlib.suppress(OSError):  # another program may have removed the entry
                    self._cover(f"{folder}/{name}")
        for area in self.policy.areas:
            self.show_area(area)
        for path in linux.list_socket_files():  # a connection cannot be made through an overlay
            if not self.policy.is_real(path := os.path.realpath(path)):
                with contextlib.suppress(OSError):
                    linux.bind_mount(path, self.root + path, read_only=True)

    def close(self) -> None:
        while self.root in linux.list_mounts():
            linux.unmount(self.root)

    def locate(self, path: str) -> str:
        return path if self.policy.is_real(path) else self.root + path

    def make_private(self, action: Action, path: str) -> None:
        place = self.root + path
        if path in self._own_mounts and action != "enter":
            self._release_mount_point(action, path)
        if action != "enter" and any(is_within(path, part) for part in self.policy.read_only):
            raise Refused(NO_OVERLAY)
        if not self._is_root:
            self._take_ownership(action, path)
        if action == "write" and _is_unchanged(place, path):
            require_room(place, self.policy.scratch)

    def show_area(self, area: str) -> None:
        if area not in self._shown and os.path.exists(area):
            os.makedirs(os.path.dirname(self.root + area), exist_ok=True)
            self._make_mount_point(area)
            linux.bind_mount(area, self.root + area)
            self._shown.add(area)

    def hide_area(self, area: str) -> None:
        if area in self._shown:
            linux.unmount(self.root + area)
            self._shown.remove(area)
            # Remove the mount point. It stays if it is not empty, since removing the real folder then fails too.
            with contextlib.suppress(OSError):
                if self.policy.temporary.keys().isdisjoint(map(str, Path(area).parents)):
                    (os.rmdir if os.path.isdir(area) else os.unlink)(self.root + area)

    def _cover(self, path: str) -> None:
        """Show a real file or folder in the view, with every disk that is mounted below it."""
        if self.policy.area_of(path):
            return
        if path in KERNEL_FOLDERS:
            linux.bind_mount(path, self.root + path)
            return
        below = outermost([point for point in self._mounts if point != path and is_within(point, path)])
        is_writable = self._mount_of(path) in self._writable_mounts
        if not (is_writable and os.path.isdir(path) and self._try_overlay(path)):
            if is_writable and below and os.access(path, os.R_OK | os.X_OK):
                self._cover_entries(path)  # in a user namespace, an overlay may not hide a mount
                return
            linux.bind_mount(path, self.root + path, read_only=True)
            if is_writable and not below:
                self.policy.read_only.append(path)
        for point in below:
            if os.access(point, os.F_OK):
                self._cover(point)

    def _cover_entries(self, folder: str) -> None:
        """Rebuild a folder in the scratch folder, and cover its entries one by one."""
        linux.bind_mount(tempfile.mkdtemp(prefix="folder-", dir=self.policy.scratch), self.root + folder)
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if os.path.islink(path):
                    os.symlink(os.readlink(path), self.root + path)
                elif os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _MAX_COPY_BYTES:
                    copy_file(path, self.root + path)
                else:
                    self._make_mount_point(path)
                    self._cover(path)
                    if path not in self._mounts and not self.policy.is_real(path):
                        self._own_mounts.add(path)

    def _try_overlay(self, folder: str) -> bool:
        layers = tempfile.mkdtemp(prefix="layers-", dir=self.policy.scratch)
        for name in ("upper", "work"):
            os.mkdir(f"{layers}/{name}")
        for premade in self._premade:
            if is_within(premade, folder):
                os.makedirs(f"{layers}/upper/{os.path.relpath(premade, folder)}", exist_ok=True)
        try:
            os.chmod(f"{layers}/upper", stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
            linux.mount_overlay(self.root + folder, folder, layers)
        except OSError as error:
            if error.errno in NO_SPACE:
                raise
            return False
        return True

    def _make_mount_point(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            (os.mkdir if os.path.isdir(path) else os.mknod)(self.root + path)

    def _mount_of(self, path: str) -> str:
        return max((point for point in self._mounts if is_within(path, point)), key=len, default="/")

    def _release_mount_point(self, action: Action, path: str) -> None:
        """Unmount a mount point that only the view has, so that the program can remove or replace it."""
        place = self.root + path
        if os.path.isfile(path):
            require_room(path, self.policy.scratch)
            linux.unmount(place)
            copy_file(path, place, content=action != "truncate")
            self.policy.read_only.remove(path)
        elif action == "rmdir" and not os.listdir(place):
            linux.unmount(place)
        else:
            return
        self._own_mounts.remove(path)

    def _take_ownership(self, action: Action, path: str) -> None:
        """Make private copies of the folders and the file of other owners, which the kernel cannot copy up."""
        place = self.root + path
        folder = path if action == "enter" else os.path.dirname(path)
        if not os.access(self.root + folder, os.W_OK) and not os.access(place, os.W_OK):
            return
        for step in map(str, reversed([Path(folder), *Path(folder).parents])):
            if is_folder(self.root + step) and not _can_copy_up(self.root + step) and self._try_overlay(step):
                self._own_mounts.add(step)
                self.has_late_mounts = True
        if action in CHANGES_A_FILE and _is_unchanged(place, path):
            status = os.stat(place)
            if _UNMAPPED in (status.st_uid, status.st_gid):
                copy_file(path, place, content=action != "truncate")


def _find_writable_mounts(mounts: dict[str, str]) -> set[str]:
    """Return the mount points that need an overlay. A network disk that does not answer in time is left out."""
    found = set()

    def ask(point: str) -> None:
        with contextlib.suppress(OSError):
            if not os.statvfs(point).f_flag & os.ST_RDONLY:
                found.add(point)

    # An overlay would keep the program's accesses from triggering an automount.
    points = (x for x, kind in mounts.items() if kind != "autofs" and not x.startswith(("/proc/", "/sys/")))
    threads = [threading.Thread(target=ask, args=[point], daemon=True) for point in points]
    deadline = time.monotonic() + _DISK_TIMEOUT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return set(found)


def _nearest_folder(path: str) -> str:
    return next(str(folder) for folder in Path(path, "x").parents if os.path.isdir(folder))


def _is_unchanged(place: str, path: str) -> bool:
    """Whether the path is a file of which the view has no private copy yet."""
    is_file = os.path.isfile(place) and not os.path.islink(place) and os.path.isfile(path)
    return is_file and os.stat(place).st_ctime_ns == os.stat(path).st_ctime_ns


def _can_copy_up(folder: str) -> bool:
    try:
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode))
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOVERFLOW):
            return False
        if error.errno != errno.EROFS:
            raise
    return True


def _find_shared_folders(cwd: str) -> list[str]:
    """Return the folders of other owners that we may write to, in the working folder and then beside it."""
    found, seen, budget = [], set(), _MAX_SCANNED_ENTRIES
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
                entries = list(itertools.islice(listing, _MAX_SCANNED_ENTRIES // 10))
                waiting.extend(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
                budget -= len(entries) + 1
    return found
