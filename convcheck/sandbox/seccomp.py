"""Makes the kernel pause a process's file calls until the supervisor answers them (seccomp_unotify(2), Linux 5.9).

This needs no privileges, and it applies to C code and child processes too. `forbid_side_effects` uses the
same filter to refuse those calls outright.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from convcheck.sandbox.linux import AT_FDCWD, PR_SET_NO_NEW_PRIVS, call_libc, prctl, start_trial
from convcheck.sandbox.syscalls import BY_NUMBER, MACHINE, PATH_MAX, UNSUPPORTED, PathArgument, Syscall

_SECCOMP_CALL = {"x86_64": 317, "aarch64": 277}
_TKILL_CALL = {"x86_64": 200, "aarch64": 130}
_SOCKET_CALL, _KILL_CALL = {"x86_64": 41, "aarch64": 198}, {"x86_64": 62, "aarch64": 129}
_ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE, _WAKE_ON_THIS_CORE = 1, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_EMPTY_PATH = 0x1000
_Filter = list[tuple[int, int, int, int]]
"""A classic BPF program. Each line is an operation, the jumps if true and if false, and an operand."""


class HeldCall(NamedTuple):
    """A paused system call. It is answered by `resume`, `succeed`, `succeed_with_file` or `fail`."""

    listener: int
    ticket: int
    thread: int
    number: int
    arguments: list[int]

    @property
    def syscall(self) -> Syscall:
        return BY_NUMBER[self.number]

    def read(self, position: int, size: int) -> bytes:
        """Read the caller's memory at the address that an argument holds."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.arguments[position])

    def write(self, position: int, content: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "wb", buffering=0) as memory:
            os.pwrite(memory.fileno(), content, self.arguments[position])

    def name(self, argument: PathArgument) -> str | None:
        """Return a path argument as the caller wrote it: "" for a call on a descriptor, None for a network address."""
        if argument.path is None or not self.arguments[argument.path]:
            return ""
        text = self.read(argument.path, PATH_MAX)
        if self.syscall.name == "bind":
            if struct.unpack_from("H", text)[0] != socket.AF_UNIX or not text[2]:
                return None
            text = text[2 : self.arguments[2]]
        return os.fsdecode(text.partition(b"\0")[0])

    def base_path(self, position: int | None = None) -> str:
        """Return the path of the descriptor in that argument, or else of the caller's working folder."""
        descriptor = AT_FDCWD if position is None else ctypes.c_int(self.arguments[position]).value
        link = f"/proc/{self.thread}/" + ("cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}")
        target = os.readlink(link)
        return target if os.path.isabs(target) and not target.endswith(" (deleted)") else link

    def umask(self) -> int:
        return int(re.findall(rb"Umask:\s*(\d+)", Path(f"/proc/{self.thread}/status").read_bytes())[0], 8)

    def resume(self) -> None:
        """Let the kernel run the call as it is."""
        self._send(0, 0, _CONTINUE)

    def resume_in(self, folder: str) -> bool:
        """Make a `chdir` enter a different folder from the one it names. Return False if that cannot be done.

        The kernel offers no way to change an argument, so the caller's string is overwritten while the call runs. A
        SIGSTOP holds the caller until the string is restored. Before Linux 5.19 that signal would cancel the call.
        """
        descriptor = os.open(folder, os.O_PATH)
        try:
            alias = f"/proc/{os.getpid()}/fd/{descriptor}\0".encode()
            original = self.read(0, len(alias))
            if b"\0" in original[:-1] or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 19):
                return False
            self.write(0, alias)
            call_libc("syscall", _TKILL_CALL[MACHINE], self.thread, signal.SIGSTOP)
            self.resume()
            while Path(f"/proc/{self.thread}/stat").read_bytes().rpartition(b")")[2].split()[0] not in b"TtZ":
                time.sleep(0.001)
            self.write(0, original)
            os.kill(self.thread, signal.SIGCONT)
            return True
        finally:
            os.close(descriptor)

    def succeed(self, value: int = 0) -> None:
        self._send(value, 0, 0)

    def succeed_with_file(self, descriptor: int, close_on_exec: bool) -> None:
        request = struct.pack("QIIII", self.ticket, 0, descriptor, 0, os.O_CLOEXEC if close_on_exec else 0)
        self.succeed(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(request)))

    def fail(self, error: int) -> None:
        self._send(0, -error, 0)

    def _send(self, value: int, error: int, flags: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # the caller has been killed meanwhile
            fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self.ticket, value, error, flags))


