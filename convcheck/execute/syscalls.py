"""Linux's system calls that change a file by its path, or that decide where later paths start."""

from __future__ import annotations

import platform
from typing import NamedTuple

from convcheck.observe.view import Action


class PathArgument(NamedTuple):
    action: Action
    path: int
    """Its position among the call's arguments."""
    folder: int | None = None
    """The position of the descriptor at which a relative path starts."""


class Syscall(NamedTuple):
    name: str
    x86_64: int
    aarch64: int | None
    paths: list[PathArgument]
    flags: int | None = None
    """The position of `open`'s flags, which then decide the action."""


def _plain(action: Action) -> list[PathArgument]:
    return [PathArgument(action, 0)]


def _at(action: Action) -> list[PathArgument]:
    return [PathArgument(action, 1, 0)]


_ALL = [
    Syscall("open", 2, None, _plain("write"), flags=1),
    Syscall("openat", 257, 56, _at("write"), flags=2),
    Syscall("openat2", 437, 437, _at("write")),
    Syscall("creat", 85, None, _plain("truncate")),
    Syscall("truncate", 76, 45, _plain("write")),
    Syscall("unlink", 87, None, _plain("unlink")),
    Syscall("unlinkat", 263, 35, _at("unlink")),
    Syscall("rmdir", 84, None, _plain("rmdir")),
    Syscall("rename", 82, None, [PathArgument("unlink", 0), PathArgument("unlink", 1)]),
    Syscall("renameat", 264, 38, [PathArgument("unlink", 1, 0), PathArgument("unlink", 3, 2)]),
    Syscall("renameat2", 316, 276, [PathArgument("unlink", 1, 0), PathArgument("unlink", 3, 2)]),
    Syscall("mkdir", 83, None, _plain("create")),
    Syscall("mkdirat", 258, 34, _at("create")),
    Syscall("mknod", 133, None, _plain("create")),
    Syscall("mknodat", 259, 33, _at("create")),
    # A second name for a real file would be a way to write to it.
    Syscall("link", 86, None, [PathArgument("touch", 0), PathArgument("create", 1)]),
    Syscall("linkat", 265, 37, [PathArgument("touch", 1, 0), PathArgument("create", 3, 2)]),
    Syscall("symlink", 88, None, [PathArgument("create", 1)]),
    Syscall("symlinkat", 266, 36, [PathArgument("create", 2, 1)]),
    Syscall("chmod", 90, None, _plain("touch")),
    Syscall("fchmodat", 268, 53, _at("touch")),
    Syscall("fchmodat2", 452, 452, _at("touch")),
    Syscall("chown", 92, None, _plain("touch")),
    Syscall("lchown", 94, None, _plain("touch")),
    Syscall("fchownat", 260, 54, _at("touch")),
    Syscall("utime", 132, None, _plain("touch")),
    Syscall("utimes", 235, None, _plain("touch")),
    Syscall("futimesat", 261, None, _at("touch")),
    Syscall("utimensat", 280, 88, _at("touch")),
    Syscall("setxattr", 188, 5, _plain("touch")),
    Syscall("lsetxattr", 189, 6, _plain("touch")),
    Syscall("removexattr", 197, 14, _plain("touch")),
    Syscall("lremovexattr", 198, 15, _plain("touch")),
    Syscall("chdir", 80, 49, _plain("enter")),
    Syscall("readlink", 89, None, _plain("peek")),
    Syscall("readlinkat", 267, 78, _at("peek")),
]

MACHINE = platform.machine()
BY_NUMBER: dict[int, Syscall] = {number: call for call in _ALL if (number := getattr(call, MACHINE, None)) is not None}
"""Empty on any other kind of processor."""
