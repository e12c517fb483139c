"""Prepares an observed process before it imports torch, and ends it once it has taken its steps."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from convcheck.core.frames import PACKAGE_FOLDER, is_library_file
from convcheck.observe import caches, garbage_collector, seeds
from convcheck.observe.launchers import keep_to_given_gpus, use_free_ports
from convcheck.observe.recording.imports import IMPORTS
from convcheck.sandbox.importing import after_import
from convcheck.sandbox.policy import SANDBOX_VARIABLE, Policy
from convcheck.sandbox.python_guard import PythonGuard
from convcheck.sandbox.scratch import Mailbox
from convcheck.sandbox.uploads import block_hub_pushes
from convcheck.trace.run_plan import STACKS_SIGNAL

_LINE_REPORTS, _SECONDS_BETWEEN_LINE_REPORTS = 6, 5.0
_SECONDS_FOR_OTHER_RANKS, _SECONDS_FOR_SUPERVISOR = 30.0, 5.0

_guard: PythonGuard | None = None


def prepare() -> None:
    """Seed the random generators, block uploads, and install the part of the file guard that runs in Python."""
    global _guard
    seeds.install()
    sys.meta_path.insert(1, IMPORTS)
    patch_libraries()
    keep_to_given_gpus()
    garbage_collector.skip_collections_in_large_imports()
    faulthandler.register(STACKS_SIGNAL, file=2, all_threads=True)
    if scratch := os.environ.get(SANDBOX_VARIABLE):
        policy = Policy.load(scratch)
        _guard = PythonGuard(policy)
        _guard.install()
        caches.install()
        if os.getppid() == policy.supervisor and not policy.writable:  # nothing can read this process's files later
            garbage_collector.skip_collections_at_exit()
        # A thread from `threading` would be visible to the program.
        _thread.start_new_thread(_report_running_line, (Mailbox(scratch), _thread.get_ident()))


def patch_libraries() -> None:
    """Arrange to patch the libraries that upload, write natively or open ports. Call this before they are imported."""
    block_hub_pushes()
    after_import("safetensors", _patch_safetensors)
    after_import("torch.distributed", use_free_ports)


def _patch_safetensors(safetensors: Any) -> None:
    serialize = safetensors.serialize_file

    def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        announce_write(filename)
        return serialize(tensors, filename, *args, **kwargs)

    safetensors.serialize_file = serialize_file


def announce_write(file: Any) -> None:
    """Tell the audit hooks that native code is about to overwrite a file, which they could not observe."""
    sys.audit("open", file, "wb", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)


def announce_load(file: Any) -> None:
    """Notify the file guard that the program is about to load a checkpoint."""
    if _guard:
        _guard.loading(file)


def end(rank: int, world: int) -> NoReturn:
    """End the run without running the rest of the program, which might publish a model trained for only a few steps.

    A plain exit would let a shell script continue, or make a launcher fail the other ranks. So each rank waits for the
    others, and then the supervisor kills all of the job's processes together.
    """
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the program may have replaced or closed it
                stream.flush()
        if scratch := os.environ.get(SANDBOX_VARIABLE):
            mailbox = Mailbox(scratch)
            mailbox.stopped(rank).touch()
            _wait_until(
                lambda: all(mailbox.stopped(other).exists() for other in range(world)), _SECONDS_FOR_OTHER_RANKS
            )
            mailbox.ended.touch()
            time.sleep(_SECONDS_FOR_SUPERVISOR)  # a rank on another machine has no supervisor, and exits by itself
    finally:
        os._exit(0)


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _report_running_line(mailbox: Mailbox, main_thread: int) -> None:
    """Report the main thread's line, so that convcheck can say what a program that starts slowly is waiting for."""
    for _ in range(_LINE_REPORTS):
        time.sleep(_SECONDS_BETWEEN_LINE_REPORTS)
        with contextlib.suppress(OSError, KeyError, IndexError):
            stack = [(x.f_code, line) for x, line in traceback.walk_stack(sys._current_frames()[main_thread])]
            stack = [x for x in stack if not x[0].co_filename.startswith((PACKAGE_FOLDER, "<"))]
            own = [x for x in stack if not is_library_file(x[0].co_filename)]
            (code, line), innermost = own[0], stack[0][0]
            place = f"{os.path.relpath(code.co_filename)}:{line}"
            imports = [x for x, _ in stack[: stack.index(own[0])] if x.co_name == "<module>"]
            if imports:
                place += f", importing {_name_library_file(imports[-1].co_filename)}"
            elif innermost is not code:
                place += f", in {innermost.co_name}() of {_name_library_file(innermost.co_filename)}"
            mailbox.place(os.getpid()).write_text(place, encoding="utf-8", errors="replace")


def _name_library_file(path: str) -> str:
    return path.rpartition("-packages/")[2].rpartition("/lib/")[2].removesuffix("/__init__.py")
