"""Wrappers for the Linux features that Python lacks: prctl, mount namespaces, overlay mounts and bind mounts."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)

AT_FDCWD = -100
"""In place of a folder's descriptor, this makes a path relative to the working folder."""
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE, _MNT_DETACH = 1, 0x20, 0x1000, 0x4000, 0x80000, 2
_CAPABILITY_VERSION = 0x20080522


def call_libc(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    result: int = getattr(_LIBC, function)(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    """Set an attribute of this process. Outside Linux this does nothing."""
    if sys.platform == "linux":
        call_libc("prctl", option, value, 0, 0, 0)


def start_trial(trial: Callable[[], object]) -> int:
    """Run `trial` in a fork, so that its irreversible changes do not affect this process. Return the fork's pid.

    The fork exits with 0 if `trial` raises nothing.
    """
    if pid := os.fork():
        return pid
    try:
        trial()
        os._exit(0)
    finally:
        os._exit(1)


def overlays_work(scratch: str) -> bool:
    """Try an overlay mount in a fork.

    The mount can fail in several ways: containers forbid the namespace, AppArmor forbids the mount, and neither NFS nor
    another overlay can hold the upper layer.
    """
    return sys.platform == "linux" and os.waitpid(start_trial(lambda: _try_overlay(scratch)), 0)[1] == 0


def enter_mount_namespace() -> None:
    """Move this process into a mount namespace of its own, so that only its children see what it mounts."""
    uid, gid = os.geteuid(), os.getegid()
    # In a user namespace, root would lose its right to other users' files.
    call_libc("unshare", _CLONE_NEWNS if uid == 0 else _CLONE_NEWNS | _CLONE_NEWUSER)
    if uid != 0:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    call_libc("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)  # as a slave, so that automounts still appear


def drop_privileges() -> None:
    """Drop the capabilities that a user namespace grants. `exec` would drop them, but a forked job never calls it."""
    if os.geteuid() != 0:
        call_libc("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def mount_overlay(target: str, lower: str, layers: str) -> None:
    """Mount an overlay of the folder `lower` at `target`. `layers` must hold the folders `upper` and `work`."""
    with contextlib.ExitStack() as stack:
        # Without `volatile`, each unmount would wait for the whole scratch disk to be synced.
        options = ["volatile", "redirect_dir=on,metacopy=on" if os.geteuid() == 0 else "userxattr"]
        for name, path in (("lowerdir", lower), ("upperdir", f"{layers}/upper"), ("workdir", f"{layers}/work")):
            descriptor = os.open(path, os.O_PATH)  # a name could hold a comma or a colon
            stack.callback(os.close, descriptor)
            options.append(f"{name}=/proc/self/fd/{descriptor}")
        call_libc("mount", b"overlay", os.fsencode(target), b"overlay", 0, ",".join(options).encode())


def bind_mount(source: str, target: str, read_only: bool = False) -> None:
    """Show `source` at `target`, together with the mounts below it. `read_only` does not apply to those mounts."""
    call_libc("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None)
    if read_only:
        try:
            call_libc("mount", None, os.fsencode(target), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY, None)
        except PermissionError:  # a user namespace may not drop these flags; statvfs and mount use the same bits
            locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            call_libc("mount", None, os.fsencode(target), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked, None)


def unmount(target: str) -> None:
    call_libc("umount2", os.fsencode(target), _MNT_DETACH)


def list_mounts() -> dict[str, str]:
    """Return the type of file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        found[os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point))] = kind.decode()
    return found


def list_socket_files() -> set[str]:
    """Return the Unix sockets on which this machine's servers listen, such as those of Slurm, sssd or Ray."""
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return {path for path in paths if os.access(path, os.W_OK) and Path(path).is_socket()}


def _try_overlay(scratch: str) -> None:
    enter_mount_namespace()
    for name in ("old/older", "layers/upper", "layers/work", "merged"):
        os.makedirs(f"{scratch}/{name}")
    # As in a real view, the upper layer lies inside the lower one, which older kernels forbid.
    mount_overlay(f"{scratch}/merged", scratch, f"{scratch}/layers")
    # Recreating a removed folder needs extended attributes. The mount alone would succeed without them.
    shutil.rmtree(f"{scratch}/merged/old")
    os.mkdir(f"{scratch}/merged/old")
    os.chroot(f"{scratch}/merged")
