"""Has the kernel hold a process's calls on files until the keeper has seen them (seccomp_unotify(2), Linux 5.5).

It needs no privilege, and it binds C code and child processes too. Calls that only read a file are not held.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
import sys
from dataclasses import dataclass

from convcheck.execute import libc
from convcheck.execute.syscalls import BY_NUMBER, MACHINE, PathArgument, Syscall

_SECCOMP_CALL = {"x86_64": 317, "aarch64": 277}
_ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _PR_SET_NO_NEW_PRIVS = 1, 38
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_HELD_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_DIRECTORY
_AT_FDCWD, _PATH_MAX = -100, 4096


@dataclass(frozen=True)
class HeldCall:
    listener: int
    ticket: int
    thread: int
    syscall: Syscall
    arguments: list[int]

    def read(self, position: int, size: int) -> bytes:
        """What an argument points to."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.arguments[position])

    def path(self, argument: PathArgument) -> tuple[str, str]:
        """The folder at which it starts, which is empty for an absolute path, and the path as the caller spelt it."""
        path = os.fsdecode(self.read(argument.path, _PATH_MAX).partition(b"\0")[0])
        if os.path.isabs(path):
            return "", path
        folder = _AT_FDCWD if argument.folder is None else ctypes.c_int(self.arguments[argument.folder]).value
        start = os.readlink(f"/proc/{self.thread}/" + ("cwd" if folder == _AT_FDCWD else f"fd/{folder}"))
        return os.path.join("/proc", start), path  # the link of a pipe or a socket is no absolute path

    def resume(self) -> None:
        self._send(0, _CONTINUE)

    def finish(self, error: int) -> None:
        """Ends the call without running it: with that errno, or with 0 as a success."""
        self._send(-error, 0)

    def _send(self, error: int, flags: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # the caller has been killed meanwhile
            fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self.ticket, 0, error, flags))


def works() -> bool:
    """Not under gVisor, under another such supervisor, or where no process may read its child's memory."""
    if sys.platform != "linux" or not BY_NUMBER:
        return False

    def trial() -> None:
        hold_calls(theirs)
        os.chdir("/")

    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            pid = libc.start_trial(trial)
        listener, seen = receive_listener(ours), None
    if listener is not None:
        with contextlib.suppress(OSError):
            if select.select([listener], [], [])[0] and (call := next_call(listener)):
                seen = call.path(call.syscall.paths[0])
                call.resume()
        os.close(listener)
    return os.waitpid(pid, 0)[1] == 0 and seen == ("", "/")


def hold_calls(keeper: socket.socket) -> None:
    """From now on, in this process and all that it starts. Sends the keeper the listener."""
    code = _filter()
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _NEW_LISTENER | _SPEC_ALLOW  # without the second, older kernels slow the process down against Spectre
    try:
        listener = libc.call("syscall", _SECCOMP_CALL[MACHINE], _SET_MODE_FILTER, flags | _WAIT_KILLABLE, program)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        listener = libc.call("syscall", _SECCOMP_CALL[MACHINE], _SET_MODE_FILTER, flags, program)  # before Linux 5.19
    socket.send_fds(keeper, [b"l"], [listener])
    os.close(listener)


def receive_listener(child: socket.socket) -> int | None:
    return next(iter(socket.recv_fds(child, 1, 1)[1]), None)


def next_call(listener: int) -> HeldCall | None:
    """None if the caller has been killed meanwhile."""
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):
        return None
    ticket, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
    return HeldCall(listener, ticket, thread, BY_NUMBER[number], arguments)


def _filter() -> list[tuple[int, int, int, int]]:
    """Classic BPF: the operation, the lines to skip if true and if false, and the operand."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE[MACHINE]), allow, (_LOAD, 0, 0, 0)]
    for number, call in BY_NUMBER.items():
        body = [notify]
        if call.flags is not None:
            body = [(_LOAD, 0, 0, 16 + 8 * call.flags), (_IF_ANY_BIT, 0, 1, _HELD_FLAGS), notify, allow]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*code, allow]
