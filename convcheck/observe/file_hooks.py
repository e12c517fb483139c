"""The file guard's part inside a Python process: all of it where the keeper cannot intercept system calls."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from convcheck.observe.file_guard import FileGuard, open_action
from convcheck.observe.shell_writes import changed_by
from convcheck.observe.view import Action, View

# For each audit event: what it does, the position of the path, and that of the folder's descriptor.
_EVENTS: dict[str, list[tuple[Action, int, int | None]]] = {
    "os.chdir": [("enter", 0, None)],
    "os.chmod": [("touch", 0, 2)],
    "os.chown": [("touch", 0, 3)],
    "os.link": [("touch", 0, 2), ("create", 1, 3)],
    "os.mkdir": [("create", 0, 2)],
    "os.remove": [("unlink", 0, 1)],
    "os.removexattr": [("touch", 0, None)],
    "os.rmdir": [("rmdir", 0, 1)],
    "os.setxattr": [("touch", 0, None)],
    "os.symlink": [("create", 1, 2)],
    "os.truncate": [("write", 0, None)],
    "os.utime": [("touch", 0, 3)],
    "shutil.rmtree": [("enter", 0, 1)],
    "sqlite3.connect": [("write", 0, None)],
}
_AUDITED = {*_EVENTS, "open", "os.rename", "os.system", "subprocess.Popen"}


class FileHooks:
    def __init__(self, guard: FileGuard, intercepted: bool) -> None:
        self._guard, self._intercepted = guard, intercepted
        self._thread = threading.local()

    def install(self) -> None:
        sys.addaudithook(_announce if self._intercepted else self._audit)
        _keep_realpath_in(self._guard.view)
        if not self._intercepted:
            self._wrap_link()

    def before(self, action: Action, file: Any, folder: int | None = None) -> None:
        if not self._intercepted and (path := _absolute(file, folder)):
            with self._alone():
                self._guard.before(action, path)

    def loading(self, file: Any) -> None:
        if path := _absolute(file, None):
            self._guard.loading(path)

    def _wrap_link(self) -> None:
        """An audit hook can refuse a call, but cannot make it on the caller's behalf."""
        original = os.link

        @functools.wraps(original)
        def link(src: Any, dst: Any, **options: Any) -> None:
            source, target = _absolute(src, options.get("src_dir_fd")), _absolute(dst, options.get("dst_dir_fd"))
            if source and target and not getattr(self._thread, "busy", False):  # the guard links too
                with self._alone():
                    if self._guard.linked(self._guard.before("touch", source), self._guard.before("create", target)):
                        return
            original(src, dst, **options)

        os.link = link
        for functions in (os.supports_dir_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(link)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _AUDITED or getattr(self._thread, "busy", False):
            return
        if event == "open":
            action = "enter" if _opens_folder(*args) else open_action(args[2])
            if action and action != "peek":
                self.before(action, args[0])
        elif event == "os.rename":
            if (source := _absolute(args[0], args[2])) and (target := _absolute(args[1], args[3])):
                with self._alone():
                    self._guard.before_move(self._guard.before("unlink", source), self._guard.before("unlink", target))
        elif event == "os.system":
            self._before_child(["sh", "-c", args[0]], None)
        elif event == "subprocess.Popen":
            self.before("enter", args[2])
            self._before_child(args[1], args[2])
        else:
            for action, path, folder in _EVENTS[event]:
                self.before(action, args[path], None if folder is None else args[folder])

    def _before_child(self, words: list[Any], cwd: Any) -> None:
        for action, path in changed_by([os.fsdecode(word) for word in words]):
            self.before(action, os.path.join(os.fsdecode(cwd or ""), path))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Ranks share the view, so they take turns at changing it. The guard's own calls are not audited."""
        self._thread.busy = True
        lock = os.open(self._guard.view.root, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do if another thread has forked meanwhile
            os.close(lock)
            self._thread.busy = False


def _announce(event: str, args: tuple[Any, ...]) -> None:
    """Makes a call that the keeper sees, ahead of one that it would see too late to redirect, or not at all."""
    if event == "shutil.rmtree":  # it rejects a placeholder
        _open_and_close(args[0], os.O_DIRECTORY, args[1])
    elif event == "sqlite3.connect":  # it resolves links before it opens the file
        with contextlib.suppress(OSError):
            os.removexattr(args[0], "user.convcheck")  # changes nothing. Closing the file would drop SQLite's locks.
    elif event == "open" and _opens_folder(*args):
        _open_and_close(args[0], os.O_DIRECTORY)


def _open_and_close(path: Any, flags: int, folder: int | None = None) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(path, flags, dir_fd=folder))


def _opens_folder(path: Any, mode: str | None, flags: int) -> bool:
    """Whether `os.open` is opening a folder as if it were a file, as `os.fwalk` does."""
    return mode is None and open_action(flags) is None and os.path.isdir(path)


def _keep_realpath_in(view: View) -> None:
    """Or `Path("out").resolve()` would turn a relative path into the absolute path of the real folder."""
    resolve = os.path.realpath

    def realpath(filename: Any, **options: Any) -> Any:
        found = resolve(filename, **options)
        real = os.fsdecode(found)
        if view.shows(real) and view.holds(os.fsdecode(os.path.abspath(filename))):
            return os.fsencode(view.root + real) if isinstance(found, bytes) else view.root + real
        return found

    os.path.realpath = realpath  # type: ignore[assignment]


def _absolute(file: Any, folder: int | None) -> str | None:
    """With its `..` left in, since a link before one changes its meaning."""
    if not isinstance(file, (str, bytes, os.PathLike)):
        return None
    path = os.fsdecode(file)
    if os.path.isabs(path):
        return path
    try:
        return os.path.join(os.getcwd() if folder is None or folder < 0 else os.readlink(f"/dev/fd/{folder}"), path)
    except OSError:
        return None
