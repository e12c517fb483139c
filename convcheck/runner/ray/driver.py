"""Ray's driver, which runs in a process of its own, surveys the nodes, and sends each job to one of them.

Ray prints from C++, takes over signals, and exits its process when the head node is lost. None of that may affect
convcheck's process. If convcheck dies for any reason, this process reads end-of-file and cancels every job.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from convcheck import __version__
from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Hardware
from convcheck.runner.job import Cancelled, CannotStart, Ending, Job
from convcheck.runner.launch import on_full_disk
from convcheck.runner.ray import transfer, worker
from convcheck.runner.ray.executor import CLOSING_SECONDS
from convcheck.runner.ray.nodes import Node, Survey, combine_hardware, count_cores_to_request, describe_wrong_version
from convcheck.sandbox.scratch import describe_full_output_disk

_JOINING_SECONDS = 15
_SURVEY_SECONDS = 120  # a node with GPUs imports torch, perhaps from a cold disk
_MAX_ATTEMPTS = 3
_NODE_CHECK_SECONDS = 1


def main() -> None:
    convcheck, (address, device) = Connection(int(sys.argv[1])), sys.argv[2:]
    try:
        convcheck.send(_join(address, device))
    except UsageError as error:
        convcheck.send(error)
    else:
        _serve(convcheck)
    ray.shutdown()
    os._exit(0)


def _join(address: str, device: str) -> tuple[Hardware, int]:
    """Join the cluster, and return its hardware and how many jobs it can run at once."""
    # Ray's calls accept no timeout. SIGALRM kills this process instead, and convcheck reports the timeout.
    signal.alarm(_JOINING_SECONDS)
    try:
        ray.init(address, log_to_driver=False, runtime_env={"env_vars": worker.ENVIRONMENT})
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"The Ray cluster at {address} cannot be joined: {reason}") from None
    signal.alarm(_SURVEY_SECONDS)
    surveys = _survey_nodes(_list_live_nodes(), device)
    signal.alarm(0)
    hardware = combine_hardware(surveys, device)
    return hardware, sum(node.cores for node in surveys if node.gpus or not hardware.gpus)


def _serve(convcheck: Connection) -> None:
    """Run each job that convcheck sends, in a thread of its own, until convcheck disconnects."""
    dispatcher, sending = _Dispatcher(), threading.Lock()

    def answer(ticket: int, job: Job, folder: Path) -> None:
        try:
            ending = dispatcher.run(job, folder)
        except Exception as error:  # a thread in convcheck waits for an ending, whatever Ray raises
            ending = Ending("unstarted", detail=f"Ray raised {type(error).__name__}: {' '.join(str(error).split())}")
        with sending, contextlib.suppress(OSError):
            convcheck.send((ticket, ending))

    threads: list[threading.Thread] = []
    with contextlib.suppress(EOFError, OSError):
        while order := convcheck.recv():
            threads = [*filter(threading.Thread.is_alive, threads), threading.Thread(target=answer, args=order)]
            threads[-1].start()
    signal.alarm(CLOSING_SECONDS)  # a hung node must not keep the driver alive; its workers end when the driver does
    dispatcher.close()
    for thread in threads:
        thread.join()


def _list_live_nodes() -> list[Node]:
    """Return the live nodes that offer a CPU, and so can take jobs."""
    nodes = []
    for node in ray.nodes():
        cores, gpus = (int(node.get("Resources", {}).get(name, 0)) for name in ("CPU", "GPU"))
        if node["Alive"] and cores:
            nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], cores, gpus))
    return nodes


def _survey_nodes(nodes: list[Node], device: str) -> dict[Node, Survey]:
    """Ask each node for its version of convcheck and its hardware."""

    # Ray sends a nested function as code, so it also runs where convcheck is missing or different.
    def inspect_node(wanted: str, device: str) -> tuple[str | None, Any]:
        try:
            import convcheck

            if convcheck.__version__ != wanted:
                return convcheck.__version__, None
            from convcheck.runner.hardware import detect
        except (ImportError, AttributeError):
            return None, None
        return wanted, detect(device)

    task = ray.remote(inspect_node)
    asked = {
        node: task.options(
            num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote(__version__, "auto" if node.gpus and device != "cpu" else "cpu")
        for node in nodes
    }
    surveys = {}
    for node, answer in asked.items():
        try:
            surveys[node] = Survey(*ray.get(answer))
        except ray.exceptions.RayTaskError as error:
            raise UsageError(f"convcheck does not work on Ray node {node.name}: {error.cause!r}.") from None
        except ray.exceptions.RayError:
            continue  # the node has died, although Ray still listed it as alive
    return surveys


class _WorkerLost(Exception):
    """A job's worker or node died, so the job may be tried elsewhere."""


