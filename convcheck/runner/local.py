"""Runs jobs on this machine, each under a keeper of its own."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from convcheck.runner import launch, slow_start
from convcheck.runner.fork_servers import ForkServers, spawn, why_not_forked
from convcheck.runner.job import Ending, Job
from convcheck.runner.slots import Closed, Slots
from convcheck.runner.stored_logs import store_logs
from convcheck.sandbox import level
from convcheck.sandbox.changes import Changes, output_disk_is_full, scratch_disk_is_full
from convcheck.sandbox.guard import remove_scratch
from convcheck.sandbox.mailbox import Mailbox
from convcheck.trace.watch import RUN_VARIABLE


class LocalExecutor:
    def __init__(self, slots: int, gpus: list[str], tell: Callable[[str], None] | None = None) -> None:
        """`tell` hears, once, of a program that is slow to take its first step."""
        self.slots, self._tell = slots, tell
        self.level = level.detect()
        self._slots = Slots(slots, gpus)
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        """For jobs that run one at a time. Those that span nodes fix a port, and take the same nodes. In a view of
        links, a program's working path is that of its scratch folder, which must be the same in every run."""
        self._closed = False
        self._connections: set[socket.socket] = set()
        self._servers = ForkServers()

    def run(self, job: Job, folder: Path) -> Ending:
        takes_turns = job.spans_nodes or (job.is_command and self.level.is_python_only)
        try:
            with (
                self._turn if takes_turns else contextlib.nullcontext(),
                self._slots.take(job.cores, job.gpus, job.cost, job.gpu_share) as gpus,
            ):
                # Other machines see the output disk, and not this one's temporary folder.
                place = folder.parent if job.spans_nodes else Path(tempfile.gettempdir())
                with launch.on_full_disk(scratch_disk_is_full(place)):
                    place.mkdir(parents=True, exist_ok=True)
                    scratch = _make_scratch(place.resolve(), same_as_before=takes_turns)
                try:
                    return self._run(job, folder.absolute(), scratch, gpus)
                finally:
                    remove_scratch(scratch)
        except Closed:
            return Ending("cancelled")
        except launch.CannotStart as error:
            return Ending("unstarted", detail=str(error))
        except OSError as error:
            return Ending("unstarted", detail=f"{error.strerror} ({error.filename or folder}).")

    def close(self) -> None:
        self._slots.close()
        with self._lock:
            self._closed = True
            for connection in self._connections:
                # Half closed: the keeper can still answer, which it does once the job's processes are gone.
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            self._servers.close()

    def _run(self, job: Job, folder: Path, scratch: Path, gpus: list[str]) -> Ending:
        if not Path(job.cwd).is_dir():
            raise launch.CannotStart(f"the working folder {job.cwd} does not exist.")
        with launch.on_full_disk(output_disk_is_full(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            job.watch.save(folder)
        with launch.on_full_disk(scratch_disk_is_full(scratch.parent)):
            stages = launch.stages(job, folder, scratch, gpus, _free_port())
        places = {"scratch": str(scratch), "folder": str(folder), "cwd": os.path.realpath(job.cwd)}
        can_fork = _survives_a_fork(gpus) and not job.spans_nodes and sys.platform == "linux"
        can_fork = can_fork and all(launch.python_arguments(x[0]["argv"]) for x in stages)
        afresh = why_not_forked(job) if can_fork else ""
        ours, keeper = self._connect(job if job.may_fork and can_fork and not afresh else None)
        started = time.monotonic()
        try:
            # Neither a mount nor this machine's keeper reaches the other nodes.
            guard = {"level": level.Level() if job.spans_nodes else self.level, "writable": job.writable}
            order = {"stages": stages, "timeout": job.timeout, "secrets": [[dict(os.environ), job.env], job.stages]}
            mailbox = Mailbox(str(scratch))
            answer = _ask(ours, order | guard | places, lambda: self._tell_if_waiting(job, folder, mailbox))
            if answer is None:
                _kill_strays(folder)
                store_logs(mailbox.folder, folder, job.secrets)
                answer = {"status": "cancelled" if self._closed else "lost"}
            changes = answer.pop("changes", {})
            answer["can_fork"] = can_fork
            if job.may_fork and afresh:
                answer["not_preloaded"] = afresh
            return Ending(**answer, seconds=time.monotonic() - started, changes=Changes(**changes))
        finally:
            with self._lock:
                self._connections.remove(ours)
            ours.close()
            if keeper:
                keeper.wait()

    def _tell_if_waiting(self, job: Job, folder: Path, mailbox: Mailbox) -> None:
        if job.is_command and (words := slow_start.account(job, folder, mailbox)):
            with self._lock:
                tell, self._tell = self._tell, None
            if tell:
                tell(words)

    def _connect(self, forked: Job | None) -> tuple[socket.socket, subprocess.Popen[bytes] | None]:
        with self._lock:
            if self._closed:
                raise Closed
            keeper, ours = (None, self._servers.connect(forked)) if forked else spawn("supervisor", [], {})
            self._connections.add(ours)
            return ours, keeper


def _make_scratch(place: Path, same_as_before: bool) -> Path:
    if not same_as_before:
        return Path(tempfile.mkdtemp(prefix="convcheck-", dir=place))
    for number in itertools.count():  # another convcheck may have the first
        with contextlib.suppress(FileExistsError):
            (scratch := place / f"convcheck-{number}").mkdir(0o700)
            break
    return scratch


def _ask(connection: socket.socket, order: dict[str, Any], if_slow: Callable[[], None]) -> dict[str, Any] | None:
    try:
        connection.sendall(json.dumps(order).encode() + b"\n")
        with selectors.DefaultSelector() as selector, contextlib.suppress(FileNotFoundError):  # it has just ended
            selector.register(connection, selectors.EVENT_READ)
            if not selector.select(slow_start.PATIENCE):
                if_slow()
        with connection.makefile("rb") as stream:
            answer: dict[str, Any] | None = json.loads(stream.readline() or "null")
        return answer
    except OSError:
        return None


def _kill_strays(folder: Path) -> None:
    """The keeper itself was killed. Its children died with it; their children are known by their environment."""
    for _ in range(100):  # again and again, since a dying process may still have been forking
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(RUN_VARIABLE) == str(folder):
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(0.05)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _survives_a_fork(gpus: list[str]) -> bool:
    """CUDA is read at start-up, so only a job that needs none can begin as a fork."""
    return not gpus
