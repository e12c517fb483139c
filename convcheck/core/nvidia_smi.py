"""Asks nvidia-smi which GPUs this machine has, whether or not torch can use them."""

from __future__ import annotations

import functools
import subprocess
from dataclasses import dataclass, field

_SECONDS = 60


@dataclass(frozen=True)
class Card:
    name: str
    driver: str


@dataclass(frozen=True)
class Answer:
    cards: list[Card] = field(default_factory=list)
    error: str = ""
    """nvidia-smi's error message. It is empty if nvidia-smi worked or is not installed."""


@functools.cache
def ask() -> Answer:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except OSError:
        return Answer()
    except subprocess.TimeoutExpired:
        return Answer(error=f"no answer in {_SECONDS} s")
    if done.returncode:
        return Answer(error=(done.stdout + done.stderr).strip().partition("\n")[0] or f"exit code {done.returncode}")
    return Answer([Card(*line.rsplit(", ", 1)) for line in done.stdout.splitlines() if ", " in line])
