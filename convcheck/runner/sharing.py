"""Lets small runs share a GPU, going by the memory that a first run of their suite took alone."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

from convcheck.runner.job import Ending, Executor, Job
from convcheck.trace.folder import remove_run
from convcheck.trace.gpu_memory import GpuMemory

_MARGIN = 1.25
"""Twins hold rounded copies of operands, and a suite's cases differ in size."""
_LEAST_SHARE = 1 / 64


class SharingExecutor:
    def __init__(self, executor: Executor, gpus: int) -> None:
        self.slots = executor.slots
        self._executor, self._gpus = executor, gpus
        self._changed = threading.Condition()
        self._peaks: dict[str, GpuMemory] = {}
        self._measuring: Counter[str] = Counter()

    def run(self, job: Job, folder: Path) -> Ending:
        if job.gpus != 1:  # ranks wait for each other, so a neighbour would hold up several GPUs
            return self._executor.run(job, folder)
        share = self._share(job.group)
        if share is None:
            try:
                return self._alone(job, folder)
            finally:
                with self._changed:
                    self._measuring[job.group] -= 1
                    self._changed.notify_all()
        if share > 1 / 2:
            return self._alone(job, folder)
        ending = self._executor.run(replace(job, gpu_share=share), folder)
        memory = GpuMemory.load(folder)
        if ending.status in ("cancelled", "stopped", "unstarted"):
            return ending
        # Libraries report a lack of memory in many words, and a neighbour can cause a time-out. A refused allocation
        # that the run survived counts too: a probe was lost to it, or cuDNN took another algorithm.
        if ending.status != "finished" or (memory and memory.refused):
            remove_run(folder)
            return self._alone(job, folder)
        if memory:
            self._learn(job.group, replace(memory, other=0.0))  # the rest of the card's use was its neighbours'
        return ending

    def close(self) -> None:
        self._executor.close()

    def _share(self, group: str) -> float | None:
        """The part of a GPU that the group's next run needs. None for a run that is to measure that."""
        with self._changed:
            self._changed.wait_for(lambda: group in self._peaks or self._measuring[group] < self._gpus)
            if peak := self._peaks.get(group):
                return max(_MARGIN * (peak.reserved + peak.other), _LEAST_SHARE)
            self._measuring[group] += 1
            return None

    def _alone(self, job: Job, folder: Path) -> Ending:
        ending = self._executor.run(job, folder)
        if ending.status == "finished" and (memory := GpuMemory.load(folder)):
            self._learn(job.group, memory)
        return ending

    def _learn(self, group: str, memory: GpuMemory) -> None:
        with self._changed:
            self._peaks[group] = self._peaks.get(group, memory).larger(memory)
