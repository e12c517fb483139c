"""The part of the file guard that runs inside each Python process of a run.

Where the supervisor cannot intercept system calls, Python's audit hooks take its place. A hook can prepare a path or
refuse a call, but cannot redirect it. Hooks cover neither C code nor child processes, so the files that a child will
change are inferred from its command line, where possible.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import shlex
import sys
import threading
from collections.abc import Iterator
from typing import Any

from convcheck.sandbox.journal import Journal
from convcheck.sandbox.links import LinkView
from convcheck.sandbox.policy import Policy, is_within
from convcheck.sandbox.scratch import Mailbox
from convcheck.sandbox.view import NO_OVERLAY, Action, Refused, open_action

# For each audit event: the action, and the positions of the path and of its folder's descriptor among the arguments.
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
AUDITED = {*_EVENTS, "open", "os.system", "subprocess.Popen"}

_SHELLS = ("sh", "bash", "dash", "zsh")
_REDIRECTIONS = (">", ">>", ">|", "&>", "&>>", "<>")
_OPERANDS: dict[str, Action] = {"rm": "unlink", "mv": "unlink", "tee": "write"}


class PythonGuard:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._journal = policy, Journal(policy)
        self._links = LinkView(policy) if policy.level.is_python_only else None
        self._thread = threading.local()

    def install(self) -> None:
        if not self._policy.interception:
            sys.addaudithook(self._audit)
        elif not self._policy.overlays:
            _enter_folders_by_descriptor()
            _cache_library_folders()
        if self._links:
            _keep_realpath_in(self._links)

    def loading(self, file: Any) -> None:
        """Record that the program is loading a checkpoint from this file."""
        if path := _absolute(file, None):
            self._journal.record_load(path)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in AUDITED or getattr(self._thread, "busy", False):
            return
        if paths := list(affected_paths(event, args)):
            with self._locked():
                places = [self._prepare(action, path) for action, path in paths]
                links = self._links
                if event == "os.rename" and links and links.holds(places[0]) and not links.holds(places[-1]):
                    with self._journal.redirecting("unlink", places[0].removeprefix(links.root)):
                        links.copy_all(places[0])

    def _prepare(self, action: Action, unresolved: str) -> str:
        """Prepare an absolute path for the action, and return its place. Raise OSError to refuse the call."""
        if action == "create" and os.path.lexists(unresolved):
            return unresolved  # the call will fail by itself
        links, policy = self._links, self._policy
        with self._journal.redirecting("enter", unresolved.removeprefix(policy.view)):
            place = links.prepare(action, unresolved) if links else os.path.realpath(unresolved)
        if action == "enter":
            return place
        path = place.removeprefix(policy.view) if links and links.holds(place) else place
        if path == place and policy.is_real(path):
            self._journal.record_real_write(action, path)
        elif not (action == "create" and any(is_within(area, place) for area in policy.areas)):
            with self._journal.redirecting(action, path):
                if links and not links.holds(place) and _could_change(action, place):
                    raise Refused("this machine does not let convcheck redirect a write to an absolute path")
                if any(is_within(path, part) for part in policy.read_only):
                    raise Refused(NO_OVERLAY)
        return place

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the view, which all ranks share, and stop auditing the guard's own calls meanwhile."""
        self._thread.busy = True
        lock = os.open(Mailbox(self._policy.scratch).folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile
            os.close(lock)
            self._thread.busy = False


@contextlib.contextmanager
def refusing_writes(allowed: list[str]) -> Iterator[None]:
    """Refuse writes outside the allowed folders. This guards code that runs before any view exists."""
    active = True

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if not active or event not in AUDITED:  # every forked run keeps this hook, and even `id()` calls it
            return
        for action, unresolved in affected_paths(event, args):
            path = os.path.realpath(unresolved)
            is_harmless = action == "enter" or (action == "create" and os.path.lexists(path))
            if not is_harmless and _could_change(action, path) and not any(is_within(path, x) for x in allowed):
                raise PermissionError(errno.EACCES, "convcheck does not let a preloaded module write here", path)

    sys.addaudithook(audit)  # a hook cannot be removed
    try:
        yield
    finally:
        active = False


def affected_paths(event: str, args: tuple[Any, ...]) -> Iterator[tuple[Action, str]]:
    """Yield the absolute paths that the call behind an audit event would change or enter."""
    found: list[tuple[Action, Any, int | None]]
    if event == "open":
        action = open_action(args[2])
        is_folder = action == "read" and args[1] is None and os.path.isdir(args[0])  # as `os.fwalk` opens them
        found = [("enter" if is_folder else action, args[0], None)]
    elif event == "os.system":
        found = [(action, path, None) for action, path in _paths_changed_by_command(["sh", "-c", os.fsdecode(args[0])])]
    elif event == "subprocess.Popen":
        cwd, words = os.fsdecode(args[2] or ""), [os.fsdecode(word) for word in args[1]]
        found = [
            ("enter", args[2], None),
            *((x, os.path.join(cwd, path), None) for x, path in _paths_changed_by_command(words)),
        ]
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
    """Whether the action could change a file: False if the call will fail by itself, or writes to a pipe."""
    if action in ("write", "truncate") and os.path.exists(path):
        return os.path.isfile(path)
    return os.path.isdir(os.path.dirname(path))


def _enter_folders_by_descriptor() -> None:
    """Make `os.chdir` open the folder first, so that it can enter a folder that exists only in the view.

    The supervisor cannot call `chdir` for the program, but it can answer an `open`.
    """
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
    """Cache `realpath` for library folders.

    Importing torch resolves the path of every loaded module, which would be most of a run's intercepted calls.
    """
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
    """Keep `realpath` inside the view. Otherwise `Path("out").resolve()` would return the real folder's path."""
    resolve = os.path.realpath

    def realpath(filename: Any, **options: Any) -> Any:
        found = resolve(filename, **options)
        real = os.fsdecode(found)
        if view.shows(real) and view.holds(os.fsdecode(os.path.abspath(filename))):
            return os.fsencode(view.root + real) if isinstance(found, bytes) else view.root + real
        return found

    os.path.realpath = realpath  # type: ignore[assignment]


def _absolute(file: Any, folder: int | None) -> str | None:
    """Make a path absolute. Each `..` stays in it, since a link before one changes its meaning."""
    if not isinstance(file, (str, bytes, os.PathLike)) or not (path := os.fsdecode(file)):
        return None
    if os.path.isabs(path):
        return path
    try:
        return os.path.join(os.getcwd() if folder is None or folder < 0 else os.readlink(f"/dev/fd/{folder}"), path)
    except OSError:
        return None


def _paths_changed_by_command(words: list[str]) -> Iterator[tuple[Action, str]]:
    """Yield only the paths that the command is sure to change, since each is copied, and may be a data set."""
    program = os.path.basename(words[0]) if words else ""
    if program in _SHELLS and "-c" in words[:-1]:
        yield from _paths_changed_by_script(words[words.index("-c") + 1])
    elif program in _OPERANDS:
        yield from ((_OPERANDS[program], word) for word in words[1:] if not word.startswith("-"))


def _paths_changed_by_script(script: str) -> Iterator[tuple[Action, str]]:
    lexer = shlex.shlex(script.replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = iter([*lexer, ";"])
    except ValueError:  # such as a lone quote in a here-document
        return
    command: list[str] = []
    for token in tokens:
        if token in _REDIRECTIONS:
            yield "write", next(tokens)  # not "truncate": the shell may never reach this command
        elif token.strip(";&|()"):
            command.append(token)
        elif command[:1] == ["cd"]:
            return  # later paths are relative to another folder
        else:
            yield from _paths_changed_by_command(command)
            command = []
