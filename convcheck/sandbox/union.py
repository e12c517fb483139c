"""A view that the keeper maintains by hand, for machines that allow no mounts.

It works as an overlay does. The view's folder holds only what has changed, and the folders that lead there. Such a
folder is *partial*: a name that it lacks is looked up in the real folder. Before a folder is listed, or loses a real
entry, it is completed with an empty *stand-in* for each real file. Reads go to the real file until the program changes
it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat

from convcheck.sandbox.actions import CHANGES_A_FILE, Action, copy_file, is_folder
from convcheck.sandbox.policy import Policy, is_within
from convcheck.sandbox.view import View


class UnionView(View):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        os.mkdir(self.root)
        self.is_changed = False
        """Until then the view equals the real file system."""
        self._partial = {"/"}
        self._stand_ins: dict[str, str] = {}
        """The real file or folder that each stands for, by its path."""
        self._untouched: dict[str, bool] = {}
        """What `is_untouched` has found for each folder since the last change."""

    def is_untouched(self, spelt: str) -> bool:
        """A quick test that the absolute path leads to a real file, or to none, in the view as on the disk."""
        folder, name = os.path.split(spelt)
        if folder not in self._untouched:
            real = os.path.realpath(folder)
            is_same = not folder.startswith("/proc") and self.resolve(folder, True, os.getpid()) == real
            self._untouched[folder] = is_same and self.locate(real) == real and not self.policy.is_real(real)
        return self._untouched[folder] and name != ".." and not os.path.islink(spelt)

    def locate(self, path: str) -> str:
        if self.policy.is_real(path):
            return path
        known = path
        while not os.access(self.root + known, os.F_OK, follow_symlinks=False):
            known = os.path.dirname(known)
        if known in self._stand_ins:
            return self._stand_ins[known] + path[len(known) :]
        return path if known != path and known in self._partial else self.root + path

    def make_private(self, action: Action, path: str) -> None:
        self.is_changed = True
        self._untouched.clear()
        folder = os.path.dirname(path)
        self._make_folder(folder)
        real = self.locate(path)
        if is_within(real, self.root) or not os.path.lexists(real):
            if action in ("unlink", "rmdir") and os.path.lexists(path):
                self.complete(folder)  # or the real entry would show through
                self.complete(path)
        elif is_folder(real):
            self._make_folder(path)
            self.make_private(action, path)
        elif action in ("unlink", "rmdir"):
            self.complete(folder)
        elif os.path.islink(real):
            self._add(path)
        elif action in CHANGES_A_FILE and os.path.isfile(real):
            copy_file(real, self.root + path, content=action != "truncate")
            self._stand_ins.pop(path, None)

    def complete(self, folder: str) -> None:
        """Gives a partial folder an entry for each real one, so that the kernel can list it."""
        if folder in self._partial:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                for name in os.listdir(folder):
                    self._add(os.path.join(folder, name))
                self._partial.remove(folder)

    def removed(self, path: str) -> None:
        self._stand_ins.pop(path, None)
        self._partial.discard(path)

    def rename(self, source: str, target: str) -> None:
        old, new = self.path_of(source), self.path_of(target)
        stays_private = not self.policy.is_real(new)
        moved = [] if self.policy.is_real(old) else self._files_below(old)
        for path in () if stays_private else moved:  # outside the view, a stand-in would be an empty file
            self.make_private("write", path)
        super().rename(source, target)
        if old != new:
            self.removed(new)
            for path in filter(self._stand_ins.__contains__, moved):
                self._stand_ins[new + path[len(old) :]] = self._stand_ins.pop(path)

    def show_area(self, area: str) -> None:
        if self.is_changed and os.path.exists(area) and os.path.isdir(self.root + os.path.dirname(area)):
            self._add(area)

    def hide_area(self, area: str) -> None:
        if self._stand_ins.pop(area, None):
            (os.rmdir if os.path.isdir(self.root + area) else os.unlink)(self.root + area)

    def _files_below(self, path: str) -> list[str]:
        """Completes every folder on the way, since a partial one cannot be moved."""
        if not is_folder(self.root + path):
            return [path]
        self._make_folder(path)
        self.complete(path)
        return [file for name in os.listdir(self.root + path) for file in self._files_below(f"{path}/{name}")]

    def _make_folder(self, folder: str) -> None:
        """Makes it a folder of the view's own, if it is a real one so far."""
        is_own = os.path.lexists(self.root + folder) and folder not in self._stand_ins
        if is_own or not is_folder(self.locate(folder)):
            return
        self._make_folder(os.path.dirname(folder))
        self._add(folder)
        del self._stand_ins[folder]
        self._partial.add(folder)
        with contextlib.suppress(OSError):
            shutil.copystat(folder, self.root + folder)
        os.chmod(self.root + folder, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)

    def _add(self, path: str) -> None:
        """Adds an entry of the real one's type."""
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(path), self.root + path)
                return
            (os.mkdir if stat.S_ISDIR(mode) else os.mknod)(self.root + path)
            self._stand_ins[path] = path
