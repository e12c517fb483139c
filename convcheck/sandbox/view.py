"""What the three kinds of view share: the actions on a path, the file operations, and the base class.

A *path* is a name as the program knows it, such as `/data/out`. A *place* is where the supervisor finds that file.
While the file is unchanged, its place is the path itself. Once the run has a private copy, its place is the view's
folder followed by the path.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Literal

from convcheck.sandbox.policy import Policy, is_within

Action = Literal["read", "enter", "write", "truncate", "touch", "create", "unlink", "rmdir"]
"""What a call does to a path. "enter" opens a folder or makes it the working folder. "touch" changes a file's metadata,
or makes a hard link to it.
"""

CHANGES_A_FILE = ("write", "truncate", "touch")
_MAX_LINKS = 40  # as in Linux

NO_OVERLAY = "its file system does not support the overlay mount that would keep the change private"
_CANNOT_RENAME = (errno.EXDEV, errno.EBUSY, errno.EOVERFLOW)


class Refused(Exception):
    """A write cannot be kept private. The argument is the reason, as a clause that can follow "because"."""


def open_action(flags: int) -> Action:
    """Return what `open` does to a path when it is called with these flags."""
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return "create"
    if flags & os.O_TRUNC:
        return "truncate"
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return "write"
    return "enter" if flags & os.O_DIRECTORY else "read"


def require_room(file: str, folder: str) -> None:
    """Raise Refused if a copy of the file would not fit on the folder's disk."""
    if (size := os.path.getsize(file)) > shutil.disk_usage(folder).free:
        raise Refused(
            f"it was opened for writing, and its private copy ({size / 2**20:,.0f} MiB) does not fit in TMPDIR"
        )


def copy_file(real: str, private: str, content: bool = True) -> None:
    """Replace `private` with a copy of `real` in one step, since other processes may be reading there."""
    draft = temporary_beside(private)
    try:
        if content:
            require_room(real, os.path.dirname(private))
            shutil.copyfile(real, draft)
        else:
            os.close(os.open(draft, os.O_CREAT | os.O_WRONLY))
        status = os.stat(real)
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(draft, stat.S_IMODE(status.st_mode) | (stat.S_IWUSR if os.access(real, os.W_OK) else 0))
        os.replace(draft, private)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def temporary_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".convcheck-{os.urandom(6).hex()}")


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def looks_like_folder(path: str) -> bool:
    """Guess whether a writable path that does not exist yet is meant to be a folder."""
    return not os.path.splitext(path)[1]


def is_folder(path: str) -> bool:
    """Like `os.path.isdir`, but False for a link to a folder."""
    return os.path.isdir(path) and not os.path.islink(path)


def follow_links(path: str, read_link: Callable[[str, deque[str]], str | None]) -> str:
    """Resolve an absolute path one name at a time, as the kernel does.

    `read_link` is called with each entry on the way and the names that remain. It returns the target of a link that
    is to be followed, and otherwise None.
    """
    names, resolved, links = deque(path.split("/")), "/", 0
    while names:
        name = names.popleft()
        if name in ("", "."):
            continue
        if name == "..":
            resolved = os.path.dirname(resolved)
            continue
        entry = os.path.join(resolved, name)
        if (target := read_link(entry, names)) is None:
            resolved = entry
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        names.extendleft(reversed(target.split("/")))
        if os.path.isabs(target):
            resolved = "/"
    return resolved


class View(ABC):
    """A view that shows every file at its real path. The supervisor maintains it."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.root = policy, policy.view

    @abstractmethod
    def locate(self, path: str) -> str:
        """Return the place of a resolved path."""

    @abstractmethod
    def make_private(self, action: Action, path: str) -> None:
        """Prepare a guarded path, so that the action on `root + path` has the effect that it would really have."""

    @abstractmethod
    def show_area(self, area: str) -> None:
        """Make the view show an area (a path where writes are real), which the program may have just created."""

    @abstractmethod
    def hide_area(self, area: str) -> None:
        """Remove an area from the view, before the area itself is removed or replaced."""

    def path_of(self, place: str) -> str:
        return place.removeprefix(self.root) or "/" if is_within(place, self.root) else place

    def resolve(self, path: str, follow: bool, thread: int) -> str:
        """Resolve a path as the program's `thread` would. `follow` applies to a link at the end of the path."""

        def read_link(entry: str, remaining: deque[str]) -> str | None:
            if entry in ("/proc/self", "/proc/thread-self"):
                return f"/proc/{thread}"
            target = link_target(self.locate(entry)) if remaining or follow else None
            if target is None:
                return None
            if os.path.dirname(entry).startswith("/proc/") and not (os.path.isabs(target) and os.path.exists(target)):
                return None  # a pipe or a deleted file, which only the kernel can follow
            return self.path_of(target)

        return follow_links(self.path_of(path), read_link)

    def rename(self, source: str, target: str) -> None:
        """Rename one place to another. Fall back to copying, since the view may split one disk into two mounts."""
        try:
            os.rename(source, target)
            return
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
        if not is_folder(source):
            draft = temporary_beside(target)
            shutil.copy2(source, draft, follow_symlinks=False)
            os.replace(draft, target)
            self._remove(source)
            return
        if is_within(target, source):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        if os.path.lexists(target):
            self._remove(target, "rmdir")
        os.mkdir(target)
        for name in os.listdir(source):
            self.rename(os.path.join(source, name), os.path.join(target, name))
        self._remove(source, "rmdir")

    def _remove(self, place: str, action: Action = "unlink") -> None:
        if not self.policy.is_real(path := self.path_of(place)):
            self.make_private(action, path)
        (os.rmdir if action == "rmdir" else os.unlink)(place)
