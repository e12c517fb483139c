"""Runs the job's code in a disposable fork, so that its counters, hooks, output and files stay those of a plain run.

The job goes on while the fork works. The fork is its grandchild, by way of a child that exits at once, so the job's own
`os.wait()` and SIGCHLD handler never see it. `convcheck watch` adopts and reaps it.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from convcheck.core.watch_limits import FORK_SECONDS
from convcheck.sandbox.python_guard import refusing_writes

Result = TypeVar("Result")
_SECONDS_TO_START = 5
"""A start normally takes milliseconds, but it runs the job's `os.register_at_fork` handlers, which may hang."""
_REFUSED = ("socket.connect", "socket.sendto", "subprocess.Popen", "os.system", "os.posix_spawn", "os.kill")


def start_in_fork(
    prepare: Callable[[], object], work: Callable[[], Result], report: Callable[[Result | None], object]
) -> None:
    """Call the three functions in a fork, and return as soon as `prepare` has ended. Only `report` may write files.

    `report` gets the result of `work`, or None if that raises or the fork cannot start. A fork that is still running
    after `FORK_SECONDS` is ended without a report.
    """
    deadline = time.monotonic() + FORK_SECONDS

    def run_child() -> NoReturn:
        result = None
        try:
            _isolate()
            with refusing_writes([]):
                prepare()
                if os.fork():
                    os._exit(0)
                signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
                result = work()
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


def _isolate() -> None:
    def refuse(event: str, _: Any) -> None:
        if event in _REFUSED:
            raise PermissionError(event)

    gc.disable()  # a finalizer may delete the job's files
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    with suppress(OSError):  # if memory runs out, the kernel is to kill the fork and not the job
        Path("/proc/self/oom_score_adj").write_text("1000")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        os.dup2(null, descriptor)
    sys.addaudithook(refuse)
    torch.save = lambda *args, **kwargs: None  # it writes from C++, which audit hooks do not see
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork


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
