"""Sends a job to a node, and to another if that one is lost."""

from __future__ import annotations

import importlib
import pickle
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray import exceptions

from convcheck import __version__
from convcheck.runner.job import Ending, Job
from convcheck.runner.launch import CannotStart, on_full_disk
from convcheck.runner.ray import transfer
from convcheck.runner.ray.nodes import cores_to_ask, wrong_version
from convcheck.runner.ray.survey import living_nodes
from convcheck.runner.slots import Closed
from convcheck.sandbox.changes import output_disk_is_full

MOST_LOSSES = 3
_ROLL_CALL_SECONDS = 1


class _Lost(Exception):
    pass


class Dispatcher:
    def __init__(self) -> None:
        # Nested for the survey's reason: a node that joined after the survey may have any convcheck, or none.
        def convcheck_job(wanted: str, job: bytes, shipment: list[Any]) -> Any:
            try:
                version = importlib.import_module("convcheck").__version__
            except (ImportError, AttributeError):
                version = None
            if version != wanted:
                return ray.util.get_node_ip_address(), version, None
            run = importlib.import_module("convcheck.runner.ray.worker").run
            return ray.util.get_node_ip_address(), version, run(pickle.loads(job), *shipment)

        # Ray's own retries are off: they would wait for ever for a node that is gone.
        self._task = ray.remote(max_retries=0, max_calls=0, scheduling_strategy="SPREAD")(convcheck_job)
        self._closed = threading.Event()
        self._packing = threading.Lock()
        self._shipments: dict[str, ray.ObjectRef[Any]] = {}

    def run(self, job: Job, folder: Path) -> Ending:
        try:
            return self._run(job, folder)
        except Closed:
            return Ending("cancelled")
        except CannotStart as error:
            return Ending("unstarted", detail=str(error))
        except OSError as error:
            return Ending("unstarted", detail=f"{error.strerror} ({error.filename or folder}).")

    def close(self) -> None:
        self._closed.set()

    def _run(self, job: Job, folder: Path) -> Ending:
        for losses in range(MOST_LOSSES):
            cores = cores_to_ask(job, living_nodes())
            if not cores and losses:
                return Ending("lost", detail=" with its Ray node, and no node that is left can run it")
            if not cores:
                raise CannotStart(f"no node of the Ray cluster offers {job.gpus} GPU(s) and a CPU.")
            try:
                ending, files = self._attempt(job, cores)
            except _Lost:
                continue
            with on_full_disk(output_disk_is_full(folder)):
                transfer.deliver(files, folder)
            return ending
        return Ending("lost", detail=f" on a Ray node {MOST_LOSSES} times in a row")

    def _attempt(self, job: Job, cores: int) -> tuple[Ending, dict[str, bytes]]:
        shipment = [self._shipment(job.cwd)]  # in a list, or Ray would load it for every job
        if self._closed.is_set():
            raise Closed
        sized = self._task.options(num_cpus=cores, num_gpus=round(job.gpus * job.gpu_share, 4))
        task = sized.remote(__version__, pickle.dumps(job), shipment)
        self._wait(task, job, cores)
        try:
            node, version, result = ray.get(task)
        except exceptions.OutOfMemoryError:
            # The job's own doing, and it would do the same to the next node.
            return Ending("lost", detail=" by Ray, because its node was short of memory"), {}
        except exceptions.RayTaskError as error:
            raise CannotStart(f"its Ray worker raised {error.cause!r}.") from None
        except (exceptions.NodeDiedError, exceptions.WorkerCrashedError, exceptions.ObjectLostError):
            # A job's own crash never comes this way: it runs under a keeper, and the worker reports it.
            raise _Lost from None
        if result is None:
            raise CannotStart(wrong_version(node, version))
        ending, files = result
        return ending, files

    def _wait(self, task: ray.ObjectRef[Any], job: Job, cores: int) -> None:
        roll_call = time.monotonic()
        while not ray.wait([task], timeout=0.1)[0]:
            if self._closed.is_set():
                while not ray.wait([task], timeout=0)[0]:  # the worker answers once the job's processes are gone
                    ray.cancel(task)
                    ray.wait([task], timeout=5)
                raise Closed
            if time.monotonic() - roll_call > _ROLL_CALL_SECONDS:
                roll_call = time.monotonic()
                if cores_to_ask(job, living_nodes()) < cores:
                    ray.cancel(task)
                    raise _Lost

    def _shipment(self, cwd: str) -> ray.ObjectRef[Any]:
        with self._packing:
            if cwd not in self._shipments:
                self._shipments[cwd] = ray.put(transfer.pack(Path(cwd)))
            return self._shipments[cwd]
