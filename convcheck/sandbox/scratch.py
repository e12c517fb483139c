"""A run's scratch folder, which holds its view, its TMPDIR and its mailbox, and is removed when the run ends."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from convcheck.sandbox.linux import list_mounts
from convcheck.sandbox.policy import is_within

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class Mailbox(NamedTuple):
    """The files through which a run's processes report to the supervisor and to convcheck."""

    scratch: str

    @property
    def folder(self) -> Path:
        return Path(self.scratch, "mailbox")

    @property
    def journal(self) -> Path:
        return self.folder / "files.jsonl"

    @property
    def ended(self) -> Path:
        """A run that has taken all its steps creates this file to ask the supervisor to kill it."""
        return self.folder / "ended"

    def stopped(self, rank: int) -> Path:
        """A rank creates this file when it has taken all its steps."""
        return self.folder / f"stopped-{rank}"

    def port(self, number: int) -> Path:
        """A symbolic link whose target is the port that the run uses where the program asks for this one."""
        return self.folder / f"port-{number}"

    def place(self, pid: int | str) -> Path:
        """A process writes its current source line to this file, so that a slow start can be explained."""
        return self.folder / f"waiting-{pid}"


def make_scratch(parent: Path, reuse_name: bool) -> Path:
    """Create an empty scratch folder. With `reuse_name`, runs that follow each other get the same path."""
    if not reuse_name:
        return Path(tempfile.mkdtemp(prefix="convcheck-", dir=parent))
    for number in itertools.count():  # another convcheck may be using the first name
        with contextlib.suppress(FileExistsError):
            (scratch := parent / f"convcheck-{number}").mkdir(0o700)
            break
    return scratch


def remove_scratch(scratch: Path) -> None:
    """Remove a scratch folder, including subfolders without permissions, such as the one that an overlay leaves."""
    if os.path.exists("/proc/self/mounts") and any(is_within(point, str(scratch)) for point in list_mounts()):
        return  # real folders are still mounted inside it, so convcheck removes it later, from outside this namespace
    for folder, inside, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in inside):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)


def describe_full_scratch_disk(folder: Path | str) -> str:
    return f"The scratch disk is full ({folder}). Free some space there, or point TMPDIR at another disk."


def describe_full_output_disk(folder: Path | str) -> str:
    return f"The output disk is full ({folder}). Free some space there, or point --out at another disk."
