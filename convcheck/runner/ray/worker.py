"""Runs one job inside a Ray worker. The worker reuses its LocalExecutor and fork server for its next job."""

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

from convcheck.runner.job import CannotStart, Ending, Job
from convcheck.runner.launch import on_full_disk
from convcheck.runner.local import LocalExecutor
from convcheck.runner.ray import transfer
from convcheck.sandbox.scratch import describe_full_scratch_disk

ENVIRONMENT = {
    # Ray would SIGKILL the supervisors when a worker exits, and only they can find every process of a job.
    "RAY_kill_child_processes_on_worker_exit": "0",
    # The hardware survey needs every GPU of the node. LocalExecutor sets CUDA_VISIBLE_DEVICES for each job.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
_SHUTDOWN_SECONDS = 2


def run(job: Job, packed: ray.ObjectRef[Any]) -> tuple[Ending, dict[str, bytes]]:
    """Return the job's ending and its output files. `packed` is the working folder, in Ray's object store."""
    try:
        with on_full_disk(describe_full_scratch_disk(f"{tempfile.gettempdir()} on its Ray node")):
            cwd = _unpack_once(packed, Path(job.cwd).name)
    except CannotStart as error:
        return Ending("unstarted", detail=str(error)), {}
    gpus = tuple(map(str, ray.get_gpu_ids()))
    with tempfile.TemporaryDirectory(dir=_worker_folder()) as folder:
        ending = _run_until_cancelled(_executor(gpus), replace(job, cwd=str(cwd)), Path(folder))
        if ending.status == "lost" or ending.code in (-signal.SIGKILL, -signal.SIGTERM):
            # A node that is going down may kill the job just before this worker. Wait, so as not to report a crash.
            time.sleep(_SHUTDOWN_SECONDS)
        detail = ending.detail.replace(str(cwd), f"the node's copy of {job.cwd}")
        return replace(ending, detail=detail), transfer.collect(Path(folder))


def _run_until_cancelled(executor: LocalExecutor, job: Job, folder: Path) -> Ending:
    """Return only once the job's processes are gone, since the driver assumes that they are when the task ends."""
    raylet, task = os.getppid(), ray.get_runtime_context()
    # Ray cancels a task with a single KeyboardInterrupt. It never arrives on a node that ignores SIGINT, as a shell's
    # background jobs do, and elsewhere it can cut short the wait for the job. So this loop polls instead.
    with _uninterrupted(), ThreadPoolExecutor(1) as thread:
        running = thread.submit(executor.run, job, folder)
        while not wait([running], timeout=0.1).done:
            if os.getppid() != raylet:
                # The raylet has died, which Ray misses until it is reaped. Exiting makes the supervisor end the job.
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


def _unpack_once(packed: ray.ObjectRef[Any], name: str) -> Path:
    folder = _worker_folder() / packed.hex() / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=_worker_folder()) as draft:
            transfer.unpack(ray.get(packed), Path(draft, "whole"))
            folder.parent.mkdir(exist_ok=True)
            Path(draft, "whole").rename(folder)
    return folder


@functools.cache
def _worker_folder() -> Path:
    """Return a folder that is removed when this process dies. Ray ends workers without running exit handlers."""
    home = Path(tempfile.mkdtemp(prefix="convcheck-node-")).resolve()
    end_of_file, _held_until_death = os.pipe()
    subprocess.Popen(
        # The second `rm` removes files that a job was still writing during the first.
        ["/bin/sh", "-c", 'read _; rm -rf "$0" || { sleep 2; rm -rf "$0"; }', home],
        stdin=end_of_file,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(end_of_file)
    return home
