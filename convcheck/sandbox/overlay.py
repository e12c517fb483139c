"""A view that is made of overlay mounts: the kernel shows the real files, and keeps every change in the scratch folder.

The run is chrooted into it, so each file has its real path. What an overlay cannot cover is mounted read-only.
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

from convcheck.sandbox import namespace
from convcheck.sandbox.actions import CHANGES_A_FILE, NO_SPACE, Action, Refused, copy_file, is_folder, require_room
from convcheck.sandbox.policy import KERNEL_FOLDERS, Policy, is_within, outermost
from convcheck.sandbox.view import View

_MOST_SCANNED = 5000
_LARGEST_COPY = 256 * 1024
_DISK_ANSWERS_WITHIN = 2.0
_UNMAPPED = 65534  # how a user namespace shows every other user and group


class OverlayView(View):
    """Making one moves this process into a mount namespace of its own."""

    def __init__(self, policy: Policy, cwd: str) -> None:
        super().__init__(policy)
        self.has_late_mounts = False
        """Whether a folder that the program already holds open may lie under a newer mount."""
        self._is_root = os.geteuid() == 0
        # In a user namespace the kernel cannot copy up a folder of another user or group, so these are made beforehand.
        self._premade = [] if self._is_root else [cwd, *_shared_folders(cwd), *map(_nearest_folder, policy.areas)]
        namespace.enter()
        self._disks = namespace.mounts()
        self._changeable = _changeable_disks(self._disks)
        self._own_mounts: set[str] = set()
        """Paths that are mount points only in the view."""
        self._shown: set[str] = set()
        os.mkdir(self.root)
        namespace.bind(self.root, self.root)  # so that one unmount detaches everything

    def build(self) -> None:
        self._cover("/")
        for folder, names in self.policy.temporary.items():
            for name in names:
                with contextlib.suppress(OSError):  # other programs come and go there
                    self._cover(f"{folder}/{name}")
        for area in self.policy.areas:
            self.show_area(area)
        for path in namespace.socket_files():  # a connection cannot be made through an overlay
            if not self.policy.is_real(path := os.path.realpath(path)):
                with contextlib.suppress(OSError):
                    namespace.bind(path, self.root + path, read_only=True)

    def close(self) -> None:
        while self.root in namespace.mounts():
            namespace.unmount(self.root)

    def locate(self, path: str) -> str:
        return path if self.policy.is_real(path) else self.root + path

    def make_private(self, action: Action, path: str) -> None:
        place = self.root + path
        if path in self._own_mounts and action != "enter":
            self._release(action, path)
        if action != "enter" and any(is_within(path, part) for part in self.policy.read_only):
            raise Refused("no overlay can be mounted on its file system")
        if not self._is_root:
            self._adopt(action, path)
        if action == "write" and _is_unchanged(place, path):
            require_room(place, self.policy.scratch)

    def show_area(self, area: str) -> None:
        if area not in self._shown and os.path.exists(area):
            os.makedirs(os.path.dirname(self.root + area), exist_ok=True)
            self._make_mount_point(area)
            namespace.bind(area, self.root + area)
            self._shown.add(area)

    def hide_area(self, area: str) -> None:
        if area in self._shown:
            namespace.unmount(self.root + area)
            self._shown.remove(area)
            # It is only the mount point, which stays if the removal of the real one is bound to fail.
            with contextlib.suppress(OSError):
                if self.policy.temporary.keys().isdisjoint(map(str, Path(area).parents)):
                    (os.rmdir if os.path.isdir(area) else os.unlink)(self.root + area)

    def _cover(self, path: str) -> None:
        """Shows a real file or folder in the view, with every disk that is mounted below it."""
        if self.policy.area_of(path):
            return
        if path in KERNEL_FOLDERS:
            namespace.bind(path, self.root + path)
            return
        below = outermost([point for point in self._disks if point != path and is_within(point, path)])
        is_changeable = self._disk_of(path) in self._changeable
        if not (is_changeable and os.path.isdir(path) and self._try_overlay(path)):
            if is_changeable and below and os.access(path, os.R_OK | os.X_OK):
                self._cover_entries(path)  # in a user namespace, an overlay may not hide a mount
                return
            namespace.bind(path, self.root + path, read_only=True)
            if is_changeable and not below:
                self.policy.read_only.append(path)
        for point in below:
            if os.access(point, os.F_OK):
                self._cover(point)

    def _cover_entries(self, folder: str) -> None:
        """Rebuilds a folder in the scratch folder, and covers its entries one by one."""
        namespace.bind(tempfile.mkdtemp(prefix="folder-", dir=self.policy.scratch), self.root + folder)
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if os.path.islink(path):
                    os.symlink(os.readlink(path), self.root + path)
                elif os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _LARGEST_COPY:
                    copy_file(path, self.root + path)
                else:
                    self._make_mount_point(path)
                    self._cover(path)
                    if path not in self._disks and not self.policy.is_real(path):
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
            namespace.mount_overlay(self.root + folder, folder, layers)
        except OSError as error:
            if error.errno in NO_SPACE:
                raise
            return False
        return True

    def _make_mount_point(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            (os.mkdir if os.path.isdir(path) else os.mknod)(self.root + path)

    def _disk_of(self, path: str) -> str:
        return max((point for point in self._disks if is_within(path, point)), key=len, default="/")

    def _release(self, action: Action, path: str) -> None:
        """A mount point can be neither removed nor replaced, so one that only the view has must give way."""
        place = self.root + path
        if os.path.isfile(path):
            require_room(path, self.policy.scratch)
            namespace.unmount(place)
            copy_file(path, place, content=action != "truncate")
            self.policy.read_only.remove(path)
        elif action == "rmdir" and not os.listdir(place):
            namespace.unmount(place)
        else:
            return
        self._own_mounts.remove(path)

    def _adopt(self, action: Action, path: str) -> None:
        """Makes this user's what the kernel cannot copy up: the folders and the file of another user or group."""
        place = self.root + path
        folder = path if action == "enter" else os.path.dirname(path)
        if not os.access(self.root + folder, os.W_OK) and not os.access(place, os.W_OK):
            return
        for step in map(str, reversed([Path(folder), *Path(folder).parents])):
            if is_folder(self.root + step) and not _copies_up(self.root + step) and self._try_overlay(step):
                self._own_mounts.add(step)
                self.has_late_mounts = True
        if action in CHANGES_A_FILE and _is_unchanged(place, path):
            status = os.stat(place)
            if _UNMAPPED in (status.st_uid, status.st_gid):
                copy_file(path, place, content=action != "truncate")


def _changeable_disks(disks: dict[str, str]) -> set[str]:
    """The mount points that need an overlay. A network disk whose server is down would block, and is left out."""
    found = set()

    def ask(point: str) -> None:
        with contextlib.suppress(OSError):
            if not os.statvfs(point).f_flag & os.ST_RDONLY:
                found.add(point)

    # An overlay would keep an automounter from seeing the program's requests.
    points = (x for x, kind in disks.items() if kind != "autofs" and not x.startswith(("/proc/", "/sys/")))
    threads = [threading.Thread(target=ask, args=[point], daemon=True) for point in points]
    deadline = time.monotonic() + _DISK_ANSWERS_WITHIN
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return set(found)


def _nearest_folder(path: str) -> str:
    return next(str(folder) for folder in Path(path, "x").parents if os.path.isdir(folder))


def _is_unchanged(place: str, path: str) -> bool:
    """Whether it is a file that the view still shows as it really is."""
    is_file = os.path.isfile(place) and not os.path.islink(place) and os.path.isfile(path)
    return is_file and os.stat(place).st_ctime_ns == os.stat(path).st_ctime_ns


def _copies_up(folder: str) -> bool:
    try:
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode))
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOVERFLOW):
            return False
        if error.errno != errno.EROFS:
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
