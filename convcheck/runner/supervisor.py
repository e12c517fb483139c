"""The keeper: a small process that starts one job's processes, and sees to it that none outlives the job.

It holds one end of a socket whose other end is convcheck's. However convcheck dies, the keeper reads end-of-file,
kills the job and removes its scratch folder. While the job runs, the keeper guards the user's files against it.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import psutil

from convcheck.core.secrets import Secrets
from convcheck.runner.stored_logs import store_logs
from convcheck.sandbox import changes, libc
from convcheck.sandbox.actions import NO_SPACE
from convcheck.sandbox.guard import Guard, policy_for, remove_scratch
from convcheck.sandbox.level import Level
from convcheck.sandbox.mailbox import Mailbox
from convcheck.trace.folder import STOP

Become = Callable[[dict[str, Any]], NoReturn]
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CLEANERS = ("resource_tracker", "torch_shm_manager")
"""Helpers that free a program's shared memory and semaphores once it has died."""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        libc.call("prctl", option, value, 0, 0, 0)


def execute(process: dict[str, Any]) -> NoReturn:
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(process["argv"][0], process["argv"], process["env"])


def keep(connection: socket.socket, become: Become, **more: str) -> None:
    """`more` is added to its answer."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans, daemons included, become our children and can still be found
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    order = json.loads(connection.makefile("rb").readline() or "null")
    if order is None:
        return
    scratch = Path(order["scratch"])
    try:
        ending = _run_guarded(order, connection, become)
    except OSError as error:
        unmade = f"its private view of your files could not be made: {error.strerror}."
        full = changes.scratch_disk_is_full(scratch.parent)
        ending = {"status": "unstarted", "detail": full if error.errno in NO_SPACE else unmade}
    except Exception as error:
        ending = {"status": "unstarted", "detail": f"convcheck's keeper raised {error!r}. This is a bug in convcheck."}
    finally:
        remove_scratch(scratch)
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(ending | more).encode() + b"\n")


def _run_guarded(order: dict[str, Any], connection: socket.socket, become: Become) -> dict[str, Any]:
    env, folder, scratch = order["stages"][0][0]["env"], order["folder"], order["scratch"]
    policy = policy_for(scratch, folder, order["cwd"], order["writable"], env, Level(*order["level"]))
    with contextlib.closing(Guard(policy, order["cwd"])) as guard:
        guard.build()
        try:
            ending = _run(order, connection, become, guard)
        finally:
            _kill_descendants(guard)
            with contextlib.suppress(OSError):  # a full disk is found, and named, below
                store_logs(Mailbox(scratch).folder, Path(folder), Secrets(*order["secrets"]))
        return ending | {"changes": asdict(guard.measure(Path(folder)))}


def _run(order: dict[str, Any], connection: socket.socket, become: Become, guard: Guard) -> dict[str, Any]:
    deadline, ended = time.monotonic() + order["timeout"], Mailbox(order["scratch"]).ended
    for stage in order["stages"]:
        running = {_start(process, connection, become, guard): rank for rank, process in enumerate(stage)}
        while running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in running and status:
                return {"status": "crashed", "code": os.waitstatus_to_exitcode(status), "rank": running[pid]}
            running.pop(pid, None)
            if not pid and not guard.serve(connection, 0.02):
                return {"status": "cancelled"}
            if ended.exists():
                return {"status": "finished"}
            if not pid and os.path.exists(os.path.join(order["folder"], STOP)):
                return {"status": "stopped"}
            if time.monotonic() > deadline:
                _ask_for_stacks(list(running))
                return {"status": "timeout"}
    return {"status": "finished"}


def _start(process: dict[str, Any], connection: socket.socket, become: Become, guard: Guard) -> int:
    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        with ours:
            guard.attend(ours)
        return pid
    try:
        connection.close()
        ours.close()
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        log = os.open(process["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        with theirs:
            guard.confine(theirs, process["env"])
        become(process)
    except OSError as error:
        os.write(2, f"{process['argv'][0]} cannot be started: {error.strerror}.\n".encode())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(127)


def _ask_for_stacks(started: list[int]) -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            # Only Python answers this signal. A shell in between would die of it.
            if "python" in os.path.basename(process.exe()) or (process.pid in started and not process.children()):
                process.send_signal(signal.SIGUSR1)
                time.sleep(min(0.1, 3 / len(processes)))  # they may share one log, and would mix their lines
    time.sleep(0.3)


def _kill_descendants(guard: Guard) -> None:
    processes = psutil.Process().children(recursive=True)
    cleaners = [process for process in processes if _is_cleaner(process)]
    # All are stopped first, or one would see another die, and run its closing code.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if process not in cleaners:
                    process.send_signal(number)
    deadline = time.monotonic() + 2
    while psutil.wait_procs(cleaners, timeout=0)[1] and time.monotonic() < deadline:
        guard.serve(None, 0.01)
    for _ in range(100):  # again and again, since a dying process may still have been forking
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


if __name__ == "__main__":
    keep(socket.socket(fileno=int(sys.argv[1])), execute)
