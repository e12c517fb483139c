"""What is installed. torch and jax are asked in processes of their own, since a broken one may crash."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata

import convcheck
from convcheck.execute.hardware import default_jobs, detect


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
print(torch.backends.cpu.get_cpu_capability())
d = torch.distributed
print(", ".join(name for name in ("gloo", "nccl") if d.is_available() and d.is_backend_available(name)) or "none")
"""
_JAX = "import jax; print(jax.__version__, 'on', jax.devices()[0].platform)"


def _ask(code: str, **env: str) -> tuple[bool, list[str]]:
    answer = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, env=os.environ | env)
    lines = (answer.stderr if answer.returncode else answer.stdout).splitlines()
    return answer.returncode == 0, lines or [f"it exited with code {answer.returncode}"]


def _installed(package: str, extra: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"missing: install convcheck with its `{extra}` extra"


def examine() -> list[Item]:
    hardware = detect("auto")
    with ThreadPoolExecutor() as pool:
        # Naming the platform keeps jax from probing for a TPU.
        jax = pool.submit(_ask, _JAX, JAX_PLATFORMS=hardware.device) if hardware.has_jax else None
        works, said = _ask(_TORCH)
    versions, instructions, back_ends = said[-3:] if works else (f"broken: {said[-1]}", "", "unknown")
    gpus = ", ".join(gpu.name + " (no native bf16)" * (gpu.major < 8) for gpu in hardware.gpus)
    xla = _installed("jax", "xla")
    if jax:
        xla = (
            f"jax {jax.result()[1][-1]}"
            if jax.result()[0]
            else f"jax {xla} cannot run on {hardware.device}: {jax.result()[1][-1]}"
        )
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")
    return [
        Item("convcheck", convcheck.__version__),
        Item("python", f"{platform.python_version()} ({sys.executable})"),
        Item("torch", versions, broken=not works),
        Item(
            "CPU",
            f"{platform.machine()} {instructions}, {hardware.cores} cores, {default_jobs(hardware, 1)} jobs at once",
        ),
        Item("GPUs", gpus or "none: cases run on the CPU, and tf32 cases are skipped"),
        Item("DDP", back_ends),
        Item("XLA", xla),
        Item("inductor", f"C++ compiler {compiler}" if compiler else "missing: on a CPU it needs a C++ compiler"),
        Item("Ray", _installed("ray", "ray")),
    ]
