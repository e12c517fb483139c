"""What a watched process does before it imports torch: answer for a hang, and account for the files it writes."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from convcheck.trace import writer
from convcheck.trace.watch import MIRROR_VARIABLE, RUN_VARIABLE, SCRATCH_VARIABLE

_seen: set[tuple[str, str]] = set()
_ignored: list[str] = []


def prepare() -> None:
    random.seed(int(os.environ.get("RANK", "0")))  # for draws made before torch is imported
    # convcheck sends this signal at a time-out, so that the log ends with where each thread was.
    faulthandler.register(signal.SIGUSR1, file=2, all_threads=True)
    caches = [os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton")]
    own = [os.environ[RUN_VARIABLE], os.environ.get(SCRATCH_VARIABLE), os.environ.get("TORCHINDUCTOR_CACHE_DIR")]
    with contextlib.suppress(OSError):
        own.append(tempfile.gettempdir())
    _ignored.extend(os.path.realpath(path) + os.sep for path in ["/dev", "/proc", "/sys", *caches, *own] if path)
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        writing(args[0])
    elif event == "os.rename":
        _record("wrote", args[1])


def writing(file: Any) -> None:
    """Call before a write. A link in the run's private working folder becomes a copy, which spares the original."""
    if not isinstance(file, (str, bytes, os.PathLike)):
        return
    path = os.path.abspath(os.fsdecode(file))
    private = os.environ.get(MIRROR_VARIABLE)
    if private and os.path.islink(path) and os.path.realpath(os.path.dirname(path)).startswith(private):
        original = os.path.realpath(path)
        if os.path.isfile(original):
            os.unlink(path)
            shutil.copyfile(original, path)
    _record("wrote", path)


def loading(file: Any) -> None:
    _record("loaded", file)


def _record(action: str, file: Any) -> None:
    if not isinstance(file, (str, bytes, os.PathLike)):
        return
    path = os.path.realpath(os.fsdecode(file))
    if (
        (action, path) in _seen
        or len(_seen) > 200
        or "__pycache__" in path
        or (path + os.sep).startswith(tuple(_ignored))
    ):
        return
    _seen.add((action, path))
    writer.append(Path(os.environ[RUN_VARIABLE]) / "files.jsonl", action, path=path)
