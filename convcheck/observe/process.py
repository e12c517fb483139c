"""What a watched process does before it imports torch: answer for a hang, and account for its files and imports."""

from __future__ import annotations

import faulthandler
import os
import random
import signal
import sys
from typing import Any

from convcheck.observe.file_guard import FileGuard
from convcheck.observe.file_hooks import FileHooks
from convcheck.observe.imports import Imports
from convcheck.observe.view import View
from convcheck.trace.watch import INTERCEPTED_VARIABLE, VIEW_VARIABLE

_files: FileHooks | None = None
imports = Imports()


def prepare() -> None:
    global _files
    random.seed(int(os.environ.get("RANK", "0")))  # for draws made before torch is imported
    sys.meta_path.insert(1, imports)  # behind the one that waits for torch
    # convcheck sends this signal at a time-out, so that the log ends with where each thread was.
    faulthandler.register(signal.SIGUSR1, file=2, all_threads=True)
    if root := os.environ.get(VIEW_VARIABLE):
        _files = FileHooks(FileGuard(View(root), os.environ), intercepted=INTERCEPTED_VARIABLE in os.environ)
        _files.install()


def writing(file: Any) -> None:
    """Call before C++ writes a file anew."""
    if _files:
        _files.before("truncate", file)


def loading(file: Any) -> None:
    if _files:
        _files.loading(file)
