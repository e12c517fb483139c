"""Runs a command, and measures it from outside."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Ratio:
    name: str
    ours: float
    theirs: float
    target: float
    unit: str = "s"

    @property
    def value(self) -> float:
        return self.ours / self.theirs


Rounds = Iterator[list[Ratio]]
"""What a part of the benchmark yields: after its set-up, the same figures again for as long as it is asked."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu: float
    """CPU seconds of the whole machine. The command's own CPU time would omit the children of fork servers."""
    own_mib: float
    """The peak resident memory of the command's own process."""


def _busy() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def convcheck(*arguments: object, cwd: Path) -> Cost:
    return cost_of([sys.executable, "-m", "convcheck", *map(str, arguments)], cwd)


def cost_of(command: list[str], cwd: Path) -> Cost:
    own = 0
    with tempfile.TemporaryFile("w+") as log:
        began, busy = time.perf_counter(), _busy()
        process = psutil.Popen(
            command, cwd=cwd, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, stderr=subprocess.STDOUT
        )
        ended = None
        while ended is None:
            with contextlib.suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
            with contextlib.suppress(psutil.TimeoutExpired):
                ended = process.wait(0.2)
        seconds, busy = time.perf_counter() - began, _busy() - busy
        if ended:
            log.seek(0)
            sys.exit(f"{command} exited with {ended}:\n{log.read()}")
    return Cost(seconds, busy, own / 2**20)
