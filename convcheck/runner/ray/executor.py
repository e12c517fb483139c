"""The Ray executor, which finds the cluster, hands jobs to the driver process, and waits for them."""

from __future__ import annotations

import contextlib
import importlib.util
import ipaddress
import itertools
import os
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import psutil

from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Hardware, validate_device
from convcheck.runner.job import Cancelled, Ending, Job
from convcheck.runner.launch import start_helper
from convcheck.runner.scheduling import Slots

CLOSING_SECONDS = 15
_CLUSTER_LOST = Ending(
    "lost", detail="The run was lost, because the Ray cluster's head or this machine's node went down."
)

_CONNECT_TIMEOUT = 5


class RayExecutor:
    def __init__(self, process: subprocess.Popen[bytes], driver: Connection, hardware: Hardware, slots: int) -> None:
        self.hardware, self.slots = hardware, slots
        self._process, self._driver = process, driver
        self._slots = Slots(slots, [])
        self._tickets = itertools.count()
        self._waiting: dict[int, Future[Ending]] = {}
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._closed = self._driver_gone = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def run(self, job: Job, folder: Path) -> Ending:
        try:
            # Ray shares out cores and GPUs. These slots cap the number of jobs, and start the longest first.
            with self._slots.take(1, 0, job.cost):
                return self._submit(replace(job, cwd=os.path.abspath(job.cwd)), folder.absolute()).result()
        except Cancelled:
            return Ending("cancelled")

    def close(self) -> None:
        """End every job, and return once their processes are gone from every node that still answers."""
        self._closed = True
        self._slots.close()
        self._send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)
        self._process.kill()
        self._process.wait()
        self._listener.join()

    def _submit(self, job: Job, folder: Path) -> Future[Ending]:
        answer: Future[Ending] = Future()
        with self._lock:
            if self._driver_gone:
                answer.set_result(self._unanswered())
                return answer
            ticket = next(self._tickets)
            self._waiting[ticket] = answer
        self._send((ticket, job, folder))
        return answer

    def _send(self, order: tuple[int, Job, Path] | None) -> None:
        with self._sending, contextlib.suppress(OSError):  # if the driver has died, `_listen` ends the waiting jobs
            self._driver.send(order)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                ticket, ending = self._driver.recv()
                with self._lock:
                    self._waiting.pop(ticket).set_result(ending)
        with self._lock:
            self._driver_gone = True
            while self._waiting:
                self._waiting.popitem()[1].set_result(self._unanswered())
        with self._sending:
            self._driver.close()

    def _unanswered(self) -> Ending:
        return Ending("cancelled") if self._closed else _CLUSTER_LOST


def connect(address: str | None, device: str, jobs: int | None) -> RayExecutor:
    """Join the cluster at `address`, $RAY_ADDRESS, or else the one on this machine. Never start a cluster."""
    validate_device(device)
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--executor ray needs Ray. Install convcheck with its `ray` extra.")
    address = find_cluster(address)
    with tempfile.TemporaryFile() as log:
        process, driver = _start_driver(address, device, log)
        try:
            hardware, capacity = _wait_until_joined(process, driver, address, log)
        except BaseException:
            process.kill()
            process.wait()
            driver.close()
            raise
    return RayExecutor(process, driver, hardware, min(jobs or capacity, capacity))


def _start_driver(address: str, device: str, log: IO[bytes]) -> tuple[subprocess.Popen[bytes], Connection]:
    environment = os.environ | {"RAY_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, Ray would upload its driver's folder
    if is_loopback(address):
        # Despite its name, this stops Ray on Linux from replacing 127.0.0.1 with the address that routes to 8.8.8.8.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ours, drivers_end = Pipe()
    with drivers_end:
        # The driver starts in `/`, because Ray puts its driver's folder on every worker's sys.path.
        arguments = [address, device]
        process = start_helper(f"{__package__}.driver", drivers_end.fileno(), arguments, environment, "/", log)
    return process, ours


def _wait_until_joined(
    process: subprocess.Popen[bytes], driver: Connection, address: str, log: IO[bytes]
) -> tuple[Hardware, int]:
    """Return the cluster's hardware and how many jobs it can run at once, as the driver reports them."""
    try:
        answer: tuple[Hardware, int] | UsageError = driver.recv()
    except (EOFError, OSError):
        if process.wait() == -signal.SIGALRM:
            raise UsageError(
                f"The Ray cluster at {address} did not answer in time. Check with `ray status` that this is the "
                "address of its head, and that this machine is one of its nodes."
            ) from None
        log.seek(0)
        last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(
            f"Ray stopped while joining the cluster at {address}: {last or 'it gave no reason.'}"
        ) from None
    if isinstance(answer, UsageError):
        raise answer
    return answer


def find_cluster(address: str | None) -> str:
    """Return the HOST:PORT of a reachable head node. Ray's own search retries for minutes, and may start a cluster."""
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    joined = _list_joined_clusters()
    if address == "auto":
        if not joined:
            raise UsageError(
                "No Ray cluster is running on this machine. Start one with `ray start --head`, "
                "or join one with `ray start --address HOST:PORT`."
            )
        if len(joined) > 1:
            raise UsageError(f"Several Ray clusters run here: {', '.join(joined)}. Choose one with RAY_ADDRESS.")
        address = joined[0]
    try:
        socket.create_connection(_split_address(address), _CONNECT_TIMEOUT).close()
    except OSError as error:
        raise UsageError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. "
            "Check the address, or start one there with `ray start --head`."
        ) from None
    if not joined:
        raise UsageError(
            f"This machine is not a node of the Ray cluster at {address}. Run convcheck on one that is, "
            f"or join without taking jobs: `ray start --address {address} --num-cpus 0 --num-gpus 0`."
        )
    return address


def is_loopback(address: str) -> bool:
    host, _ = _split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise UsageError(f"A Ray address is the HOST:PORT that `ray start --head` prints, not {address!r}.")


def _list_joined_clusters() -> list[str]:
    option = "--gcs-address="
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    raylets = [command for command in commands if command and os.path.basename(command[0]) == "raylet"]
    return sorted({word.removeprefix(option) for command in raylets for word in command if word.startswith(option)})
