"""convcheck's end of a Ray cluster: it hands jobs to the driver process, and waits for their endings."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Hardware
from convcheck.runner.job import Ending, Job
from convcheck.runner.ray.address import find, is_loopback
from convcheck.runner.slots import Closed, Slots

CLOSING_SECONDS = 15
_HOME = str(Path(__file__).parents[3])
_CUT_OFF = Ending("lost", detail=" when the Ray cluster's head, or this machine's own node, was lost")


class RayExecutor:
    def __init__(self, process: subprocess.Popen[bytes], driver: Connection, hardware: Hardware, slots: int) -> None:
        self.hardware, self.slots = hardware, slots
        self._process, self._driver = process, driver
        self._slots = Slots(slots, [])
        self._tickets = itertools.count()
        self._waiting: dict[int, Future[Ending]] = {}
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._closed = self._driver_gone = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def run(self, job: Job, folder: Path) -> Ending:
        try:
            # Ray shares out cores and GPUs. These slots cap the number of jobs, and start the longest first.
            with self._slots.take(1, 0, job.cost):
                return self._submit(replace(job, cwd=os.path.abspath(job.cwd)), folder.absolute()).result()
        except Closed:
            return Ending("cancelled")

    def close(self) -> None:
        """Returns once the jobs' processes are gone from every node that still answers."""
        self._closed = True
        self._slots.close()
        self._send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)
        self._process.kill()
        self._process.wait()
        self._listener.join()

    def _submit(self, job: Job, folder: Path) -> Future[Ending]:
        answer: Future[Ending] = Future()
        with self._lock:
            if self._driver_gone:
                answer.set_result(self._unanswered())
                return answer
            ticket = next(self._tickets)
            self._waiting[ticket] = answer
        self._send((ticket, job, folder))
        return answer

    def _send(self, order: tuple[int, Job, Path] | None) -> None:
        with self._sending, contextlib.suppress(OSError):  # if the driver has died, the listener answers for it
            self._driver.send(order)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                ticket, ending = self._driver.recv()
                with self._lock:
                    self._waiting.pop(ticket).set_result(ending)
        with self._lock:
            self._driver_gone = True
            while self._waiting:
                self._waiting.popitem()[1].set_result(self._unanswered())
        with self._sending:
            self._driver.close()

    def _unanswered(self) -> Ending:
        return Ending("cancelled") if self._closed else _CUT_OFF


def connect(address: str | None, device: str, jobs: int | None) -> RayExecutor:
    """Without an address: $RAY_ADDRESS, or else the cluster that runs on this machine. None is ever started."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"The device must be auto, cpu or cuda, not {device!r}.")
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--executor ray needs Ray. Install convcheck with its `ray` extra.")
    address = find(address)
    with tempfile.TemporaryFile() as log:
        process, driver = _spawn(address, device, log)
        try:
            hardware, room = _greeting(process, driver, address, log)
        except BaseException:
            process.kill()
            process.wait()
            driver.close()
            raise
    return RayExecutor(process, driver, hardware, min(jobs or room, room))


def _spawn(address: str, device: str, log: IO[bytes]) -> tuple[subprocess.Popen[bytes], Connection]:
    environment = os.environ | {"RAY_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, Ray would upload its driver's folder
    if is_loopback(address):
        # Despite its name, this stops Ray on Linux from trading 127.0.0.1 for the address of a route to 8.8.8.8.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    code = f"import runpy, sys; sys.path.append({_HOME!r}); runpy.run_module('{__package__}.driver', None, '__main__')"
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, str(theirs.fileno()), address, device],
            cwd="/",  # Ray puts its driver's folder on every worker's sys.path
            env=environment,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for convcheck, which then ends the jobs in good order
        )
    return process, ours


def _greeting(
    process: subprocess.Popen[bytes], driver: Connection, address: str, log: IO[bytes]
) -> tuple[Hardware, int]:
    try:
        greeting: tuple[Hardware, int] | UsageError = driver.recv()
    except (EOFError, OSError):
        if process.wait() == -signal.SIGALRM:
            raise UsageError(
                f"The Ray cluster at {address} did not answer in time. Check with `ray status` that this is the "
                "address of its head, and that this machine is one of its nodes."
            ) from None
        log.seek(0)
        last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(
            f"Ray stopped while joining the cluster at {address}: {last or 'it gave no reason.'}"
        ) from None
    if isinstance(greeting, UsageError):
        raise greeting
    return greeting
