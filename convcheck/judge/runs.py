"""Runs each distinct job once, however many cases ask for it."""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from convcheck.runner.job import Ending, Executor, Job
from convcheck.trace.reader import Trace, read_run


class Cancelled(Exception):
    """convcheck was interrupted before the job finished."""


@dataclass(frozen=True)
class Run:
    job: Job
    folder: Path
    ending: Ending
    ranks: list[Trace]


class Runs:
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
