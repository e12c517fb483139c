"""What `convcheck watch` adds to a job's time and peak memory, at its default interval."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.speed.measure import Ratio, Rounds, cost_of

JOB = [sys.executable, str(Path(__file__).parents[1] / "watch" / "jobs.py"), "language"]
WATCH = [sys.executable, "-m", "convcheck", "watch", "--"]
MANY_SHORT_STEPS = [*JOB, "30000"]
MANY_ACTIVATIONS = [*JOB, "6", "--layers", "24", "--batch", "768"]


def rounds(folder: Path) -> Rounds:
    while True:
        seconds = (cost_of(x, folder).seconds for x in (WATCH + MANY_SHORT_STEPS, MANY_SHORT_STEPS))
        watched, (plain,) = (measure_peaks(x, folder) for x in (WATCH + MANY_ACTIVATIONS, MANY_ACTIVATIONS))
        yield [
            Ratio("`watch` ÷ a plain run, in time: 30,000 steps of a few milliseconds", *seconds, 1.02),
            Ratio("The same in peak memory: the training process of a deeper model", max(watched), plain, 1.2, "MiB"),
            Ratio("The same with convcheck's own processes", sum(watched), plain, 1.2, "MiB"),
        ]


def measure_peaks(command: list[str], folder: Path) -> list[float]:
    """Return the peak resident MiB of each process. A sample's peak is brief, so this reads the kernel's record."""
    env, peaks = os.environ | {"OMP_NUM_THREADS": "1"}, {}
    top = psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while top.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for process in [top, *top.children()]:
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peaks[process.pid] = int(found[1]) / 1024
        time.sleep(0.2)
    if top.returncode:
        sys.exit(f"{command} exited with {top.returncode}.")
    return list(peaks.values())
