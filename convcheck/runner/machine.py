"""Where jobs run, and the threads that wait for them."""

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
from convcheck.runner.sharing import SharingExecutor
from convcheck.trace.reader import read_run

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Placement:
    device: str = "auto"
    jobs: int | None = None
    threads: int | None = None
    """For each process: OMP_NUM_THREADS, or 1. It never follows `jobs`, on which no result may depend."""
    executor: str = "local"
    address: str | None = None


class JobCache:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.Lock()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._finished: dict[str, tuple[Path, Ending]] = {}
        self._stopped: dict[tuple[str, Path], Ending] = {}
        """Runs that were ended for one case's verdict. Another case needs the whole."""

    def get(self, job: Job, folder: Path) -> Run:
        """The folder is used only if the job has not run yet."""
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
        # Read anew each time: traces stay on disk, so memory does not grow with the number of cases.
        return Run(job, folder, ending, read_run(folder))


class Machine:
    def __init__(self, hardware: Hardware, executor: Executor, threads: int, gpus_demanded: bool) -> None:
        self.gpus_demanded = gpus_demanded
        self.guards_python_only = False
        """Whether that is known before any run. Of a Ray node it is not."""
        self.hardware, self.threads, self.slots = hardware, threads, executor.slots
        self.runs = JobCache(executor)
        self._notices: dict[object, str] = {}
        self._executor = executor
        self._noticing = threading.Lock()
        self._pools: list[ThreadPoolExecutor] = []

    def notice(self, words: str, topic: object = None) -> None:
        """Says something once, however many runs it bears on. Of several on one topic, only the first is said."""
        with self._noticing:
            if (topic or words) not in self._notices:
                self._notices[topic or words] = words
                warnings.warn(words, ConvcheckWarning, stacklevel=1)

    @property
    def notices(self) -> list[str]:
        with self._noticing:
            return list(self._notices.values())

    def start(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Future[Result]]:
        # More threads than slots, so that a slot never idles while a thread judges or waits for a shared run.
        pool = ThreadPoolExecutor(2 * self.slots + 2)
        self._pools.append(pool)
        futures = [pool.submit(work, item) for item in items]
        pool.shutdown(wait=False)
        return futures

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return [future.result() for future in self.start(work, items)]

    def close(self) -> None:
        """Returns once every job's processes are gone."""
        self._executor.close()
        while self._pools:
            self._pools.pop().shutdown()


@contextmanager
def open_machine(placement: Placement, tell: Callable[[str], None] | None = None) -> Iterator[Machine]:
    """`tell` hears what the user should know at once, and the reports need not keep."""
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
        executor = local = LocalExecutor(slots, [gpu.id for gpu in hardware.gpus], tell)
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
