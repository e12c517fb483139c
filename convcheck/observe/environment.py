"""Where a run took place. Nothing is read from environment variables, which may hold secrets."""

from __future__ import annotations

import platform
import sys

import torch

_LIBRARIES = ("torchvision", "numpy", "jax", "triton", "transformers", "accelerate", "lightning", "pytorch_lightning")


def describe(device: torch.device) -> dict[str, str]:
    facts = {"python": platform.python_version(), "torch": str(torch.__version__), "device": device.type}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            facts[name] = str(version)
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
        facts["cuda"] = str(torch.version.cuda)
        facts["cudnn"] = str(torch.backends.cudnn.version())
    facts["cpu"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    facts["threads"] = str(torch.get_num_threads())
    return facts


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0
