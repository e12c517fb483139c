"""Runs one job inside a Ray worker. The worker's LocalExecutor, and so its fork server, serves its next job too."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from convcheck.runner.job import Ending, Job
from convcheck.runner.launch import CannotStart, on_full_disk
from convcheck.runner.local import LocalExecutor
from convcheck.runner.ray import transfer
from convcheck.sandbox.changes import scratch_disk_is_full

ENVIRONMENT = {
    # Ray would SIGKILL the keepers when a worker exits, and only they can find all that a job has started.
    "RAY_kill_child_processes_on_worker_exit": "0",
    # The survey must see every GPU of the node. A job is shown only its own, by LocalExecutor.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
_SHUTDOWN_SECONDS = 2


def run(job: Job, shipment: ray.ObjectRef[Any]) -> tuple[Ending, dict[str, bytes]]:
    """`shipment` is the working folder, in Ray's object store."""
    try:
        with on_full_disk(scratch_disk_is_full(f"{tempfile.gettempdir()} on its Ray node")):
            cwd = _unpacked(shipment, Path(job.cwd).name)
    except CannotStart as error:
        return Ending("unstarted", detail=str(error)), {}
    gpus = tuple(map(str, ray.get_gpu_ids()))
    with tempfile.TemporaryDirectory(dir=_home()) as folder:
        ending = _until_cancelled(_executor(gpus), replace(job, cwd=str(cwd)), Path(folder))
        if ending.status == "lost" or ending.code in (-signal.SIGKILL, -signal.SIGTERM):
            # A node that is going down may kill the job just before this worker. That must not pass for a crash.
            time.sleep(_SHUTDOWN_SECONDS)
        detail = ending.detail.replace(str(cwd), f"the node's copy of {job.cwd}")
        return replace(ending, detail=detail), transfer.collect(Path(folder))


def _until_cancelled(executor: LocalExecutor, job: Job, folder: Path) -> Ending:
    """Returns only once the job's processes are gone: the driver takes the task's end for that."""
    raylet, task = os.getppid(), ray.get_runtime_context()
    # Ray cancels with one KeyboardInterrupt, and never repeats it. None arrives on a node that was started with SIGINT
    # ignored, as a shell's background jobs are, and elsewhere it can cut short the wait for the job. So we ask instead.
    with _uninterrupted(), ThreadPoolExecutor(1) as thread:
        running = thread.submit(executor.run, job, folder)
        while not wait([running], timeout=0.1).done:
            if os.getppid() != raylet:
                # Ray takes a raylet that nobody has reaped for alive. The keeper ends the job when we are gone.
                os._exit(1)
            if task.is_canceled():
                _executor.cache_clear()
                executor.close()
        return running.result()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: None)  # not SIG_IGN, which the job would inherit
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@functools.cache
def _executor(gpus: tuple[str, ...]) -> LocalExecutor:
    return LocalExecutor(1, list(gpus))


def _unpacked(shipment: ray.ObjectRef[Any], name: str) -> Path:
    folder = _home() / shipment.hex() / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=_home()) as draft:
            transfer.unpack(ray.get(shipment), Path(draft, "whole"))
            folder.parent.mkdir(exist_ok=True)
            Path(draft, "whole").rename(folder)
    return folder


@functools.cache
def _home() -> Path:
    """A folder that goes when this process does. Ray ends workers without running their exit handlers."""
    home = Path(tempfile.mkdtemp(prefix="convcheck-node-")).resolve()
    end_of_file, _held_until_death = os.pipe()
    subprocess.Popen(
        # The second try is for what a job wrote in its last moments.
        ["/bin/sh", "-c", 'read _; rm -rf "$0" || { sleep 2; rm -rf "$0"; }', home],
        stdin=end_of_file,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(end_of_file)
    return home