class _Dispatcher:
    """Sends a job to a node, and to another if that node is lost."""

    def __init__(self) -> None:
        # Nested, so that Ray sends its code: a node that joins later may have another convcheck, or none.
        def convcheck_job(wanted: str, job: bytes, packed: list[Any]) -> Any:
            try:
                version = importlib.import_module("convcheck").__version__
            except (ImportError, AttributeError):
                version = None
            if version != wanted:
                return ray.util.get_node_ip_address(), version, None
            run = importlib.import_module("convcheck.runner.ray.worker").run
            return ray.util.get_node_ip_address(), version, run(pickle.loads(job), *packed)

        # Ray's own retries are off: they would wait forever for a node that is gone.
        self._task = ray.remote(max_retries=0, max_calls=0, scheduling_strategy="SPREAD")(convcheck_job)
        self._closed = threading.Event()
        self._packing = threading.Lock()
        self._packed_folders: dict[str, ray.ObjectRef[Any]] = {}

    def run(self, job: Job, folder: Path) -> Ending:
        try:
            return self._run(job, folder)
        except (Cancelled, CannotStart, OSError) as error:
            return Ending.from_error(error, folder)

    def close(self) -> None:
        self._closed.set()

    def _run(self, job: Job, folder: Path) -> Ending:
        for losses in range(_MAX_ATTEMPTS):
            cores = count_cores_to_request(job, _list_live_nodes())
            if not cores and losses:
                return Ending("lost", detail="The run's Ray node went down, and no remaining node can run it.")
            if not cores:
                raise CannotStart(f"no node of the Ray cluster offers {job.gpus} GPU(s) and a CPU.")
            try:
                ending, files = self._attempt(job, cores)
            except _WorkerLost:
                continue
            with on_full_disk(describe_full_output_disk(folder)):
                transfer.deliver(files, folder)
            return ending
        return Ending("lost", detail=f"The run's Ray worker died {_MAX_ATTEMPTS} times in a row.")

    def _attempt(self, job: Job, cores: int) -> tuple[Ending, dict[str, bytes]]:
        packed = [self._pack(job.cwd)]  # Ray would fetch a bare ObjectRef argument for every job
        if self._closed.is_set():
            raise Cancelled
        sized = self._task.options(num_cpus=cores, num_gpus=round(job.gpus * job.gpu_share, 4))
        task = sized.remote(__version__, pickle.dumps(job), packed)
        self._wait(task, job, cores)
        try:
            node, version, result = ray.get(task)
        except exceptions.OutOfMemoryError:
            # The job itself is the cause, so another node would fare no better.
            return Ending("lost", detail="Ray killed the run, because its node was short of memory."), {}
        except exceptions.RayTaskError as error:
            raise CannotStart(f"its Ray worker raised {error.cause!r}.") from None
        except (exceptions.NodeDiedError, exceptions.WorkerCrashedError, exceptions.ObjectLostError):
            # A job's own crash never raises these: the job runs under a supervisor, and the worker returns its ending.
            raise _WorkerLost from None
        if result is None:
            raise CannotStart(describe_wrong_version(node, version))
        ending, files = result
        return ending, files

    def _wait(self, task: ray.ObjectRef[Any], job: Job, cores: int) -> None:
        last_check = time.monotonic()
        while not ray.wait([task], timeout=0.1)[0]:
            if self._closed.is_set():
                while not ray.wait([task], timeout=0)[0]:  # the worker answers once the job's processes are gone
                    ray.cancel(task)
                    ray.wait([task], timeout=5)
                raise Cancelled
            if time.monotonic() - last_check > _NODE_CHECK_SECONDS:
                last_check = time.monotonic()
                if count_cores_to_request(job, _list_live_nodes()) < cores:
                    ray.cancel(task)
                    raise _WorkerLost

    def _pack(self, cwd: str) -> ray.ObjectRef[Any]:
        with self._packing:
            if cwd not in self._packed_folders:
                self._packed_folders[cwd] = ray.put(transfer.pack(Path(cwd)))
            return self._packed_folders[cwd]
