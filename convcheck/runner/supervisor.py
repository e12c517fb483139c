"""The supervisor: a small process that starts one job's processes, and makes sure that none of them outlives the job.

The supervisor holds one end of a socket whose other end is convcheck's. If convcheck dies, even by SIGKILL, the
supervisor reads end-of-file, kills the job and removes its scratch folder. It also runs the job's file guard.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import psutil

from convcheck.core.secrets import Secrets
from convcheck.runner.job import Ending, Process
from convcheck.runner.stored_logs import store_logs
from convcheck.sandbox.guard import Guard, build_policy
from convcheck.sandbox.linux import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl
from convcheck.sandbox.policy import Level
from convcheck.sandbox.scratch import NO_SPACE, Mailbox, describe_full_scratch_disk, remove_scratch
from convcheck.trace.folder import STOP
from convcheck.trace.run_plan import STACKS_SIGNAL

Starter = Callable[[Process], NoReturn]
"""A function that runs a job's command in the calling process, either by `exec` or by running its code in place."""
_CLEANERS = ("resource_tracker", "torch_shm_manager")
"""The helper processes that free a program's shared memory and semaphores after it has died."""


@dataclass(frozen=True)
class Order:
    """The request to run a job, which convcheck sends to a supervisor. The reply is an `Ending`."""

    stages: list[list[Process]]
    timeout: float
    secrets: Secrets
    level: Level
    writable: list[str]
    cwd: str
    scratch: Path
    output: Path


def main() -> None:
    supervise(socket.socket(fileno=int(sys.argv[1])), execute, {})


def execute(process: Process) -> NoReturn:
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(process.argv[0], process.argv, process.env)


def supervise(connection: socket.socket, starter: Starter, failed_imports: dict[str, str]) -> None:
    """Read one order from the connection, run it, and send back how it ended."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans, daemons included, become our children and can still be found
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        order: Order = pickle.load(connection.makefile("rb"))
    except EOFError:
        return
    try:
        ending = _run_guarded(order, connection, starter)
    except OSError as error:
        reason = f"convcheck could not set up the run's private view of your files ({error.strerror})."
        if error.errno in NO_SPACE:
            reason = describe_full_scratch_disk(order.scratch.parent)
        ending = Ending("unstarted", detail=reason)
    except Exception as error:
        ending = Ending("unstarted", detail=f"its supervisor process raised {error!r}. This is a bug in convcheck.")
    finally:
        remove_scratch(order.scratch)
    with contextlib.suppress(OSError):
        connection.sendall(pickle.dumps(replace(ending, failed_imports=failed_imports)))


def _run_guarded(order: Order, connection: socket.socket, starter: Starter) -> Ending:
    scratch, env = str(order.scratch), order.stages[0][0].env
    policy = build_policy(scratch, str(order.output), order.cwd, order.writable, env, order.level)
    with contextlib.closing(Guard(policy, order.cwd)) as guard:
        guard.build()
        try:
            ending = _run_stages(order, connection, starter, guard)
        finally:
            _kill_descendants(guard)
            with contextlib.suppress(OSError):  # `collect_changes` reports a full disk
                store_logs(Mailbox(scratch).folder, order.output, order.secrets)
        return replace(ending, changes=guard.collect_changes(order.output))


def _run_stages(order: Order, connection: socket.socket, starter: Starter, guard: Guard) -> Ending:
    deadline, ended = time.monotonic() + order.timeout, Mailbox(str(order.scratch)).ended
    for stage in order.stages:
        running = {_start(process, connection, starter, guard): rank for rank, process in enumerate(stage)}
        while running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in running and status:
                return Ending("crashed", code=os.waitstatus_to_exitcode(status), rank=running[pid])
            running.pop(pid, None)
            if not pid and not guard.serve(connection, 0.02):
                return Ending("cancelled")
            if ended.exists():
                return Ending("finished")
            if not pid and os.path.exists(order.output / STOP):
                return Ending("stopped")
            if time.monotonic() > deadline:
                _ask_for_stacks()
                return Ending("timeout")
    return Ending("finished")


def _start(process: Process, connection: socket.socket, starter: Starter, guard: Guard) -> int:
    """Fork one process of the job inside the file guard, and return its pid."""
    our_end, childs_end = socket.socketpair()
    if pid := os.fork():
        childs_end.close()
        with our_end:
            guard.watch_child(our_end)
        return pid
    try:
        connection.close()
        our_end.close()
        os.setpgid(0, 0)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        log = os.open(process.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        with childs_end:
            guard.confine(childs_end, process.env)
        starter(process)
    except OSError as error:
        os.write(2, f"{process.argv[0]} cannot be started: {error.strerror}.\n".encode())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(127)


def _ask_for_stacks() -> None:
    """Make each Python process write its stacks to the log, so that a time-out can show where the run hung."""
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(STACKS_SIGNAL)
            time.sleep(min(0.1, 3 / len(processes)))  # processes that share a log would interleave their lines
    time.sleep(0.3)


def _kill_descendants(guard: Guard) -> None:
    processes = psutil.Process().children(recursive=True)
    cleaners = [process for process in processes if _is_cleaner(process)]
    # Stop every process before killing any, or one could react to another's death by running its cleanup code.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if process not in cleaners:
                    process.send_signal(number)
    deadline = time.monotonic() + 2
    while psutil.wait_procs(cleaners, timeout=0)[1] and time.monotonic() < deadline:
        guard.serve(None, 0.01)
    for _ in range(100):  # repeated, since a dying process may still have been forking
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False
