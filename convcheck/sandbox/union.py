"""A view that the supervisor maintains by itself, for machines that allow interception but no mounts.

This view imitates an overlay. Its folder holds only what has changed, and the folders that lead there. Such a folder is
*partial*: a name that it lacks is looked up in the real folder. Before a folder is listed, or a real entry is deleted
from it, it is completed with an empty *stand-in* for each real file. Reads go to the real file until the program
changes it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat

from convcheck.sandbox.policy import Policy, is_within
from convcheck.sandbox.view import CHANGES_A_FILE, Action, View, copy_file, is_folder


class UnionView(View):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        os.mkdir(self.root)
        self.is_changed = False
        """Whether the run has changed anything. Until it does, the view equals the real file system."""
        self._partial = {"/"}
        self._stand_ins: dict[str, str] = {}
        """Maps the path of each stand-in to the real file or folder that it stands for."""
        self._untouched: dict[str, bool] = {}
        """Caches `is_untouched` for each folder, until the next change."""

    def is_untouched(self, unresolved: str) -> bool:
        """Quickly test that an absolute path leads to the same file in the view as on the real disk."""
        folder, name = os.path.split(unresolved)
        if folder not in self._untouched:
            real = os.path.realpath(folder)
            is_same = not folder.startswith("/proc") and self.resolve(folder, True, os.getpid()) == real
            self._untouched[folder] = is_same and self.locate(real) == real and not self.policy.is_real(real)
        return self._untouched[folder] and name != ".." and not os.path.islink(unresolved)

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
            # The path is already private, or is new.
            if action in ("unlink", "rmdir") and os.path.lexists(path):
                self.complete(folder)  # otherwise the real entry would reappear after the deletion
                self.complete(path)
        elif is_folder(real):
            self._make_folder(path)
            self.make_private(action, path)
        elif action in ("unlink", "rmdir"):
            self.complete(folder)  # the program then deletes the stand-in, and not the real file
        elif os.path.islink(real):
            self._add(path)
        elif action in CHANGES_A_FILE and os.path.isfile(real):  # copy on write
            copy_file(real, self.root + path, content=action != "truncate")
            self._stand_ins.pop(path, None)

    def complete(self, folder: str) -> None:
        """Give a partial folder an entry for each real one, so that the kernel can list it."""
        if folder in self._partial:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                for name in os.listdir(folder):
                    self._add(os.path.join(folder, name))
                self._partial.remove(folder)

    def forget(self, path: str) -> None:
        """Drop the records of a path that has been removed or replaced."""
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
            self.forget(new)
            for path in filter(self._stand_ins.__contains__, moved):
                self._stand_ins[new + path[len(old) :]] = self._stand_ins.pop(path)

    def show_area(self, area: str) -> None:
        if self.is_changed and os.path.exists(area) and os.path.isdir(self.root + os.path.dirname(area)):
            self._add(area)

    def hide_area(self, area: str) -> None:
        if self._stand_ins.pop(area, None):
            (os.rmdir if os.path.isdir(self.root + area) else os.unlink)(self.root + area)

    def _files_below(self, path: str) -> list[str]:
        """List the files under a path, and complete each folder in it, since a partial one cannot be renamed."""
        if not is_folder(self.root + path):
            return [path]
        self._make_folder(path)
        self.complete(path)
        return [file for name in os.listdir(self.root + path) for file in self._files_below(f"{path}/{name}")]

    def _make_folder(self, folder: str) -> None:
        """Create a partial folder in the view for a folder that so far exists only on the real disk."""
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
        """Add a stand-in for a real file or folder, or a copy of a real link."""
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(path), self.root + path)
                return
            (os.mkdir if stat.S_ISDIR(mode) else os.mknod)(self.root + path)
            self._stand_ins[path] = path