def works() -> bool:
    """Try interception in a fork.

    Interception fails under gVisor, under another seccomp supervisor, and if a child's memory cannot be read.
    """
    if sys.platform != "linux" or not BY_NUMBER:
        return False

    def trial() -> None:
        hold_calls(theirs, reads=False)
        os.fstat(os.open(os.devnull, os.O_WRONLY))

    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            pid = start_trial(trial)
        listener, seen = receive_listener(ours), None
    if listener is not None:
        with contextlib.suppress(OSError):
            if select.select([listener], [], [])[0] and (call := next_call(listener)):
                seen = call.name(call.syscall.paths[0])
                call.succeed_with_file(listener, close_on_exec=True)
                call = None
        # The call is unanswered, and the fork would wait forever if it still holds the listener.
        if seen is None or call:
            os.kill(pid, signal.SIGKILL)
        os.close(listener)
    return os.waitpid(pid, 0)[1] == 0 and seen == os.devnull


def hold_calls(supervisor: socket.socket, reads: bool) -> None:
    """Start intercepting the calls of this process and its descendants, and send the supervisor the listener."""
    code = _build_filter(reads, _NOTIFY, UNSUPPORTED.values() if reads else ())
    try:
        listener = _install(code, _NEW_LISTENER | _WAIT_KILLABLE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        listener = _install(code, _NEW_LISTENER)  # before Linux 5.19
    # socket.send_fds would import `array`, and the supervisor cannot answer that import's calls yet.
    supervisor.sendmsg([b"l"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
    os.close(listener)


def forbid_side_effects() -> None:
    """From now on, refuse this thread and its descendants any call that changes a path, opens a socket or signals."""
    if sys.platform != "linux" or not BY_NUMBER:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    refused = [*UNSUPPORTED.values(), _SOCKET_CALL[MACHINE], _KILL_CALL[MACHINE]]
    _install(_build_filter(False, _FAIL | errno.EACCES, refused), 0)


def _install(code: _Filter, flags: int) -> int:
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    # Without _SPEC_ALLOW, older kernels slow the process down with Spectre mitigations.
    return call_libc("syscall", _SECCOMP_CALL[MACHINE], _SET_MODE_FILTER, flags | _SPEC_ALLOW, program)


def receive_listener(child: socket.socket) -> int | None:
    listener: int | None = next(iter(socket.recv_fds(child, 1, 1)[1]), None)
    if listener is not None:
        with contextlib.suppress(OSError):  # from Linux 6.6 on, this makes each held call several times cheaper
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CORE)
    return listener


def next_call(listener: int) -> HeldCall | None:
    """Return the next paused call, or None if its caller has been killed meanwhile."""
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):
        return None
    ticket, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
    return HeldCall(listener, ticket, thread, number, arguments)


def _build_filter(reads: bool, answer: int, missing: Iterable[int]) -> _Filter:
    """Return a filter that gives this answer to file calls, and fails the `missing` calls as an old kernel would."""
    allow, catch = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, answer)
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE[MACHINE]), allow, (_LOAD, 0, 0, 0)]
    for number, call in BY_NUMBER.items():
        if call.only_reads and not reads:
            continue
        body = [catch]
        if call.open_flags is not None and not reads:
            body = [(_LOAD, 0, 0, 16 + 8 * call.open_flags), (_IF_ANY_BIT, 0, 1, _WRITING_FLAGS), catch, allow]
        elif call.name in ("newfstatat", "statx"):  # with AT_EMPTY_PATH these are glibc's fstat, which has no path
            at_flags = 3 if call.name == "newfstatat" else 2
            body = [(_LOAD, 0, 0, 16 + 8 * at_flags), (_IF_ANY_BIT, 0, 1, _AT_EMPTY_PATH), allow, catch]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    for number in missing:
        code += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    return [*code, allow]
