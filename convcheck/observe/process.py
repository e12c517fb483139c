"""What a watched process sets up before it imports torch, and how it ends once it has taken its steps."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import inspect
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, NoReturn

from convcheck.sandbox.audit import PythonGuard
from convcheck.sandbox.importing import after_import
from convcheck.sandbox.mailbox import Mailbox
from convcheck.sandbox.policy import SANDBOX_VARIABLE, Policy, cache_home
from convcheck.sandbox.uploads import block_hub_pushes

_REPORTS_PLACE_EVERY = 5.0
_WAITS_FOR_RANKS, _WAITS_FOR_KEEPER = 30.0, 5.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__))

_files: PythonGuard | None = None


def prepare() -> None:
    global _files
    random.seed(int(os.environ.get("RANK", "0")))  # for draws made before torch is imported
    sys.meta_path.insert(1, imports)  # behind the one that waits for torch
    patch_libraries()
    # convcheck sends this signal at a time-out, so that the log ends with where each thread was.
    faulthandler.register(signal.SIGUSR1, file=2, all_threads=True)
    if scratch := os.environ.get(SANDBOX_VARIABLE):
        _files = PythonGuard(Policy.load(scratch))
        _files.install()
        _place_bytecode()
        # Not through `threading`, where the program would find it.
        _thread.start_new_thread(_report_place, (Mailbox(scratch), _thread.get_ident()))


def patch_libraries() -> None:
    """Call this before they are imported."""
    block_hub_pushes()
    after_import("safetensors", _announce_writes)


def _announce_writes(safetensors: Any) -> None:
    serialize = safetensors.serialize_file

    def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        writing(filename)
        return serialize(tensors, filename, *args, **kwargs)

    safetensors.serialize_file = serialize_file


def writing(file: Any) -> None:
    """Call this before native code writes a file anew, out of sight of Python's audit hooks."""
    if _files:
        _files.writing(file)


def loading(file: Any) -> None:
    if _files:
        _files.loading(file)


def end(rank: int, world: int) -> NoReturn:
    """Ends the run without the program's closing code, which might publish a model that has had only a few steps.

    An exit would wake a launcher or a shell script, and fail the other ranks. So the keeper kills them all together.
    """
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the program may have replaced or closed it
                stream.flush()
        if scratch := os.environ.get(SANDBOX_VARIABLE):
            mailbox = Mailbox(scratch)
            mailbox.stopped(rank).touch()
            _wait(lambda: all(mailbox.stopped(other).exists() for other in range(world)), _WAITS_FOR_RANKS)
            mailbox.ended.touch()
            time.sleep(_WAITS_FOR_KEEPER)  # on another machine there is none
    finally:
        os._exit(0)


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _place_bytecode() -> None:
    """It would be discarded with the view. Where torch was installed without any, it goes to convcheck's cache."""
    torch = None if "torch" in sys.modules else PathFinder.find_spec("torch")
    if torch and torch.cached and not os.path.exists(torch.cached):
        sys.pycache_prefix = f"{cache_home(os.environ)}/convcheck/bytecode"
    else:
        sys.dont_write_bytecode = True


def _report_place(mailbox: Mailbox, main_thread: int) -> None:
    """Lets convcheck say what a program is waiting for if it is slow to take its first step."""
    for _ in range(6):
        time.sleep(_REPORTS_PLACE_EVERY)
        with contextlib.suppress(OSError, KeyError, IndexError):
            stack = [(x.f_code, line) for x, line in traceback.walk_stack(sys._current_frames()[main_thread])]
            stack = [x for x in stack if not x[0].co_filename.startswith((_PACKAGE, "<"))]
            own = [x for x in stack if "-packages/" not in x[0].co_filename and "/lib/python3" not in x[0].co_filename]
            (code, line), innermost = own[0], stack[0][0]
            place = f"{os.path.relpath(code.co_filename)}:{line}"
            if innermost is not code:
                library = innermost.co_filename.rpartition("-packages/")[2].rpartition("/lib/")[2]
                is_import = innermost.co_name == "<module>"
                place += f", importing {library}" if is_import else f", in {innermost.co_name}() of {library}"
            mailbox.place(os.getpid()).write_text(place, encoding="utf-8", errors="replace")


_LARGE = 5
"""Modules that an import must bring with it to be worth naming."""
_ALWAYS_PRELOADED = ("torch", "torch._dynamo", "convcheck")


def _is_installed(file: str | None) -> bool:
    return "site-packages" in (file or "") or "dist-packages" in (file or "")


def _a_library_is_loading() -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "<module>" and _is_installed(code.co_filename) and frame.f_globals["__name__"] != "__main__":
            return True
    return False


class Imports:
    """A finder that finds nothing. It sees lazy imports too, which are most of what transformers costs."""

    def __init__(self) -> None:
        self._sizes: Counter[str] = Counter()
        self._outermost = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if not _a_library_is_loading():
            self._outermost = name
        self._sizes[self._outermost] += 1

    def large(self) -> list[str]:
        names = (name for name, size in self._sizes.items() if size >= _LARGE and not name.startswith("convcheck."))
        installed = (name for name in names if _is_installed(getattr(sys.modules.get(name), "__file__", None)))
        return [name for name in installed if name not in _ALWAYS_PRELOADED]


imports = Imports()
