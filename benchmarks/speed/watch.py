"""What `convcheck watch` adds to a job's time and peak memory, at its default interval.

A machine's speed varies from minute to minute by far more than the 2% that is to be measured. So the plain and the
watched job run at the same time, each on one core with all that it starts, and they swap cores every second. The judge
therefore takes its time from the watched job, as it would on a machine with no core to spare.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.speed.measure import Ratio, Rounds

JOB = [sys.executable, str(Path(__file__).parents[1] / "watch" / "jobs.py"), "language"]
WATCH = [sys.executable, "-m", "convcheck", "watch", "--"]
OF_TIME = [*JOB, "12000", "--batch", "64"]
"""This takes about two minutes. The start, the first samples and the end cost the same however short the job is."""
SECONDS_PER_SWAP = 1.0
OF_MEMORY = {
    "a deep model": [*JOB, "4", "--layers", "24", "--batch", "256"],
    "a model whose logits take most of the memory": [*JOB, "4", "--batch", "32", "--vocabulary", "32768"],
}


def rounds(folder: Path) -> Rounds:
    """Peak memory hardly varies, so it is measured only once."""
    memory = []
    for name, job in OF_MEMORY.items():
        watched, plain = (measure_peak_mib(x, folder) for x in (WATCH + job, job))
        memory.append(Ratio(f"The same in the training process's peak memory: {name}", watched, plain, 1.2, "MiB"))
    while True:
        watched, plain = race([WATCH + OF_TIME, OF_TIME], folder)
        yield [Ratio("`watch` ÷ a plain run, in time: 12,000 steps of about 10 ms", watched, plain, 1.02), *memory]


def start(command: list[str], folder: Path) -> subprocess.Popen[bytes]:
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def require_success(process: subprocess.Popen[bytes]) -> None:
    if process.returncode:
        sys.exit(f"{process.args!r} exited with {process.returncode}.")


def measure_peak_mib(command: list[str], folder: Path) -> float:
    """Return the peak of the largest process, as the kernel recorded it."""
    process = start(command, folder)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    require_success(process)
    return usage.ru_maxrss / 1024


def race(commands: list[list[str]], folder: Path) -> list[float]:
    """Return the seconds of each command, from its start to its exit."""
    cores = sorted(os.sched_getaffinity(0))[: len(commands)]
    if len(cores) < len(commands):
        sys.exit(f"This benchmark needs {len(commands)} cores.")
    running = [start(x, folder) for x in commands]
    began = next_swap = time.perf_counter()
    seconds: dict[int, float] = {}
    try:
        while len(seconds) < len(commands):
            if time.perf_counter() >= next_swap:
                cores, next_swap = [*cores[1:], cores[0]], next_swap + SECONDS_PER_SWAP
                for process, core in zip(running, cores, strict=True):
                    pin(process.pid, core)
            time.sleep(0.05)
            for at, process in enumerate(running):
                if at not in seconds and process.poll() is not None:
                    require_success(process)
                    seconds[at] = time.perf_counter() - began
                    # An idle core would leave its share of the caches to the slower command.
                    running[at] = start(OF_TIME, folder)
                    pin(running[at].pid, cores[at])
    finally:
        for process in running:
            process.terminate()
            process.wait()
    return [seconds[at] for at in range(len(commands))]


def pin(pid: int, core: int) -> None:
    """Move every thread of the process and of its descendants to the core. New ones inherit it."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})
