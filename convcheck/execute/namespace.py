"""A mount namespace for the keeper and its job, and overlay mounts in it. No other process sees them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from convcheck.execute import libc

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_SLAVE, _MNT_DETACH = 0x4000, 0x80000, 2
_CAPABILITY_VERSION = 0x20080522


def overlays_work(scratch: str) -> bool:
    """Containers forbid the namespace, AppArmor the mount, and NFS or another overlay cannot be an upper layer."""
    return sys.platform == "linux" and os.waitpid(libc.start_trial(lambda: _try_overlay(scratch)), 0)[1] == 0


def enter() -> None:
    uid, gid = os.geteuid(), os.getegid()
    # In a user namespace, root would lose its right to other users' files.
    libc.call("unshare", _CLONE_NEWNS if uid == 0 else _CLONE_NEWNS | _CLONE_NEWUSER)
    if uid != 0:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    libc.call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)  # an automounter's mounts still arrive


def drop_privileges() -> None:
    """Those that a user namespace grants. `exec` drops them, but a forked job never calls it."""
    if os.geteuid() != 0:
        libc.call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def mount_overlay(target: str, lower: str, layers: str) -> None:
    """`layers` holds the folders `upper` and `work`."""
    with contextlib.ExitStack() as stack:
        # Volatile: or each unmount would wait for the whole scratch disk to be synced.
        options = ["volatile", "redirect_dir=on,metacopy=on" if os.geteuid() == 0 else "userxattr"]
        for name, path in (("lowerdir", lower), ("upperdir", f"{layers}/upper"), ("workdir", f"{layers}/work")):
            descriptor = os.open(path, os.O_PATH)  # a name could hold a comma or a colon
            stack.callback(os.close, descriptor)
            options.append(f"{name}=/proc/self/fd/{descriptor}")
        libc.call("mount", b"overlay", os.fsencode(target), b"overlay", 0, ",".join(options).encode())


def unmount(target: str) -> None:
    libc.call("umount2", os.fsencode(target), _MNT_DETACH)


def mount_points() -> list[str]:
    fields = [line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    return [os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), x)) for x in fields]


def _try_overlay(scratch: str) -> None:
    enter()
    trial = tempfile.mkdtemp(dir=scratch)
    for name in ("lower/old/older", "upper", "work", "merged"):
        os.makedirs(f"{trial}/{name}")
    mount_overlay(f"{trial}/merged", f"{trial}/lower", trial)
    # This needs extended attributes, without which the mount itself succeeds.
    shutil.rmtree(f"{trial}/merged/old")
    os.mkdir(f"{trial}/merged/old")
