"""Runs the job's code in a disposable fork, so that its counters, hooks, output and files stay those of a plain run.

The job goes on while the fork works. The fork is its grandchild, by way of a child that exits at once, so the job's own
`os.wait()` and SIGCHLD handler never see it. `convcheck watch` adopts and reaps it. The job's code runs in one more
fork of that grandchild, in which the kernel refuses all writes. Python's audit hooks would not stop a library such as
SQLite.
"""

from __future__ import annotations

import gc
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from convcheck.core.watch_limits import FORK_SECONDS
from convcheck.sandbox.linux import PR_SET_DUMPABLE, call_libc, prctl
from convcheck.sandbox.seccomp import forbid_side_effects

Result = TypeVar("Result")
_SECONDS_TO_START = 5
"""A start normally takes milliseconds, but it runs the job's `os.register_at_fork` handlers, which may hang."""


def start_in_fork(
    prepare: Callable[[], object], work: Callable[[], Result], report: Callable[[Result | None], object]
) -> None:
    """Call the three functions in a fork, and return as soon as `prepare` has ended. Only `report` may write files.

    `report` gets the result of `work`. It gets None if that raises, crashes or takes over `FORK_SECONDS`, or if the
    fork cannot start.
    """
    deadline = time.monotonic() + FORK_SECONDS

    def run_child() -> NoReturn:
        result = None
        try:
            _detach()
            prepare()
            if os.fork():
                os._exit(0)
            result = _run_confined(work, deadline)
        finally:
            try:
                report(result)
            finally:
                os._exit(0)

    has_started = False
    try:
        with _hiding_child_signal():
            child = _fork(run_child)
            has_started = child is not None and _reap(child)
    finally:  # a signal handler of the job's may raise
        if not has_started:
            report(None)


def _fork(run_child: Callable[[], NoReturn]) -> int | None:
    """Return None if there is no memory for it. The child starts with signals blocked, so no handler runs twice."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return os.fork() or run_child()
    except OSError:
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reap(child: int) -> bool:
    """Return whether the child has exited by itself."""
    deadline = time.monotonic() + _SECONDS_TO_START
    try:
        with suppress(ChildProcessError):  # the job may reap its children by itself
            while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.001)
        return True
    finally:
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _detach() -> None:
    gc.disable()  # a finalizer may delete the job's files
    with suppress(OSError):  # if memory runs out, the kernel is to kill the fork and not the job
        Path("/proc/self/oom_score_adj").write_text("1000")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        os.dup2(null, descriptor)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork


def _run_confined(work: Callable[[], Result], deadline: float) -> Result | None:
    """Return the result of `work` in a further fork. Raise EOFError if that fork ends without one."""
    reader, writer = Pipe(duplex=False)
    if not (worker := os.fork()):
        try:
            _confine()
            writer.send(work())
        finally:
            os._exit(0)
    writer.close()
    try:
        return reader.recv() if reader.poll(max(deadline - time.monotonic(), 0)) else None
    finally:
        os.kill(worker, signal.SIGKILL)


def _confine() -> None:
    """Keep this process from changing anything outside itself. Raise OSError if the system cannot ensure that."""
    # A fork shares these with the job, as it does a numpy memmap. A write to one now crashes the fork.
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions[1::2] == b"ws":
            start, end = (int(x, 16) for x in addresses.split(b"-"))
            call_libc("mprotect", start, end - start, mmap.PROT_READ)
    prctl(PR_SET_DUMPABLE, 0)  # such a crash must leave no core file
    forbid_side_effects()
    torch.save = lambda *args, **kwargs: None  # a model that saves its bad batch can then go on


@contextmanager
def _hiding_child_signal() -> Iterator[None]:
    """Call the job's handler of SIGCHLD only if a child of its own has ended meanwhile."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.kill(os.getpid(), signal.SIGCHLD)
