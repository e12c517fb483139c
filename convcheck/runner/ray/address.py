"""Finds the cluster. Ray's own search retries for minutes, and may start a cluster instead."""

from __future__ import annotations

import ipaddress
import os
import socket
from urllib.parse import urlsplit

import psutil

from convcheck.core.errors import UsageError

_KNOCK_SECONDS = 5


def find(address: str | None) -> str:
    """The HOST:PORT of a head that answers."""
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    joined = _clusters_of_this_machine()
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
        socket.create_connection(_split(address), _KNOCK_SECONDS).close()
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
    host, _ = _split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise UsageError(f"A Ray address is the HOST:PORT that `ray start --head` prints, not {address!r}.")


def _clusters_of_this_machine() -> list[str]:
    option = "--gcs-address="
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    raylets = [command for command in commands if command and os.path.basename(command[0]) == "raylet"]
    return sorted({word.removeprefix(option) for command in raylets for word in command if word.startswith(option)})
