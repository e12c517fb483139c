"""What this machine can run. torch is asked in a process of its own, and only where a GPU may exist."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

import psutil

from convcheck.errors import UsageError

_MEMORY_PER_JOB = 1.5 * 2**30
_QUESTION = """
import json, torch
cards = [torch.cuda.get_device_properties(at) for at in range(torch.cuda.device_count())]
print(json.dumps([[card.name, card.major] for card in cards]))
"""


@dataclass(frozen=True)
class Gpu:
    id: str
    """As CUDA_VISIBLE_DEVICES names it."""
    name: str
    major: int


@dataclass(frozen=True)
class Hardware:
    device: str
    cores: int
    gpus: list[Gpu] = field(default_factory=list)
    has_jax: bool = False


def detect(device: str) -> Hardware:
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"The device must be auto, cpu or cuda, not {device!r}.")
    gpus = [] if device == "cpu" else _gpus()
    if device == "cuda" and not gpus:
        hidden = " CUDA_VISIBLE_DEVICES is set, and may hide it." if "CUDA_VISIBLE_DEVICES" in os.environ else ""
        raise UsageError(f"--device cuda was asked for, but torch finds no GPU here.{hidden} Use --device cpu or auto.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Hardware("cuda" if gpus else "cpu", cores, gpus, importlib.util.find_spec("jax") is not None)


def default_jobs(hardware: Hardware, threads: int) -> int:
    return max(1, min(hardware.cores // threads, int(psutil.virtual_memory().available / _MEMORY_PER_JOB)))


def _gpus() -> list[Gpu]:
    if not (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")):
        return []
    answer = subprocess.run([sys.executable, "-P", "-c", _QUESTION], capture_output=True, text=True)
    cards = json.loads(answer.stdout.splitlines()[-1]) if answer.returncode == 0 else []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [part.strip() for part in visible.split(",")] if visible else map(str, range(len(cards)))
    return [Gpu(id_, name, major) for id_, (name, major) in zip(ids, cards, strict=False)]
