"""Runs jobs on this machine, each under a keeper of its own."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from convcheck.execute import launch
from convcheck.execute.changes import Changes, output_disk_is_full, scratch_disk_is_full
from convcheck.execute.fork_servers import ForkServers, spawn, why_not_forked
from convcheck.execute.job import Ending, Job
from convcheck.execute.keeper import remove_scratch
from convcheck.execute.slots import Closed, Slots
from convcheck.trace.watch import RUN_VARIABLE


class LocalExecutor:
    def __init__(self, slots: int, gpus: list[str]) -> None:
        self.slots = slots
        self._slots = Slots(slots, gpus)
        self._lock = threading.Lock()
        self._rendezvous = threading.Lock()
        """Jobs that span nodes run one at a time: their commands fix a port, and take the same nodes."""
        self._closed = False
        self._proven = {"overlaid": False, "intercepted": False}
        self._connections: set[socket.socket] = set()
        self._servers = ForkServers()

    def run(self, job: Job, folder: Path) -> Ending:
        try:
            with (
                self._rendezvous if job.spans_nodes else contextlib.nullcontext(),
                self._slots.take(job.cores, job.gpus, job.cost, job.gpu_share) as gpus,
            ):
                # Other machines see the output disk, and not this one's temporary folder.
                place = folder.parent if job.spans_nodes else Path(tempfile.gettempdir())
                with launch.on_full_disk(scratch_disk_is_full(place)):
                    place.mkdir(parents=True, exist_ok=True)
                    scratch = Path(tempfile.mkdtemp(prefix="convcheck-", dir=place)).resolve()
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
            order = {"stages": stages, "timeout": job.timeout, "proven": self._proven, "shared": job.spans_nodes}
            answer = _ask(ours, order | places)
            if answer is None:
                _kill_strays(folder)
                answer = {"status": "cancelled" if self._closed else "lost"}
            if (changes := answer.pop("changes", {})) and not job.spans_nodes:
                self._proven = {feature: changes[feature] for feature in self._proven}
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

    def _connect(self, forked: Job | None) -> tuple[socket.socket, subprocess.Popen[bytes] | None]:
        with self._lock:
            if self._closed:
                raise Closed
            keeper, ours = (None, self._servers.connect(forked)) if forked else spawn("keeper", [], {})
            self._connections.add(ours)
            return ours, keeper


def _ask(connection: socket.socket, order: dict[str, Any]) -> dict[str, Any] | None:
    try:
        connection.sendall(json.dumps(order).encode() + b"\n")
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
