"""What the keeper needs of a view that shows every file at its real path.

A *path* is a name as the program knows it, such as `/data/out`. A *place* is where the keeper finds that file: the path
itself while the file is the real one, and the view's folder followed by the path once it is private.
"""

from __future__ import annotations

import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections import deque

from convcheck.sandbox.actions import MOST_LINKS, Action, draft_beside, is_folder, link_target
from convcheck.sandbox.policy import Policy, is_within

_CANNOT_RENAME = (errno.EXDEV, errno.EBUSY, errno.EOVERFLOW)


class View(ABC):
    def __init__(self, policy: Policy) -> None:
        self.policy, self.root = policy, policy.view

    @abstractmethod
    def locate(self, path: str) -> str:
        """The place of a resolved path."""

    @abstractmethod
    def make_private(self, action: Action, path: str) -> None:
        """Prepares a guarded path, so that the action on `root + path` has the effect that it would really have."""

    @abstractmethod
    def show_area(self, area: str) -> None:
        """Makes the view show a place where writes are real, which may have just been created."""

    @abstractmethod
    def hide_area(self, area: str) -> None:
        """Called before such a place is itself removed or replaced."""

    def path_of(self, place: str) -> str:
        return place.removeprefix(self.root) or "/" if is_within(place, self.root) else place

    def resolve(self, path: str, follow: bool, thread: int) -> str:
        """As realpath does for that thread of the program. `follow` applies to a link at the end of the path."""
        names, at, links = deque(self.path_of(path).split("/")), "/", 0
        while names:
            name = names.popleft()
            if name in ("", ".", ".."):
                at = os.path.dirname(at) if name == ".." else at
                continue
            entry = os.path.join(at, name)
            if entry in ("/proc/self", "/proc/thread-self"):
                entry = f"/proc/{thread}"
            target = link_target(self.locate(entry)) if names or follow else None
            if target and at.startswith("/proc/") and not (os.path.isabs(target) and os.path.exists(target)):
                return "/".join([entry, *names])  # a pipe or a deleted file, which only the kernel can follow
            if target is None:
                at = entry
                continue
            if (links := links + 1) > MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            names.extendleft(reversed(self.path_of(target).split("/")))
            at = "/" if os.path.isabs(target) else at
        return at

    def rename(self, source: str, target: str) -> None:
        """Takes two places. The view may put on two mounts what really lies on one disk, so this copies if it must."""
        try:
            os.rename(source, target)
            return
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
        if not is_folder(source):
            draft = draft_beside(target)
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
