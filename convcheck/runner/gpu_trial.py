"""`python gpu_trial.py torch|jax` tries a kernel on each GPU, and prints what happened as JSON.

This script runs in its own process, since a broken driver may crash it. It imports nothing from convcheck.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import warnings
from typing import Any


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")[:400] or type(error).__name__


def _try_card(torch: Any, index: int) -> dict[str, Any]:
    card: dict[str, Any] = {"name": "unknown", "major": 0, "error": None}
    try:
        properties = torch.cuda.get_device_properties(index)
        card.update(name=properties.name, major=properties.major)
        # torch also lists GPUs that it has no kernels for. This runs a torch, a cuDNN and a cuBLAS kernel.
        ones = torch.ones(2, 2, 4, 4, device=f"cuda:{index}")
        (torch.nn.functional.conv2d(ones, ones, padding=2)[0, 0, :4, :4] @ ones[0, 0]).sum().item()
    except RuntimeError as error:
        card["error"] = _first_line(error)
    return card


def try_torch() -> dict[str, Any]:
    torch = importlib.import_module("torch")
    if not torch.backends.cuda.is_built():
        return {"error": f"torch {torch.__version__} is built without CUDA"}
    with warnings.catch_warnings(record=True) as caught:  # torch reports an outdated driver only in a warning
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        return {
            "error": _first_line(caught[0].message) if caught else f"torch {torch.__version__} finds no CUDA device"
        }
    return {
        "cards": [_try_card(torch, index) for index in range(torch.cuda.device_count())],
        "cuda": str(torch.version.cuda),
        "nccl": torch.distributed.is_available() and torch.distributed.is_nccl_available(),
    }


def try_jax() -> dict[str, Any]:
    # Naming the platform keeps jax from probing for a TPU, and from falling back to the CPU.
    os.environ.update(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    jax = importlib.import_module("jax")
    try:
        ones = jax.device_put(jax.numpy.ones((4, 4)), jax.devices("cuda")[0])
        (ones @ ones).block_until_ready()
    except (RuntimeError, AssertionError) as error:  # jax asserts when it is left with no platform at all
        detail = f" ({_first_line(error)})" if str(error) else ""
        return {"error": f"jax {jax.__version__} finds no CUDA platform{detail}"}
    return {}


if __name__ == "__main__":
    print(json.dumps({"torch": try_torch, "jax": try_jax}[sys.argv[1]]()))
