"""Finds this machine's cores and usable GPUs. torch and jax are tried in subprocesses, and only if a GPU may exist."""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from convcheck.core import nvidia_smi
from convcheck.core.errors import UsageError

_MEMORY_PER_JOB = {"cpu": 1.5 * 2**30, "cuda": 3 * 2**30}  # CUDA's libraries also use host memory
_TRIAL_TIMEOUT = 300
_TRIAL_SCRIPT = Path(__file__).with_name("gpu_trial.py")
_ROCM = "torch is built for ROCm, and convcheck supports only CUDA"
_AMD_DEVICE_FILE = Path("/dev/kfd")


@dataclass(frozen=True)
class Gpu:
    id: str
    """The GPU's name in CUDA_VISIBLE_DEVICES."""
    name: str
    major: int
    """The major version of its compute capability."""


@dataclass(frozen=True)
class Hardware:
    device: str
    cores: int
    gpus: list[Gpu] = field(default_factory=list)
    no_xla: str | None = None
    """Why XLA cannot run on the device, and how to install it. None if it can."""
    no_nccl: str | None = None
    """Why DDP cannot run on the GPUs. None if it can."""
    unusable: list[str] = field(default_factory=list)
    """A message for each GPU that is present but cannot be used."""


def validate_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"The device must be auto, cpu or cuda, not {device!r}.")


def detect(device: str) -> Hardware:
    """Return the hardware that `--device` selects. Raise UsageError if that is cuda and no GPU works."""
    validate_device(device)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    has_jax = importlib.util.find_spec("jax") is not None
    no_jax = None if has_jax else f"XLA needs jax, which is convcheck's `xla` extra. {_install_advice('jax')}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if device == "cpu" or hidden or not (shutil.which("nvidia-smi") or _device_files() or os.path.exists("/dev/dxg")):
        has_rocm = device != "cpu" and not hidden and _has_rocm()
        if device == "cuda":
            why = "CUDA_VISIBLE_DEVICES hides every GPU" if hidden else "this machine has no NVIDIA driver"
            raise UsageError(
                f"--device cuda was asked for, but {_ROCM if has_rocm else why}. Use --device cpu or auto."
            )
        unusable = [f"The AMD GPU cannot be used: {_ROCM}."] if has_rocm else []
        return Hardware("cpu", cores, no_xla=no_jax, unusable=unusable)

    torch = _ask("torch")
    gpus, unusable = _split_usable_gpus(torch)
    if not gpus:
        if device == "cuda":
            why = " ".join(unusable) or f"torch finds no GPU: {torch.get('error')}."
            raise UsageError(f"--device cuda was asked for, but no GPU can be used. {why} Use --device cpu or auto.")
        return Hardware("cpu", cores, no_xla=no_jax, unusable=unusable)
    no_xla = None
    # jax is tried after torch has exited, since a GPU in exclusive-process mode admits one process at a time.
    if jax_error := _ask("jax").get("error") if has_jax else "it is not installed":
        plugin = _install_advice(f"jax[cuda{torch['cuda'].partition('.')[0]}]")
        no_xla = f"XLA needs a jax that can reach the GPU, which is convcheck's `cuda` extra: {jax_error}. {plugin}"
    no_nccl = (
        None if torch["nccl"] else "DDP on a GPU needs NCCL, and this build of torch has none. Install one from PyPI."
    )
    return Hardware("cuda", cores, gpus, no_xla, no_nccl, unusable)


def default_jobs(hardware: Hardware, threads: int) -> int:
    room = int(psutil.virtual_memory().available / _MEMORY_PER_JOB[hardware.device])
    return max(1, min(hardware.cores // threads, room))


def _install_advice(requirement: str) -> str:
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', requirement])}"


def _device_files() -> list[str]:
    return sorted(glob.glob("/dev/nvidia[0-9]*"))


def _has_rocm() -> bool:
    """Whether torch could use an AMD GPU here. The device file alone also exists for a laptop's integrated graphics."""
    torch = importlib.util.find_spec("torch") if _AMD_DEVICE_FILE.exists() else None
    return bool(torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_hip.so").exists())


def _ask(library: str) -> dict[str, Any]:
    """Run `gpu_trial.py` for the library, and return its result. Any failure is reported under "error"."""
    command = [sys.executable, "-P", str(_TRIAL_SCRIPT), library]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_TIMEOUT)
    except subprocess.TimeoutExpired:
        return {"error": f"{library} gave no answer in {_TRIAL_TIMEOUT} s"}
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        return {"error": last or f"{library} crashed with code {done.returncode}"}
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return answer


def _split_usable_gpus(torch: dict[str, Any]) -> tuple[list[Gpu], list[str]]:
    """Return the GPUs on which a kernel ran, and a message for each of the others."""
    cards, visible = torch.get("cards", []), os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [part.strip() for part in visible.split(",")] if visible else map(str, range(len(cards)))
    gpus, unusable = [], []
    for id_, card in zip(ids, cards, strict=False):
        if card["error"]:
            unusable.append(f"GPU {id_} ({card['name']}) cannot be used: {card['error']}.")
        else:
            gpus.append(Gpu(id_, card["name"], card["major"]))
    if cards:
        return gpus, unusable
    driver = nvidia_smi.ask()
    reason = torch.get("error", "") + (f" (CUDA_VISIBLE_DEVICES is {visible})" if visible else "")
    for card in dict.fromkeys(driver.cards):
        unusable.append(f"The {card.name} (driver {card.driver}) cannot be used: {reason}.")
    if not driver.cards and (files := _device_files()):
        smi_error = f" nvidia-smi: {driver.error.rstrip('.')}." if driver.error else ""
        unusable.append(f"The GPU at {files[0]} cannot be used: {reason}.{smi_error}")
    return gpus, unusable
