"""Runs jobs on this machine, each under a supervisor process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import selectors
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.ports import find_free_port
from convcheck.runner import launch
from convcheck.runner.fork_server import ForkServers, why_not_forked
from convcheck.runner.job import Cancelled, CannotStart, Ending, Job, log_file
from convcheck.runner.scheduling import Slots
from convcheck.runner.stored_logs import masked_log, store_logs
from convcheck.runner.supervisor import Order
from convcheck.sandbox.policy import Level
from convcheck.sandbox.scratch import (
    Mailbox,
    describe_full_output_disk,
    describe_full_scratch_disk,
    make_scratch,
    remove_scratch,
)
from convcheck.trace import writer
from convcheck.trace.run_plan import RUN_VARIABLE

_SLOW_START_SECONDS = 15.0
_SUPERVISOR_KILLED = (
    "The process that supervises this run was killed. If the system killed it, memory ran out: lower --jobs."
)


class LocalExecutor:
    def __init__(self, slots: int, gpus: list[str], on_slow_start: Callable[[str], None] | None = None) -> None:
        """`on_slow_start` is called at most once, for the first program that is slow to take its first step."""
        self.slots, self._on_slow_start = slots, on_slow_start
        self.level = detect_guard_level()
        self._slots = Slots(slots, gpus)
        self._lock = threading.Lock()
        self._one_at_a_time = threading.Lock()
        """Held by jobs that cannot overlap. Multi-node jobs use a fixed port and the same nodes. Under `LinkView`,
        the working folder's path contains the scratch folder's name, which must be the same in every run.
        """
        self._closed = False
        self._connections: set[socket.socket] = set()
        self._servers = ForkServers()

    def run(self, job: Job, folder: Path) -> Ending:
        runs_alone = job.spans_nodes or (job.is_command and self.level.is_python_only)
        try:
            with (
                self._one_at_a_time if runs_alone else contextlib.nullcontext(),
                self._slots.take(job.cores, job.gpus, job.cost, job.gpu_share) as gpus,
            ):
                # Other nodes can reach the output disk, but not this machine's temporary folder.
                place = folder.parent if job.spans_nodes else Path(tempfile.gettempdir())
                with launch.on_full_disk(describe_full_scratch_disk(place)):
                    place.mkdir(parents=True, exist_ok=True)
                    scratch = make_scratch(place.resolve(), reuse_name=runs_alone)
                try:
                    return self._run(job, folder.absolute(), scratch, gpus)
                finally:
                    remove_scratch(scratch)
        except (Cancelled, CannotStart, OSError) as error:
            return Ending.from_error(error, folder)

    def close(self) -> None:
        self._slots.close()
        with self._lock:
            self._closed = True
            for connection in self._connections:
                # Only half closed, so that the supervisor can still answer once the job's processes are gone.
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            self._servers.close()

    def _run(self, job: Job, folder: Path, scratch: Path, gpus: list[str]) -> Ending:
        if not Path(job.cwd).is_dir():
            raise CannotStart(f"the working folder {job.cwd} does not exist.")
        with launch.on_full_disk(describe_full_output_disk(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            job.run_plan.save(folder)
        with launch.on_full_disk(describe_full_scratch_disk(scratch.parent)):
            stages = launch.build_stages(job, folder, scratch, gpus, find_free_port())
        can_fork = _survives_a_fork(gpus) and not job.spans_nodes and sys.platform == "linux"
        can_fork = can_fork and all(launch.python_arguments(stage[0].argv) for stage in stages)
        not_forked = why_not_forked(job) if can_fork and job.may_fork else ""
        level = Level() if job.spans_nodes else self.level  # mounts and interception do not reach other nodes
        order = Order(stages, job.timeout, job.secrets, level, job.writable, os.path.realpath(job.cwd), scratch, folder)
        mailbox = Mailbox(str(scratch))

        with self._supervisor(job, forked=job.may_fork and can_fork and not not_forked) as connection:
            started = time.monotonic()
            ending = _send_order(connection, order, lambda: self._report_slow_start(job, folder, mailbox))
            if ending is None:
                _kill_orphans(folder)
                store_logs(mailbox.folder, folder, job.secrets)
                ending = Ending("cancelled") if self._closed else Ending("lost", detail=_SUPERVISOR_KILLED)
            seconds = time.monotonic() - started
        not_preloaded = next(iter(ending.failed_imports.values()), not_forked)
        return replace(ending, seconds=seconds, can_fork=can_fork, not_preloaded=not_preloaded)

    def _report_slow_start(self, job: Job, folder: Path, mailbox: Mailbox) -> None:
        if job.is_command and (message := _describe_slow_start(job, folder, mailbox)):
            with self._lock:
                on_slow_start, self._on_slow_start = self._on_slow_start, None
            if on_slow_start:
                on_slow_start(message)

    @contextlib.contextmanager
    def _supervisor(self, job: Job, forked: bool) -> Iterator[socket.socket]:
        """Start a supervisor, as a fork of a server or as a new process, and yield the connection to it."""
        process = None
        with self._lock:
            if self._closed:
                raise Cancelled
            if forked:
                connection = self._servers.connect(job)
            else:
                connection, supervisors_end = socket.socketpair()
                with supervisors_end:
                    env = launch.helper_environment({})
                    process = launch.start_helper("convcheck.runner.supervisor", supervisors_end.fileno(), [], env)
            self._connections.add(connection)
        try:
            yield connection
        finally:
            with self._lock:
                self._connections.remove(connection)
            connection.close()
            if process:
                process.wait()


def detect_guard_level() -> Level:
    """Test which kernel features the file guard can use on this machine."""
    with tempfile.TemporaryDirectory(prefix="convcheck-") as scratch:
        command = [*launch.main_command("convcheck.sandbox.guard", "-I", "-S"), scratch]
        return Level(*json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def _send_order(connection: socket.socket, order: Order, if_slow: Callable[[], None]) -> Ending | None:
    """Send the order, and wait for the job's ending. Return None if the supervisor dies without sending one."""
    try:
        connection.sendall(pickle.dumps(order))
        # If the job ends while `if_slow` runs, the mailbox files that it reads are removed.
        with selectors.DefaultSelector() as selector, contextlib.suppress(FileNotFoundError):
            selector.register(connection, selectors.EVENT_READ)
            if not selector.select(_SLOW_START_SECONDS):
                if_slow()
        with connection.makefile("rb") as stream:
            ending: Ending = pickle.load(stream)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    return ending


