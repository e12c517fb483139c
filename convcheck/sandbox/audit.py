"""The file guard's part inside each Python process of a run.

Where the keeper cannot intercept system calls, Python's audit hooks take its place. They can prepare a path or refuse a
call, but cannot redirect it, and they see neither C code nor child processes.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from convcheck.sandbox.actions import Action, Refused, open_action
from convcheck.sandbox.journal import Journal
from convcheck.sandbox.links import LinkView
from convcheck.sandbox.mailbox import Mailbox
from convcheck.sandbox.policy import Policy, is_within
from convcheck.sandbox.shell_writes import changed_by

# For each audit event: what it does, the position of the path, and that of the folder's descriptor.
_EVENTS: dict[str, list[tuple[Action, int, int | None]]] = {
    "os.chdir": [("enter", 0, None)],
    "os.chmod": [("touch", 0, 2)],
    "os.chown": [("touch", 0, 3)],
    "os.link": [("touch", 0, 2), ("create", 1, 3)],
    "os.mkdir": [("create", 0, 2)],
    "os.remove": [("unlink", 0, 1)],
    "os.removexattr": [("touch", 0, None)],
    "os.rename": [("unlink", 0, 2), ("unlink", 1, 3)],
    "os.rmdir": [("rmdir", 0, 1)],
    "os.setxattr": [("touch", 0, None)],
    "os.symlink": [("create", 1, 2)],
    "os.truncate": [("write", 0, None)],
    "os.utime": [("touch", 0, 3)],
    "shutil.rmtree": [("enter", 0, 1)],
    "sqlite3.connect": [("write", 0, None)],
}
_AUDITED = {*_EVENTS, "open", "os.system", "subprocess.Popen"}


class PythonGuard:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._journal = policy, Journal(policy)
        self._links = None if policy.overlays or policy.interception else LinkView(policy)
        self._thread = threading.local()

    def install(self) -> None:
        if not self._policy.interception:
            sys.addaudithook(self._audit)
        elif not self._policy.overlays:
            _enter_folders_by_descriptor()
            _cache_library_folders()
        if self._links:
            _keep_realpath_in(self._links)

    def writing(self, file: Any) -> None:
        """Call this before C++ writes a file anew."""
        if not self._policy.interception and (path := _absolute(file, None)):
            with self._alone():
                self._before("truncate", path)

    def loading(self, file: Any) -> None:
        if path := _absolute(file, None):
            self._journal.loading(path)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _AUDITED or getattr(self._thread, "busy", False):
            return
        if paths := list(_affected_paths(event, args)):
            with self._alone():
                places = [self._before(action, path) for action, path in paths]
                links = self._links
                if event == "os.rename" and links and links.holds(places[0]) and not links.holds(places[-1]):
                    with self._journal.redirecting("unlink", places[0].removeprefix(links.root)):
                        links.copy_all(places[0])

    def _before(self, action: Action, spelt: str) -> str:
        """Returns where the absolute path leads. Raises OSError if the call must not go ahead."""
        if action == "create" and os.path.lexists(spelt):
            return spelt  # the call will fail by itself
        links, policy = self._links, self._policy
        with self._journal.redirecting("enter", spelt.removeprefix(policy.view)):
            place = links.prepare(action, spelt) if links else os.path.realpath(spelt)
        if action == "enter":
            return place
        path = place.removeprefix(policy.view) if links and links.holds(place) else place
        if path == place and policy.is_real(path):
            self._journal.real_write(action, path)
        elif not (action == "create" and any(is_within(area, place) for area in policy.areas)):
            with self._journal.redirecting(action, path):
                if links and not links.holds(place) and _could_change(action, place):
                    raise Refused("this machine allows no redirection of a write by an absolute path")
                if any(is_within(path, part) for part in policy.read_only):
                    raise Refused("no overlay can be mounted on its file system")
        return place

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Ranks share the view, so they take turns at changing it. The guard's own calls are not audited."""
        self._thread.busy = True
        lock = os.open(Mailbox(self._policy.scratch).folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do if another thread has forked meanwhile
            os.close(lock)
            self._thread.busy = False


@contextlib.contextmanager
def refusing_writes(allowed: list[str]) -> Iterator[None]:
    """For code that runs before any view exists, as a preloaded library's import does."""
    active = True

    def audit(event: str, args: tuple[Any, ...]) -> None:
        for action, spelt in _affected_paths(event, args) if active and event in _AUDITED else ():
            path = os.path.realpath(spelt)
            is_harmless = action == "enter" or (action == "create" and os.path.lexists(path))
            if not is_harmless and _could_change(action, path) and not any(is_within(path, x) for x in allowed):
                raise PermissionError(errno.EACCES, "convcheck lets no preloaded module write here", path)

    sys.addaudithook(audit)  # a hook cannot be removed
    try:
        yield
    finally:
        active = False


def _affected_paths(event: str, args: tuple[Any, ...]) -> Iterator[tuple[Action, str]]:
    """The absolute paths that the call behind an audit event would change or enter."""
    found: list[tuple[Action, Any, int | None]]
    if event == "open":
        action = open_action(args[2])
        is_folder = action == "read" and args[1] is None and os.path.isdir(args[0])  # as `os.fwalk` opens them
        found = [("enter" if is_folder else action, args[0], None)]
    elif event == "os.system":
        found = [(action, path, None) for action, path in changed_by(["sh", "-c", os.fsdecode(args[0])])]
    elif event == "subprocess.Popen":
        cwd, words = os.fsdecode(args[2] or ""), [os.fsdecode(word) for word in args[1]]
        found = [("enter", args[2], None), *((x, os.path.join(cwd, path), None) for x, path in changed_by(words))]
    elif event == "sqlite3.connect" and os.fsdecode(args[0]).startswith((":memory:", "file:")):
        name, _, options = os.fsdecode(args[0]).removeprefix("file:").partition("?")
        is_written = name != ":memory:" and not {"mode=ro", "mode=memory"} & {*options.split("&")}
        found = [("write", name, None)] if is_written else []
    else:
        found = [(x, args[path], None if folder is None else args[folder]) for x, path, folder in _EVENTS[event]]
    for action, file, folder in found:
        if action != "read" and (path := _absolute(file, folder)):
            yield action, path


def _could_change(action: Action, path: str) -> bool:
    """False where the call will fail by itself, or writes to a pipe."""
    if action in ("write", "truncate") and os.path.exists(path):
        return os.path.isfile(path)
    return os.path.isdir(os.path.dirname(path))


def _enter_folders_by_descriptor() -> None:
    """The keeper cannot make a `chdir` for the program, but it can hand over a folder that exists only in the view."""
    original = os.chdir

    @functools.wraps(original)
    def chdir(path: Any) -> None:
        descriptor = os.dup(path) if isinstance(path, int) else os.open(path, os.O_PATH | os.O_DIRECTORY)
        try:
            original(descriptor)
        finally:
            os.close(descriptor)

    os.chdir = chdir  # type: ignore[assignment]


def _cache_library_folders() -> None:
    """Importing torch resolves the path of every loaded module, which would be most of a run's intercepted calls."""
    resolve = os.path.realpath
    resolve_folder = functools.cache(resolve)

    def realpath(filename: Any, **options: Any) -> Any:
        is_module = isinstance(filename, str) and filename.endswith(".py") and "/lib/python3" in filename
        if options or not is_module or not os.path.isabs(filename) or os.path.islink(filename):
            return resolve(filename, **options)
        folder, name = os.path.split(filename)
        return os.path.join(resolve_folder(folder), name)

    os.path.realpath = realpath  # type: ignore[assignment]


def _keep_realpath_in(view: LinkView) -> None:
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
    if not isinstance(file, (str, bytes, os.PathLike)) or not (path := os.fsdecode(file)):
        return None
    if os.path.isabs(path):
        return path
    try:
        return os.path.join(os.getcwd() if folder is None or folder < 0 else os.readlink(f"/dev/fd/{folder}"), path)
    except OSError:
        return None
