"""Decides on each call that would change a file: keeps it in the run's view, lets it through, or refuses it.

The keeper asks on behalf of every process of the job. Where the kernel does not let it, Python's audit hooks ask.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from convcheck.observe.view import Action, View, is_within
from convcheck.trace import writer
from convcheck.trace.watch import FILES_LOG, RUN_VARIABLE

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_MOST_LOADS = 200


class FileGuard:
    def __init__(self, view: View, env: Mapping[str, str]) -> None:
        self.view = view
        self._log = Path(env[RUN_VARIABLE], FILES_LOG)
        self._noted: set[tuple[str, str]] = set()
        self._made: set[str] = set()
        self._exact: set[str] = set()
        self._loads = 0
        home = env.get("HOME") or os.path.expanduser("~")
        caches = [env.get("XDG_CACHE_HOME") or f"{home}/.cache", f"{home}/.triton", f"{home}/.nv"]
        named = [env.get(name) for name in (RUN_VARIABLE, "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")]
        disposable = ["/dev/shm", "/dev", "/proc", "/sys", view.scratch, *caches, *named]
        self._disposable = [os.path.realpath(path) for path in disposable if path]

    def before(self, action: Action, path: str, doubt: str = "") -> str:
        """Returns where the absolute path leads. Raises OSError if the call must not go ahead.

        `doubt` is a reason to think that the program did not choose a real file, should the path lead to one.
        """
        if action == "create" and os.path.lexists(path):
            return path  # the call will fail by itself
        with self._redirecting(path):
            place, climbed = self.view.prepare(action, path)
            if self.view.holds(place) and action != "peek":
                self.view.make_changeable(place, action)
        if action in ("enter", "peek") or "/__pycache__" in place:
            return place
        if action == "unlink" and is_within(place, self.view.scratch) and not shutil.disk_usage(self.view.scratch).free:
            self._note("full", place)  # a program that tidies up after a failed write would leave no sign of it
        if self.view.holds(place):
            # An overlay copies a file as it is opened for writing, which moves its ctime though nothing is written.
            self._note_change("discarded", place, exact=action not in ("write", "touch"))
        elif self.view.shows(place):
            doubt = "its path has more `..` than there are folders above" if climbed else doubt
            if not os.path.lexists(place):
                if not is_within(place, "/dev/shm"):  # where a DataLoader makes a file for each tensor
                    self._made.add(place)
            elif doubt and place not in self._made:
                self._note("refused", place, reason=doubt)
                raise _refusal(path)
            if not (folder := self._disposable_folder(place)):
                self._note_change("wrote", place, exact=action != "touch")
            elif ("used", folder) not in self._noted:
                self._note("used", folder)  # its disk may turn out to be full
        return place

    def before_move(self, source: str, target: str) -> None:
        """Takes the places that `before` gave for the two names of a rename."""
        if self.view.holds(source) and not self.view.holds(target):
            with self._redirecting(source):
                self.view.copy_all(source)

    def linked(self, source: str, target: str) -> bool:
        """Whether it has made the hard link on the caller's behalf. Takes the places that `before` gave.

        One into or out of the view is a copy, or a relative path would lead to a real file. So is one between mounts.
        """
        view = self.view
        if not (view.holds(source) or view.holds(target)) or is_within(source, "/proc") or is_within(target, "/proc"):
            return False
        if not os.path.isfile(source) or os.path.lexists(target) or not os.path.isdir(os.path.dirname(target)):
            return False  # the call will fail by itself
        if not view.shows(source) and not view.shows(target):
            try:
                os.link(source, target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
            else:
                return True
        with self._redirecting(target) if view.holds(target) else contextlib.nullcontext():
            view.copy(target, source)
        return True

    def loading(self, path: str) -> None:
        place = os.path.realpath(path)
        if not self._disposable_folder(place) and self._loads < _MOST_LOADS and ("loaded", place) not in self._noted:
            self._loads += 1
            self._note("loaded", place)

    @contextlib.contextmanager
    def _redirecting(self, path: str) -> Iterator[None]:
        """A call that could not be kept in the view is refused."""
        try:
            yield
        except OSError as error:
            if error.errno in NO_SPACE:
                self._note("full", path)
                raise
            if "/__pycache__" not in path:
                self._note(
                    "refused",
                    path.removeprefix(self.view.root),
                    reason=f"it could not be made private: {error.strerror}",
                )
            raise _refusal(path) from None

    def _disposable_folder(self, place: str) -> str | None:
        return next((folder for folder in self._disposable if is_within(place, folder)), None)

    def _note_change(self, kind: str, place: str, exact: bool) -> None:
        """Whether the call did change the file is measured against this stamp, once the job has ended.

        `exact` is for a call that may replace the content, after which a program can put the old mtime back.
        """
        if (kind, place) not in self._noted or (exact and place not in self._exact):
            self._note(kind, place, before=stamp(place), exact=exact)
        if exact:
            self._exact.add(place)

    def _note(self, kind: str, path: str, **fields: object) -> None:
        self._noted.add((kind, path))
        with contextlib.suppress(OSError):  # a full output disk is found, and reported, when the job ends
            writer.append(self._log, kind, path=path, **fields)


def stamp(path: str) -> list[int] | None:
    """Size, mtime, and ctime, which no program can set. Empty for a folder, and None where there is nothing."""
    try:
        status = os.stat(path)
    except OSError:
        return [0, 0] if os.path.islink(path) else None
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def open_action(flags: int) -> Action | None:
    """None for an `open` that only reads a file."""
    if flags & os.O_DIRECTORY:
        return "peek" if flags & ~os.O_CLOEXEC == os.O_DIRECTORY | os.O_NONBLOCK else "enter"  # as opendir(3) does
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return "create"
    if flags & os.O_TRUNC:
        return "truncate"
    return "write" if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else None


def _refusal(path: str) -> OSError:
    return PermissionError(errno.EACCES, "convcheck refused this, to spare your files", path)
