"""A run's private view of the file system, in which its working folder lies: `ROOT/home/me` shows `/home/me`.

What the view has not made its own yet is a placeholder: a link to the real file or folder. Before a call changes
anything, `prepare` follows its path and replaces each link that would lead the call out of the view.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import stat
from collections import deque
from collections.abc import Iterable
from typing import Literal

Action = Literal["write", "truncate", "touch", "create", "unlink", "rmdir", "enter", "peek"]
"""What a call does to its path. "enter" makes a folder the start of later paths; "peek" reads a link or a listing;
"touch" changes what is recorded of a file, such as its mode or its names, and not its content."""

CHANGES_A_FILE = ("write", "truncate", "touch")
_PLACEHOLDER = "/./"  # how a placeholder's target begins. No one else spells a path so, and the mark survives a rename.
_KEEPS_LAST_LINK = ("create", "unlink", "rmdir")
_MOST_LINKS = 40  # as in Linux
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class View:
    def __init__(self, root: str) -> None:
        self.root = root
        self.scratch = os.path.dirname(root)

    def holds(self, path: str) -> bool:
        return is_within(path, self.root)

    def shows(self, real: str) -> bool:
        """False for what holds no file of the user's, and works only in the original."""
        kernels = any(is_within(real, top) for top in ("/proc", "/sys", "/dev")) and not is_within(real, "/dev/shm")
        return not kernels and not is_within(real, self.scratch)

    def prepare(self, action: Action, path: str) -> tuple[str, bool]:
        """Returns where the absolute path then leads, and whether it climbed out of the view by too many `..`."""
        names, at, links, climbed = deque(path.split("/")), "/", 0, False
        while names:
            name = names.popleft()
            if name in ("", "."):
                continue
            if name == "..":
                climbed = climbed or at == self.root
                at = os.path.dirname(at)
                continue
            entry, last = os.path.join(at, name), not names
            if entry == "/proc":
                return "/".join([entry, *names]), climbed  # its links mean something else to each process
            target = _link_target(entry)
            if target is None:
                at = entry
                continue
            if is_within(entry, self.scratch) and target.startswith(_PLACEHOLDER):  # `cp -a` takes them to TMPDIR
                if self._replace_placeholder(entry, original(entry), action, names):
                    at = entry
                    continue
            elif last and action in _KEEPS_LAST_LINK:
                return entry, climbed
            elif self.holds(entry) and os.path.isabs(target) and self.shows(target):
                target = self._bend(entry, target)
            if (links := links + 1) > _MOST_LINKS:
                return entry, climbed  # the call will fail by itself
            names.extendleft(reversed(target.split("/")))
            at = "/" if os.path.isabs(target) else at
        return at, climbed

    def expand(self, folder: str, real: str, known: Iterable[str] = ()) -> None:
        """Turns a placeholder into a folder of placeholders. `known` names are tried where it cannot be listed."""
        try:
            names = os.listdir(real)
        except PermissionError:
            names = [name for name in known if name not in ("", ".", "..") and os.path.lexists(f"{real}/{name}")]
        draft = self._draft(folder)
        os.mkdir(draft)
        for name in set(names):
            source = os.path.join(real, name)
            os.symlink(_link_target(source) or placeholder_for(source), os.path.join(draft, name))
        if original(f"{draft}/HEAD") and os.path.isfile(f"{real}/HEAD"):  # git takes no link for it
            self.copy(f"{draft}/HEAD", f"{real}/HEAD")
        swap(draft, folder)

    def copy(self, file: str, real: str, content: bool = True) -> None:
        """Puts a file of the view's own in the place of `file`."""
        draft = self._draft(file)
        try:
            if content:
                shutil.copyfile(real, draft)
            else:
                os.close(os.open(draft, os.O_CREAT | os.O_WRONLY))
            status = os.stat(real)
            os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(draft, stat.S_IMODE(status.st_mode) | (stat.S_IWUSR if os.access(real, os.W_OK) else 0))
            os.replace(draft, file)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def copy_all(self, path: str) -> None:
        """For what is about to be moved out of the view, where a placeholder would be a link to the user's file."""
        if real := original(path):
            self._replace_placeholder(path, real, "write", deque())
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                self.copy_all(os.path.join(path, name))

    def make_changeable(self, path: str, action: Action) -> None:
        """Called for a path in the view that is about to change. Folders of placeholders need nothing."""

    def _replace_placeholder(self, entry: str, real: str, action: Action, rest: deque[str]) -> bool:
        """Whether the call now stays in the view at this entry."""
        if not rest and action in ("create", "unlink", "peek"):
            return True
        if not self.shows(real) and real != "/dev":  # /dev leads on to /dev/shm
            return False
        if os.path.isdir(real):
            self.expand(entry, real, rest)
        elif not os.path.lexists(real):
            os.unlink(entry)
        elif not os.path.isfile(real):
            return False  # a pipe or a device
        elif not rest and action in CHANGES_A_FILE:
            self.copy(entry, real, content=action != "truncate")
        return True

    def _bend(self, link: str, target: str) -> str:
        """Points an absolute link at the same place in the view."""
        self.make_changeable(link, "unlink")
        draft = self._draft(link)
        os.symlink(self.root + target, draft)
        os.replace(draft, link)
        return self.root + target

    def _draft(self, path: str) -> str:
        return os.path.join(os.path.dirname(path), f".convcheck-{os.urandom(6).hex()}")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def placeholder_for(real: str) -> str:
    return _PLACEHOLDER + real.lstrip("/")


def original(path: str) -> str:
    """What a placeholder stands for. Empty for anything else."""
    target = _link_target(path) or ""
    return "/" + target.removeprefix(_PLACEHOLDER) if target.startswith(_PLACEHOLDER) else ""


def swap(folder: str, link: str) -> None:
    """Puts the folder in the link's place, if possible at one stroke, since other processes may be reading there."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, os.fsencode(folder), _AT_FDCWD, os.fsencode(link), _RENAME_EXCHANGE) == 0:
        os.unlink(folder)
    else:
        os.unlink(link)
        os.rename(folder, link)


def _link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
