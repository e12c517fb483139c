"""The keeper: a small process that starts one job's processes, and sees to it that none outlives the job.

It holds one end of a socket whose other end is convcheck's. However convcheck dies, the keeper reads end-of-file,
kills the job and removes its scratch folder. While the job runs, the keeper guards the user's files against it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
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

from convcheck.execute import changes, libc
from convcheck.execute.protection import Protection
from convcheck.observe.file_guard import NO_SPACE
from convcheck.trace.folder import STOP

Become = Callable[[dict[str, Any]], NoReturn]
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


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
        ending = _run_protected(order, connection, become)
    except OSError as error:
        unmade = f"its private view of {order['cwd']} could not be made: {error.strerror}."
        full = changes.scratch_disk_is_full(scratch.parent)
        ending = {"status": "unstarted", "detail": full if error.errno in NO_SPACE else unmade}
    except Exception as error:
        ending = {"status": "unstarted", "detail": f"convcheck's keeper raised {error!r}. This is a bug in convcheck."}
    finally:
        remove_scratch(scratch)
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(ending | more).encode() + b"\n")


def remove_scratch(scratch: Path) -> None:
    """Folders without permissions too: an overlay leaves one, and a program may."""
    for folder, inside, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in inside):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)


def _run_protected(order: dict[str, Any], connection: socket.socket, become: Become) -> dict[str, Any]:
    first = order["stages"][0][0]
    with contextlib.closing(
        Protection(order["cwd"], first["env"], shared=order["shared"], **order["proven"])
    ) as protection:
        protection.lay_out()
        try:
            ending = _run(order, connection, become, protection)
        finally:
            _kill_descendants()
        folder, scratch = Path(order["folder"]), Path(order["scratch"])
        found = changes.measure(folder, scratch, first["cwd"], bool(protection.overlay), protection.intercepts)
        return ending | {"changes": asdict(found)}


def _run(order: dict[str, Any], connection: socket.socket, become: Become, protection: Protection) -> dict[str, Any]:
    deadline = time.monotonic() + order["timeout"]
    for stage in order["stages"]:
        running = {_start(process, connection, become, protection): rank for rank, process in enumerate(stage)}
        while running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in running and status:
                return {"status": "crashed", "code": os.waitstatus_to_exitcode(status), "rank": running[pid]}
            running.pop(pid, None)
            if not pid and not protection.serve(connection, 0.02):
                return {"status": "cancelled"}
            if not pid and os.path.exists(os.path.join(order["folder"], STOP)):
                return {"status": "stopped"}
            if time.monotonic() > deadline:
                _ask_for_stacks(list(running))
                return {"status": "timeout"}
    return {"status": "finished"}


def _start(process: dict[str, Any], connection: socket.socket, become: Become, protection: Protection) -> int:
    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        with ours:
            protection.attend(ours)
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
        os.chdir(process["cwd"])
        with theirs:
            protection.confine(theirs, process["env"])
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


def _kill_descendants() -> None:
    for _ in range(100):  # again and again, since a dying process may still have been forking
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


if __name__ == "__main__":
    keep(socket.socket(fileno=int(sys.argv[1])), execute)