def _kill_orphans(folder: Path) -> None:
    """Kill a dead supervisor's remaining descendants, found by their environment. Its direct children died with it."""
    for _ in range(100):  # repeated, since a dying process may still have been forking
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(RUN_VARIABLE) == str(folder):
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(0.05)


def _survives_a_fork(gpus: list[str]) -> bool:
    """Whether a job can start as a fork. CUDA's variables are read at start-up, so a GPU job cannot."""
    return not gpus


def _describe_slow_start(job: Job, folder: Path, mailbox: Mailbox) -> str | None:
    """Describe where the program is waiting and where its log is. Return None if it has taken a step."""
    if writer.count_updates(writer.trace_file(folder, 0)):
        return None
    lines = [f"The program has taken no optimizer step in {_SLOW_START_SECONDS:g} s."]
    # The newest process is the one of interest: a launcher is only waiting for its ranks.
    places = sorted(mailbox.folder.glob(mailbox.place("*").name), key=lambda file: (len(file.name), file.name))
    if places and (place := places[-1].read_text(encoding="utf-8")):
        lines[0] += f" It is currently at {job.secrets.hidden_in_prose(place)}."
    log = log_file(mailbox.folder, 0)
    if log.exists() and (output := masked_log(log, job.secrets).strip()):
        lines.append(f"Its last output was: {output.splitlines()[-1][-200:]}")
    lines.append(f"Its log is {log} while it runs, and {log_file(folder, 0)} afterwards.")
    limit = f"The run times out after {job.timeout:g} s. Change that with `timeout:`."
    return escape_ci_commands("\n  ".join(lines) + f"\n{limit}")
