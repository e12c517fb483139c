"""Linux's system calls that take a path, and what each does to it."""

from __future__ import annotations

import platform
from typing import NamedTuple

from convcheck.sandbox.view import Action

MACHINE = platform.machine()
PATH_MAX = 4096
_STAT_BYTES = 144 if MACHINE == "x86_64" else 128


class PathArgument(NamedTuple):
    action: Action
    path: int | None
    """The position of the path among the call's arguments, or None for a call on a descriptor."""
    folder: int | None = None
    """The position of the descriptor at which a relative path starts."""
    follows: bool = True
    """Whether a link at the end of the path is followed."""
    at_flags: int | None = None
    """The position of the flags that can reverse `follows`."""


class Buffer(NamedTuple):
    """Memory other than a path that an argument points to."""

    position: int
    size: int = PATH_MAX
    size_at: int | None = None
    """The position of the argument that gives its size."""
    is_output: bool = False


class Syscall(NamedTuple):
    name: str
    x86_64: int
    aarch64: int | None
    paths: list[PathArgument]
    buffers: tuple[Buffer, ...] = ()
    open_flags: int | None = None
    """The position of `open`'s flags, which then decide the action."""

    @property
    def only_reads(self) -> bool:
        return all(path.action == "read" for path in self.paths)


def _plain(action: Action, follows: bool = True) -> list[PathArgument]:
    return [PathArgument(action, 0, None, follows)]


def _at(action: Action, follows: bool = True, at_flags: int | None = None) -> list[PathArgument]:
    return [PathArgument(action, 1, 0, follows, at_flags)]


def _output(position: int, size: int = 0, size_at: int | None = None) -> Buffer:
    return Buffer(position, size, size_at, is_output=True)


_DESCRIPTOR = [PathArgument("touch", None, 0)]
_ATTRIBUTE = (Buffer(1), Buffer(2, size_at=3))
_ALL = [
    Syscall("open", 2, None, _plain("write"), open_flags=1),
    Syscall("openat", 257, 56, _at("write"), open_flags=2),
    Syscall("creat", 85, None, _plain("truncate")),
    Syscall("truncate", 76, 45, _plain("write")),
    Syscall("unlink", 87, None, _plain("unlink", False)),
    Syscall("unlinkat", 263, 35, _at("unlink", False)),
    Syscall("rmdir", 84, None, _plain("rmdir", False)),
    Syscall("rename", 82, None, [*_plain("unlink", False), PathArgument("unlink", 1, None, False)]),
    Syscall("renameat", 264, 38, [*_at("unlink", False), PathArgument("unlink", 3, 2, False)]),
    Syscall("renameat2", 316, 276, [*_at("unlink", False), PathArgument("unlink", 3, 2, False)]),
    Syscall("mkdir", 83, None, _plain("create", False)),
    Syscall("mkdirat", 258, 34, _at("create", False)),
    Syscall("mknod", 133, None, _plain("create", False)),
    Syscall("mknodat", 259, 33, _at("create", False)),
    # A hard link to a real file would be a way to write to it.
    Syscall("link", 86, None, [*_plain("touch", False), PathArgument("create", 1, None, False)]),
    Syscall("linkat", 265, 37, [*_at("touch", False, at_flags=4), PathArgument("create", 3, 2, False)]),
    Syscall("symlink", 88, None, [PathArgument("create", 1, None, False)], (Buffer(0),)),
    Syscall("symlinkat", 266, 36, [PathArgument("create", 2, 1, False)], (Buffer(0),)),
    Syscall("bind", 49, 200, [PathArgument("create", 1, None, False)]),
    Syscall("chmod", 90, None, _plain("touch")),
    Syscall("fchmod", 91, 52, _DESCRIPTOR),
    Syscall("fchmodat", 268, 53, _at("touch")),
    Syscall("fchmodat2", 452, 452, _at("touch", at_flags=3)),
    Syscall("chown", 92, None, _plain("touch")),
    Syscall("fchown", 93, 55, _DESCRIPTOR),
    Syscall("lchown", 94, None, _plain("touch", False)),
    Syscall("fchownat", 260, 54, _at("touch", at_flags=4)),
    Syscall("utime", 132, None, _plain("touch"), (Buffer(1, 16),)),
    Syscall("utimes", 235, None, _plain("touch"), (Buffer(1, 32),)),
    Syscall("futimesat", 261, None, _at("touch"), (Buffer(2, 32),)),
    Syscall("utimensat", 280, 88, _at("touch", at_flags=3), (Buffer(2, 32),)),
    Syscall("setxattr", 188, 5, _plain("touch"), _ATTRIBUTE),
    Syscall("lsetxattr", 189, 6, _plain("touch", False), _ATTRIBUTE),
    Syscall("fsetxattr", 190, 7, _DESCRIPTOR),
    Syscall("removexattr", 197, 14, _plain("touch"), (Buffer(1),)),
    Syscall("lremovexattr", 198, 15, _plain("touch", False), (Buffer(1),)),
    Syscall("fremovexattr", 199, 16, _DESCRIPTOR),
    Syscall("chdir", 80, 49, _plain("enter")),
    Syscall("getcwd", 79, 17, []),
    Syscall("execve", 59, 221, _plain("read")),
    Syscall("stat", 4, None, _plain("read"), (_output(1, _STAT_BYTES),)),
    Syscall("lstat", 6, None, _plain("read", False), (_output(1, _STAT_BYTES),)),
    Syscall("newfstatat", 262, 79, _at("read", at_flags=3), (_output(2, _STAT_BYTES),)),
    Syscall("statx", 332, 291, _at("read", at_flags=2), (_output(4, 256),)),
    Syscall("statfs", 137, 43, _plain("read"), (_output(1, 120),)),
    Syscall("access", 21, None, _plain("read")),
    Syscall("faccessat", 269, 48, _at("read")),
    Syscall("faccessat2", 439, 439, _at("read", at_flags=3)),
    Syscall("readlink", 89, None, _plain("read", False), (_output(1, size_at=2),)),
    Syscall("readlinkat", 267, 78, _at("read", False), (_output(2, size_at=3),)),
    Syscall("getxattr", 191, 8, _plain("read"), (Buffer(1), _output(2, size_at=3))),
    Syscall("lgetxattr", 192, 9, _plain("read", False), (Buffer(1), _output(2, size_at=3))),
    Syscall("listxattr", 194, 11, _plain("read"), (_output(1, size_at=2),)),
    Syscall("llistxattr", 195, 12, _plain("read", False), (_output(1, size_at=2),)),
]

BY_NUMBER: dict[int, Syscall] = {number: call for call in _ALL if (number := getattr(call, MACHINE, None)) is not None}
"""The calls by their number on this machine. The table is empty on processors other than x86-64 and arm64."""
UNSUPPORTED = {"io_uring_setup": 425, "openat2": 437, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}
"""Newer calls that can change a file. Where only interception guards the files, they fail as on an older kernel."""
