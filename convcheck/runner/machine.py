"""The judge's interface to the hardware: it runs each distinct job once, and provides threads to wait for the runs."""

from __future__ import annotations

import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from convcheck.core.errors import ConvcheckWarning, UsageError
from convcheck.runner.hardware import Hardware, default_jobs, detect
from convcheck.runner.job import Cancelled, Ending, Executor, Job, Run
from convcheck.runner.local import LocalExecutor
from convcheck.runner.scheduling import SharingExecutor
from convcheck.trace.reader import read_run

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Placement:
    """The command-line options that say where jobs run."""

    device: str = "auto"
    jobs: int | None = None
    threads: int | None = None
    """Threads per process: by default OMP_NUM_THREADS, or 1. It ignores `jobs`, which must not affect results."""
    executor: str = "local"
    address: str | None = None


class JobCache:
    """Runs each distinct job once, however many cases ask for it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.Lock()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._finished: dict[str, tuple[Path, Ending]] = {}
        self._stopped: dict[tuple[str, Path], Ending] = {}
        """Runs that were stopped early for one case's verdict. They are not shared: other cases need every step."""

    def adopt(self, job: Job, run: Run) -> None:
        """Let a finished run stand for another job, which would have trained in the same way."""
        self._finished[job.key] = (run.folder, run.ending)

    def get(self, job: Job, folder: Path) -> Run:
        """Return the job's cached run, or run the job in `folder` if there is none."""
        key = job.key
        with self._lock:
            lock = self._locks[key]
        with lock:
            if (key, folder) in self._stopped:
                ending = self._stopped[key, folder]
            elif key in self._finished:
                folder, ending = self._finished[key]
            elif (ending := self._executor.run(job, folder)).status == "stopped":
                self._stopped[key, folder] = ending
            else:
                self._finished[key] = (folder, ending)
        if ending.status == "cancelled":
            raise Cancelled
        # Traces are read from disk each time, so that memory does not grow with the number of cases.
        return Run(job, folder, ending, read_run(folder))


class Machine:
    """The hardware that one command uses, its job cache, and the notices that the command has given."""

    def __init__(self, hardware: Hardware, executor: Executor, threads: int, gpus_demanded: bool) -> None:
        self.gpus_demanded = gpus_demanded
        self.guards_python_only = False
        """Whether the file guard is known to cover only Python's calls. On Ray that is known only after a run."""
        self.reword: Callable[[str], str] = str
        """Applied to each notice before it is shown. A notice that it empties is dropped."""
        self.hardware, self.threads, self.slots = hardware, threads, executor.slots
        self.runs = JobCache(executor)
        self._notices: dict[object, str] = {}
        self._executor = executor
        self._notice_lock = threading.Lock()
        self._pools: list[ThreadPoolExecutor] = []

    def notice(self, message: str, topic: object = None) -> None:
        """Warn the user, unless the same message or another one on the same `topic` has already been shown."""
        message = self.reword(message)
        with self._notice_lock:
            if message and (topic or message) not in self._notices:
                self._notices[topic or message] = message
                warnings.warn(message, ConvcheckWarning, stacklevel=1)

    @property
    def notices(self) -> list[str]:
        with self._notice_lock:
            return list(self._notices.values())

    def start(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Future[Result]]:
        """Start `work` on each item in a thread, and return the futures."""
        # More threads than slots, so that a slot never idles while a thread judges or waits for a shared run.
        pool = ThreadPoolExecutor(2 * self.slots + 2)
        self._pools.append(pool)
        futures = [pool.submit(work, item) for item in items]
        pool.shutdown(wait=False)
        return futures

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return [future.result() for future in self.start(work, items)]

    def close(self) -> None:
        """End every job, and return once all their processes are gone."""
        self._executor.close()
        while self._pools:
            self._pools.pop().shutdown()


@contextmanager
def open_machine(placement: Placement, on_slow_start: Callable[[str], None] | None = None) -> Iterator[Machine]:
    """Find the hardware or join the cluster, and end every job on exit.

    `on_slow_start` gets a message to show at once if a program is slow to take its first step.
    """
    if any(count is not None and count < 1 for count in (placement.jobs, placement.threads)):
        raise UsageError("--jobs and --threads must be at least 1.")
    inherited = os.environ.get("OMP_NUM_THREADS", "")
    threads = placement.threads or (max(int(inherited), 1) if inherited.isdecimal() else 1)
    executor: Executor
    guards_python_only = False
    if placement.executor == "ray":
        from convcheck.runner.ray import connect

        executor = cluster = connect(placement.address, placement.device, placement.jobs)
        hardware = cluster.hardware
    elif placement.executor == "local":
        hardware = detect(placement.device)
        slots = placement.jobs or default_jobs(hardware, threads)
        executor = local = LocalExecutor(slots, [gpu.id for gpu in hardware.gpus], on_slow_start)
        guards_python_only = local.level.is_python_only
    else:
        raise UsageError(f"The executor must be local or ray, not {placement.executor!r}.")
    if hardware.gpus:
        executor = SharingExecutor(executor, len(hardware.gpus))
    machine = Machine(hardware, executor, threads, gpus_demanded=placement.device == "cuda")
    machine.guards_python_only = guards_python_only
    try:
        if hardware.unusable:
            machine.notice(
                " ".join([*hardware.unusable, *([] if hardware.gpus else ["Cases run on the CPU instead."])])
            )
        yield machine
    finally:
        machine.close()
