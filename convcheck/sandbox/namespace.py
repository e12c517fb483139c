"""A mount namespace for the keeper and its job, and the mounts in it. No other process sees them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import sys
from pathlib import Path

from convcheck.sandbox import libc

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE, _MNT_DETACH = 1, 0x20, 0x1000, 0x4000, 0x80000, 2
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


def bind(source: str, target: str, read_only: bool = False) -> None:
    """Shows `source` at `target`, with the mounts below it. `read_only` does not reach those."""
    libc.call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None)
    if read_only:
        try:
            libc.call("mount", None, os.fsencode(target), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY, None)
        except PermissionError:  # a user namespace may not drop these flags, which statvfs and mount number alike
            locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            libc.call("mount", None, os.fsencode(target), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked, None)


def unmount(target: str) -> None:
    libc.call("umount2", os.fsencode(target), _MNT_DETACH)


def mounts() -> dict[str, str]:
    """The type of file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        found[os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point))] = kind.decode()
    return found


def socket_files() -> set[str]:
    """The paths at which this machine's servers listen, such as those of Slurm, sssd or Ray."""
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return {path for path in paths if os.access(path, os.W_OK) and Path(path).is_socket()}


def _try_overlay(scratch: str) -> None:
    enter()
    for name in ("old/older", "layers/upper", "layers/work", "merged"):
        os.makedirs(f"{scratch}/{name}")
    # As in a real view, the upper layer lies inside the lower one, which older kernels forbid.
    mount_overlay(f"{scratch}/merged", scratch, f"{scratch}/layers")
    # This needs extended attributes, without which the mount itself succeeds.
    shutil.rmtree(f"{scratch}/merged/old")
    os.mkdir(f"{scratch}/merged/old")
    os.chroot(f"{scratch}/merged")
