"""Answers the system calls that the kernel has paused for the supervisor.

With overlays the kernel redirects each write, so the supervisor only prepares and records the change. Without them, the
supervisor makes the call itself, on the private copy, and gives the program the result.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import stat
import threading
from typing import NamedTuple

from convcheck.sandbox.journal import Journal
from convcheck.sandbox.linux import AT_FDCWD, call_libc
from convcheck.sandbox.overlay import OverlayView
from convcheck.sandbox.policy import is_within
from convcheck.sandbox.seccomp import HeldCall
from convcheck.sandbox.syscalls import PathArgument
from convcheck.sandbox.union import UnionView
from convcheck.sandbox.view import Action, Refused, copy_file, open_action

_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x100, 0x200, 0x400
_AT_LINK_FLAGS = _AT_SYMLINK_NOFOLLOW | _AT_SYMLINK_FOLLOW
_RENAME_NOREPLACE = 1
_MAX_BUFFER_BYTES = 65536
_CALLER_ONLY = {
    "chdir": "on this machine a child process cannot start in a folder that the run itself created",
    "execve": "on this machine a run cannot execute a file that it wrote itself",
    "bind": "on this machine a run can create a Unix socket only under TMPDIR",
}
"""The calls that the supervisor cannot make for the program, each with the reason that a refusal gives."""


class _Target(NamedTuple):
    """One path argument of a call."""

    action: Action
    unresolved: str
    """The absolute path that the kernel would look up."""
    path: str
    """The path that `unresolved` leads to in the view."""
    by_descriptor: bool


class Interceptor:
    def __init__(self, view: OverlayView | UnionView, journal: Journal) -> None:
        self._view, self._policy, self._journal = view, view.policy, journal

    def answer(self, call: HeldCall) -> None:
        syscall = call.syscall
        try:
            if self._is_plain_read(call):
                call.resume()
            elif syscall.name == "getcwd":
                self._answer_getcwd(call)
            elif all(targets := [self._resolve_argument(call, argument) for argument in syscall.paths]):
                self._answer(call, [target for target in targets if target])
            else:
                call.resume()
        except OSError as error:
            call.fail(error.errno or errno.EACCES)
        except OverflowError:
            call.fail(errno.EFAULT)

    def _is_plain_read(self, call: HeldCall) -> bool:
        """Quickly recognise a read of an unchanged file. Most intercepted calls are such reads, made by imports."""
        view, paths = self._view, call.syscall.paths
        if not isinstance(view, UnionView) or any(_action(call, x) not in ("read", "enter") for x in paths):
            return False
        if not view.is_changed:
            return True
        name = call.name(paths[0]) if paths else None
        return name is not None and os.path.isabs(name) and view.is_untouched(name)

    def _resolve_argument(self, call: HeldCall, argument: PathArgument) -> _Target | None:
        """Return None if the argument names no file."""
        name, action, follows = call.name(argument), _action(call, argument), argument.follows
        if name is None or (not name and (argument.folder is None or action == "read")):
            return None
        if argument.at_flags is not None and call.arguments[argument.at_flags] & _AT_LINK_FLAGS:
            follows = not follows
        if call.syscall.open_flags is not None:
            follows = action != "create" and not call.arguments[call.syscall.open_flags] & os.O_NOFOLLOW
        if not name and call.syscall.open_flags is not None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        unresolved = (
            name if os.path.isabs(name) else os.path.join(call.base_path(argument.folder), *filter(None, [name]))
        )
        return _Target(action, unresolved, self._view.resolve(unresolved, follows, call.thread), not name)

    def _answer(self, call: HeldCall, targets: list[_Target]) -> None:
        view, name, first = self._view, call.syscall.name, targets[0]
        if first.by_descriptor and len(targets) == 1:
            # An overlay copies the file automatically. Without one, the descriptor may refer to the real file.
            if isinstance(view, UnionView) and not is_within(first.unresolved, view.root):
                self._refuse_unless_real(first.path, "it was changed through a descriptor that was opened for reading")
            call.resume()
            return
        if name == "bind" and isinstance(view, UnionView):
            self._refuse_unless_real(first.path, _CALLER_ONLY[name])
        places = [self._prepare(target) for target in targets]
        areas = [target.path for target in targets if target.path in self._policy.areas and target.action != "read"]
        try:
            if name.startswith("rename"):
                self._rename(call, *places)
            elif name.startswith("link"):
                _link(call, *places)
            elif not (areas and first.action != "enter") and self._kernel_reaches(first, places[0], name):
                call.resume()
            elif name in _CALLER_ONLY:
                self._leave_to_caller(call, first, places[0])
            else:
                self._run_for_caller(call, first, places[0])
        finally:
            for area in areas:
                view.show_area(area)

    def _prepare(self, target: _Target) -> str:
        """Prepare the path for its action, and return the place (see `view.py`) on which the call must act."""
        view, action, path = self._view, target.action, target.path
        if action == "read" or (action == "enter" and isinstance(view, UnionView)):
            return view.locate(path)
        if self._policy.is_real(path):
            self._prepare_real(action, path)
        elif action != "create" or not os.path.lexists(view.locate(path)):
            with self._journal.redirecting(action, path):
                view.make_private(action, path)
            if action not in ("write", "truncate") or not _is_pipe_or_device(view.locate(path)):
                return view.root + path
        return view.locate(path)

    def _prepare_real(self, action: Action, path: str) -> None:
        self._journal.record_real_write(action, path)
        area = self._policy.area_of(path)
        if area is None or action == "enter":
            return
        if area == path and action in ("unlink", "rmdir"):
            self._view.hide_area(area)
            return
        if area == path:  # the program may have made the folders above it in its view
            os.makedirs(os.path.dirname(area), exist_ok=True)
        self._view.show_area(area)

    def _kernel_reaches(self, target: _Target, place: str, name: str) -> bool:
        """Whether the kernel would act on the right place if it ran the call unchanged."""
        if isinstance(self._view, OverlayView):
            is_stale = self._view.has_late_mounts and is_within(target.unresolved, self._view.root)
            return not is_stale or name in _CALLER_ONLY
        if place.startswith("/proc/") and target.unresolved.startswith("/proc/"):
            return True
        # The supervisor makes every call inside the view itself, so that it can track `UnionView`'s stand-in files.
        return not is_within(place, self._view.root) and place == target.unresolved.replace("/./", "/")

    def _leave_to_caller(self, call: HeldCall, target: _Target, place: str) -> None:
        name = call.syscall.name
        os.stat(os.path.dirname(place) if name == "bind" else place)
        found = os.path.realpath(target.unresolved)
        # Any folder with the right path will do for `chdir`, since the supervisor resolves relative paths.
        if found == place or (name == "chdir" and os.path.isdir(found) and self._view.path_of(found) == target.path):
            call.resume()
        elif name != "chdir" or not call.resume_in(place):
            self._journal.refuse(target.path, _CALLER_ONLY[name])

    def _run_for_caller(self, call: HeldCall, target: _Target, place: str) -> None:
        view, syscall = self._view, call.syscall
        if target.unresolved.endswith("/") and not syscall.name.startswith("mkdir"):
            place += "/"
        if syscall.open_flags is None and syscall.name != "creat":
            result = _call_on(call, place)
            if isinstance(view, UnionView) and target.action in ("unlink", "rmdir"):
                view.forget(target.path)
            call.succeed(result)
            return
        if isinstance(view, UnionView) and is_within(place, view.root):
            view.complete(target.path)
        if os.path.exists(place) and stat.S_ISFIFO(os.stat(place).st_mode):  # blocks until the FIFO's other end opens
            threading.Thread(target=_open, args=[call, place], daemon=True).start()
        else:
            _open(call, place)

    def _rename(self, call: HeldCall, source: str, target: str) -> None:
        flags = call.arguments[4] & 0xFFFFFFFF if call.syscall.name == "renameat2" else 0
        if flags not in (0, _RENAME_NOREPLACE):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))  # as from a file system that lacks the feature
        if flags and os.path.lexists(target):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        try:
            self._view.rename(source, target)
        except Refused as why:
            self._journal.refuse(self._view.path_of(source), str(why))
        call.succeed()

    def _answer_getcwd(self, call: HeldCall) -> None:
        if not is_within(place := call.base_path(), self._view.root):
            call.resume()
        elif len(path := os.fsencode(self._view.path_of(place)) + b"\0") > call.arguments[1]:
            call.fail(errno.ERANGE)
        else:
            call.write(0, path)
            call.succeed(len(path))

    def _refuse_unless_real(self, path: str, reason: str) -> None:
        if not self._policy.is_real(path):
            self._journal.refuse(path, reason)


def _action(call: HeldCall, argument: PathArgument) -> Action:
    syscall = call.syscall
    if syscall.open_flags is not None:
        return open_action(call.arguments[syscall.open_flags])
    return "rmdir" if syscall.name == "unlinkat" and call.arguments[2] & _AT_REMOVEDIR else argument.action


def _is_pipe_or_device(place: str) -> bool:
    return os.path.exists(place) and not os.path.isfile(place) and not os.path.isdir(place)


def _call_on(call: HeldCall, place: str) -> int:
    """Make the same system call in this process, with the place as its path."""
    arguments: list[object] = [ctypes.c_ulong(value) for value in call.arguments]
    arguments[call.syscall.paths[0].path or 0] = os.fsencode(place)
    outputs = []
    for buffer in call.syscall.buffers:
        if call.arguments[buffer.position]:
            size = buffer.size if buffer.size_at is None else min(call.arguments[buffer.size_at], _MAX_BUFFER_BYTES)
            memory = ctypes.create_string_buffer(b"" if buffer.is_output else call.read(buffer.position, size), size)
            arguments[buffer.position] = memory
            outputs += [(buffer, memory)] if buffer.is_output else []
    if call.syscall.name.startswith("mk"):
        os.umask(call.umask())
    result = call_libc("syscall", call.number, *arguments)
    for buffer, memory in outputs:
        call.write(buffer.position, memory.raw if buffer.size_at is None else memory.raw[:result])
    return result


def _open(call: HeldCall, place: str) -> None:
    position = call.syscall.open_flags
    flags, mode = (os.O_CREAT | os.O_WRONLY | os.O_TRUNC, call.arguments[1])
    if position is not None:
        flags, mode = call.arguments[position] & 0x7FFFFFFF, call.arguments[position + 1]
    try:
        if flags & os.O_CREAT:
            os.umask(call.umask())
        descriptor = os.open(place, flags & ~os.O_PATH, mode & 0o7777)  # an O_PATH descriptor cannot be handed over
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            call.succeed_with_file(descriptor, close_on_exec=bool(flags & os.O_CLOEXEC))
    except OSError as error:
        call.fail(error.errno or errno.EACCES)


def _link(call: HeldCall, source: str, target: str) -> None:
    """Make a hard link. Between two mounts of the view, which may really be one disk, make a copy instead."""
    try:
        # A source under /proc is the descriptor of a file that has no name yet.
        flags = _AT_SYMLINK_FOLLOW if source.startswith("/proc/") else 0
        call_libc("linkat", AT_FDCWD, os.fsencode(source), AT_FDCWD, os.fsencode(target), flags)
    except OSError as error:
        if error.errno != errno.EXDEV or not os.path.isfile(source):
            raise
        copy_file(source, target)
    call.succeed()
