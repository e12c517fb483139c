"""What `convcheck watch` adds to a job's time and peak memory, at its default interval."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed.measure import Ratio, Rounds

JOB = [sys.executable, str(Path(__file__).parents[1] / "watch" / "jobs.py"), "language"]
WATCH = [sys.executable, "-m", "convcheck", "watch", "--"]
OF_TIME = [*JOB, "12000", "--batch", "64"]
"""This takes about two minutes. The start, the first samples and the end cost a second, however short the job is."""
OF_MEMORY = {
    "a deep model": [*JOB, "4", "--layers", "24", "--batch", "256"],
    "a model whose logits take most of the memory": [*JOB, "4", "--batch", "32", "--vocabulary", "32768"],
}


def rounds(folder: Path) -> Rounds:
    """Peak memory hardly varies, so it is measured only once."""
    memory = []
    for name, job in OF_MEMORY.items():
        watched, plain = (run(x, folder)[1] for x in (WATCH + job, job))
        memory.append(Ratio(f"The same in the training process's peak memory: {name}", watched, plain, 1.2, "MiB"))
    while True:
        watched, plain = (run(x, folder)[0] for x in (WATCH + OF_TIME, OF_TIME))
        yield [Ratio("`watch` ÷ a plain run, in time: 12,000 steps of about 10 ms", watched, plain, 1.02), *memory]


def run(command: list[str], folder: Path) -> tuple[float, float]:
    """Return the seconds, and the peak MiB of the largest process as the kernel recorded it."""
    env, began = os.environ | {"OMP_NUM_THREADS": "1"}, time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}.")
    return time.perf_counter() - began, usage.ru_maxrss / 1024
