"""What a call does to a path, and the file operations that every kind of view needs."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from typing import Literal

Action = Literal["read", "enter", "write", "truncate", "touch", "create", "unlink", "rmdir"]
""""enter" opens a folder or makes it the working one. "touch" changes a file's metadata, or gives it another name."""

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
CHANGES_A_FILE = ("write", "truncate", "touch")
MOST_LINKS = 40  # as in Linux


class Refused(Exception):
    """A write cannot be kept in the view. The argument says why, as a clause that can follow "because"."""


def open_action(flags: int) -> Action:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return "create"
    if flags & os.O_TRUNC:
        return "truncate"
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return "write"
    return "enter" if flags & os.O_DIRECTORY else "read"


def require_room(file: str, folder: str) -> None:
    """Refuses a copy of the file that would fill the folder's disk."""
    if (size := os.path.getsize(file)) > shutil.disk_usage(folder).free:
        raise Refused(f"it was opened for writing, and a private copy ({size / 2**20:,.0f} MiB) does not fit in TMPDIR")


def copy_file(real: str, private: str, content: bool = True) -> None:
    """Replaces `private` with a copy of `real` in one step, since other processes may be reading there."""
    draft = draft_beside(private)
    try:
        if content:
            require_room(real, os.path.dirname(private))
            shutil.copyfile(real, draft)
        else:
            os.close(os.open(draft, os.O_CREAT | os.O_WRONLY))
        status = os.stat(real)
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(draft, stat.S_IMODE(status.st_mode) | (stat.S_IWUSR if os.access(real, os.W_OK) else 0))
        os.replace(draft, private)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def draft_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".convcheck-{os.urandom(6).hex()}")


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def looks_like_folder(path: str) -> bool:
    """For a writable path that does not exist yet, where the guard cannot wait to see what the program makes of it."""
    return not os.path.splitext(path)[1]


def is_folder(path: str) -> bool:
    """False for a link to a folder."""
    return os.path.isdir(path) and not os.path.islink(path)
