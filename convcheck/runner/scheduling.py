"""Decides when each job starts: the longest first, and several on one GPU when they are small enough."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from convcheck.runner.job import Cancelled, Ending, Executor, Job
from convcheck.trace.folder import remove_run
from convcheck.trace.usage import GpuMemory

_GPU_PARTS = 10_000
"""Shares of a GPU are counted in integer parts, so that taking and releasing them causes no rounding error."""

_MEMORY_MARGIN = 1.25
"""Headroom over the measured peak: twins hold rounded copies of operands, and a suite's cases differ in size."""
_MIN_SHARE = 1 / 64


class Slots:
    """Hands out cores and GPUs to waiting jobs, the longest job first."""

    def __init__(self, cores: int, gpus: list[str]) -> None:
        self._cores, self._gpus = cores, dict.fromkeys(gpus, _GPU_PARTS)
        self._changed = threading.Condition()
        self._waiting: set[tuple[float, int]] = set()
        self._arrivals = itertools.count()
        self._closed = False

    @contextmanager
    def take(self, cores: int, gpus: int, cost: float, share: float = 1.0) -> Iterator[list[str]]:
        """Wait for the cores and for `share` of each of `gpus` GPUs, and yield the ids of those GPUs."""
        ticket = (-cost, next(self._arrivals))
        parts = int(share * _GPU_PARTS)

        def gpus_with_room() -> list[str]:
            # The emptiest GPU comes first, since runs that share one slow each other down.
            return sorted((gpu for gpu, free in self._gpus.items() if free >= parts), key=lambda gpu: -self._gpus[gpu])

        def my_turn() -> bool:
            # One free core is enough even for many ranks: sharing cores for a while wastes less than idling.
            return ticket == min(self._waiting) and self._cores > 0 and len(gpus_with_room()) >= gpus

        with self._changed:
            self._waiting.add(ticket)
            self._changed.wait_for(lambda: self._closed or my_turn())
            self._waiting.remove(ticket)
            if self._closed:
                raise Cancelled
            self._cores -= cores
            mine = gpus_with_room()[:gpus]
            for gpu in mine:
                self._gpus[gpu] -= parts
            self._changed.notify_all()
        try:
            yield mine
        finally:
            with self._changed:
                self._cores += cores
                for gpu in mine:
                    self._gpus[gpu] += parts
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class SharingExecutor:
    """Lets small jobs share a GPU, based on the memory that the first job of their group used alone."""

    def __init__(self, executor: Executor, gpus: int) -> None:
        self.slots = executor.slots
        self._executor, self._gpus = executor, gpus
        self._changed = threading.Condition()
        self._peaks: dict[str, GpuMemory] = {}
        self._measuring: Counter[str] = Counter()

    def run(self, job: Job, folder: Path) -> Ending:
        if job.gpus != 1:  # ranks wait for each other, so sharing one GPU would slow down all of them
            return self._executor.run(job, folder)
        share = self._next_share(job.group)
        if share is None:
            try:
                return self._run_alone(job, folder)
            finally:
                with self._changed:
                    self._measuring[job.group] -= 1
                    self._changed.notify_all()
        if share > 1 / 2:
            return self._run_alone(job, folder)
        ending = self._executor.run(replace(job, gpu_share=share), folder)
        memory = GpuMemory.load(folder)
        if ending.status in ("cancelled", "stopped", "unstarted"):
            return ending
        # Another job on the GPU may have caused a failure, through a lack of memory or a time-out. A failed allocation
        # also matters if the run survived it, because it can end a probe or change cuDNN's choice of algorithm.
        if ending.status != "finished" or (memory and memory.refused):
            remove_run(folder)
            return self._run_alone(job, folder)
        if memory:
            # On a shared GPU, `other` includes the memory of other jobs.
            self._record_peak(job.group, replace(memory, other=0.0))
        return ending

    def close(self) -> None:
        self._executor.close()

    def _next_share(self, group: str) -> float | None:
        """Return the fraction of a GPU that the group's next job needs, or None if that job must measure it."""
        with self._changed:
            self._changed.wait_for(lambda: group in self._peaks or self._measuring[group] < self._gpus)
            if peak := self._peaks.get(group):
                return max(_MEMORY_MARGIN * (peak.reserved + peak.other), _MIN_SHARE)
            self._measuring[group] += 1
            return None

    def _run_alone(self, job: Job, folder: Path) -> Ending:
        ending = self._executor.run(job, folder)
        if ending.status == "finished" and (memory := GpuMemory.load(folder)):
            self._record_peak(job.group, memory)
        return ending

    def _record_peak(self, group: str, memory: GpuMemory) -> None:
        with self._changed:
            self._peaks[group] = self._peaks.get(group, memory).larger(memory)
