"""What is installed. torch is asked in a process of its own, since a broken one may crash."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import convcheck
from convcheck.core import nvidia_smi
from convcheck.core.formats import FORMATS, PRECISIONS
from convcheck.runner.hardware import Gpu, default_jobs, detect
from convcheck.runner.local import detect_guard_level
from convcheck.sandbox.policy import Level


@dataclass(frozen=True)
class Item:
    name: str
    state: str
    broken: bool = False
    """Whether convcheck cannot work without a repair."""


_TORCH = """
import torch, torchvision
assert torch.__version__ >= "2.11", f"torch {torch.__version__} is older than 2.11"
print(f"{torch.__version__}, torchvision {torchvision.__version__}, CUDA {torch.version.cuda or 'not built in'}")
from convcheck.observe import private
print("; ".join(private.list_lost_features()))
print(torch.backends.cpu.get_cpu_capability())
d = torch.distributed
print(", ".join(name for name in ("gloo", "nccl") if d.is_available() and d.is_backend_available(name)) or "none")
"""


_GUARDS = {
    Level(overlays=True, interception=True): "overlay mounts, and interception of system calls",
    Level(overlays=True): "overlay mounts",
    Level(interception=True): "interception of system calls",
    Level(): "Python's own calls only: C code and child processes can change your files",
}


def _ask(code: str) -> tuple[bool, list[str]]:
    code = f"import sys; sys.path.append({str(Path(convcheck.__file__).parents[1])!r})\n{code}"
    answer = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    lines = (answer.stderr if answer.returncode else answer.stdout).splitlines()
    return answer.returncode == 0, lines or [f"it exited with code {answer.returncode}"]


def _installed(package: str, extra: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"missing: install convcheck with its `{extra}` extra"


def _described(gpu: Gpu) -> str:
    lacking = [name for name in PRECISIONS if gpu.major < FORMATS[name].gpu_major]
    return f"{gpu.name} (no native {' or '.join(lacking)})" if lacking else gpu.name


def examine() -> list[Item]:
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(_ask, _TORCH)
        hardware = detect("auto")
    works, said = asked.result()
    versions, losses, instructions, back_ends = (
        said[-4:] if works else (f"broken: {said[-1]}", "unknown", "", "unknown")
    )
    gpus = ", ".join(_described(gpu) for gpu in hardware.gpus)
    if gpus and (cards := nvidia_smi.ask().cards):
        gpus += f", driver {cards[0].driver}."
    gpus = " ".join(filter(None, [gpus, *hardware.unusable]))
    xla = hardware.no_xla or f"jax {_installed('jax', 'xla')} on {hardware.device}"
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")
    return [
        Item("convcheck", convcheck.__version__),
        Item("python", f"{platform.python_version()} ({sys.executable})"),
        Item("torch", versions, broken=not works),
        Item("torch's private names", losses or "all that convcheck uses are there"),
        Item(
            "CPU",
            f"{platform.machine()} {instructions}, {hardware.cores} cores, {default_jobs(hardware, 1)} jobs at once",
        ),
        Item("GPUs", gpus or "none: cases run on the CPU, and tf32 cases are skipped"),
        Item("DDP", back_ends),
        Item("XLA", xla),
        Item("inductor", f"C++ compiler {compiler}" if compiler else "missing: on a CPU it needs a C++ compiler"),
        Item("file guard", _GUARDS[detect_guard_level()]),
        Item("Ray", _installed("ray", "ray")),
    ]
