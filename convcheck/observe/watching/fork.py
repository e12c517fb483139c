"""Runs the job's code in a disposable fork, so that its counters, hooks, output and files stay those of a plain run."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any, TypeVar

import torch

from convcheck.sandbox.python_guard import refusing_writes

Result = TypeVar("Result")
_MAX_SECONDS = 30
_REFUSED = ("socket.connect", "socket.sendto", "subprocess.Popen", "os.system", "os.posix_spawn", "os.kill")


def run_in_fork(function: Callable[[], Result]) -> Result | None:
    """Return None if the function raises or hangs, or if there is no memory for a fork."""
    with suppress(OSError, EOFError), _hiding_child_signal():
        reader, writer = Pipe(duplex=False)
        with reader, writer:
            if (child := os.fork()) == 0:
                try:
                    _isolate(kept=writer.fileno())
                    with refusing_writes([]):
                        writer.send(function())
                finally:
                    os._exit(0)
            try:
                writer.close()
                return reader.recv() if reader.poll(_MAX_SECONDS) else None
            finally:
                with suppress(OSError):  # the job may reap its children by itself
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
    return None


def _isolate(kept: int) -> None:
    def refuse(event: str, _: Any) -> None:
        if event in _REFUSED:
            raise PermissionError(event)

    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MAX_SECONDS)  # in case the job is killed meanwhile
    gc.disable()  # a finalizer may delete the job's files
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {kept}:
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
