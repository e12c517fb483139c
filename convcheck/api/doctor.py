"""`convcheck doctor`: what is installed, and what is missing.

torch is imported in a process of its own, because a broken installation may crash on import.
"""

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
from convcheck.runner.hardware import Gpu, Hardware, default_jobs, detect
from convcheck.runner.local import detect_guard_level
from convcheck.sandbox.policy import Level

_DESCRIBE_TORCH = """
import torch, torchvision
assert torch.__version__ >= "2.11", f"torch {torch.__version__} is older than 2.11"
print(f"{torch.__version__}, torchvision {torchvision.__version__}, CUDA {torch.version.cuda or 'not built in'}")
from convcheck.observe import private
print("; ".join(private.list_lost_features()))
print(torch.backends.cpu.get_cpu_capability())
d = torch.distributed
print(", ".join(name for name in ("gloo", "nccl") if d.is_available() and d.is_backend_available(name)) or "none")
"""

_FILE_GUARDS = {
    Level(overlays=True, interception=True): "overlay mounts, and interception of system calls",
    Level(overlays=True): "overlay mounts",
    Level(interception=True): "interception of system calls",
    Level(): "only writes made by Python are discarded; C code and child processes can change your files",
}


@dataclass(frozen=True)
class Component:
    name: str
    state: str
    is_broken: bool = False
    """If true, convcheck cannot work until this component is fixed."""


@dataclass(frozen=True)
class _TorchReport:
    versions: str
    lost_features: str = "unknown"
    instruction_set: str = ""
    distributed_backends: str = "unknown"
    is_broken: bool = False


def examine_installation() -> list[Component]:
    with ThreadPoolExecutor() as pool:
        future = pool.submit(_examine_torch)
        hardware = detect("auto")
    torch = future.result()
    cpu = f"{platform.machine()} {torch.instruction_set}, {hardware.cores} cores"
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")
    return [
        Component("convcheck", convcheck.__version__),
        Component("python", f"{platform.python_version()} ({sys.executable})"),
        Component("torch", torch.versions, torch.is_broken),
        Component("torch's private APIs", torch.lost_features or "all that convcheck uses are present"),
        Component("CPU", f"{cpu}, {default_jobs(hardware, 1)} runs at once"),
        Component("GPUs", _describe_gpus(hardware)),
        Component("DDP", torch.distributed_backends),
        Component("XLA", hardware.no_xla or f"jax {_version_of('jax', 'xla')} on {hardware.device}"),
        Component("inductor", f"C++ compiler {compiler}" if compiler else "missing: on a CPU it needs a C++ compiler"),
        Component("file guard", _FILE_GUARDS[detect_guard_level()]),
        Component("Ray", _version_of("ray", "ray")),
    ]


def _examine_torch() -> _TorchReport:
    code = f"import sys; sys.path.append({str(Path(convcheck.__file__).parents[1])!r})\n{_DESCRIBE_TORCH}"
    process = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if process.returncode:
        errors = process.stderr.splitlines() or [f"importing it ended with exit code {process.returncode}"]
        return _TorchReport(f"broken: {errors[-1]}", is_broken=True)
    versions, lost_features, instruction_set, backends = process.stdout.splitlines()[-4:]
    return _TorchReport(versions, lost_features, instruction_set, backends)


def _version_of(package: str, extra: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"missing: install convcheck with its `{extra}` extra"


def _describe_gpus(hardware: Hardware) -> str:
    usable = ", ".join(map(_describe_gpu, hardware.gpus))
    if usable and (cards := nvidia_smi.ask().cards):
        usable += f", driver {cards[0].driver}."
    return " ".join([usable, *hardware.unusable]).strip() or "none: cases run on the CPU, and tf32 cases are skipped"


def _describe_gpu(gpu: Gpu) -> str:
    lacking = [name for name in PRECISIONS if gpu.major < FORMATS[name].gpu_major]
    return f"{gpu.name} (no native {' or '.join(lacking)})" if lacking else gpu.name
