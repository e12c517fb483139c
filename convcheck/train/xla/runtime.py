"""Starts jax with the settings under which its arithmetic can be compared with PyTorch's, and defines XLA's errors."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

# Otherwise XLA drops a cast to half that is followed by a cast back, and nothing rounds or overflows.
_REALLY_ROUND = {"xla_allow_excess_precision": False}
_OPTIONS = {
    "cpu": _REALLY_ROUND,
    "cuda": _REALLY_ROUND | {"xla_gpu_deterministic_ops": True},
}


class XlaUnavailable(RuntimeError):
    """jax is not installed, or cannot run on the device."""


class NotLowered(RuntimeError):
    """A graph holds something that has no lowering.

    torch.compile wraps this error: the caller sees BackendCompilerFailed, with this as its `inner_exception`.
    """


def start(device: torch.device) -> Any:
    """Configure jax for the whole process, and return jax's handle for `device`."""
    platform = device.type
    if platform not in _OPTIONS:
        raise XlaUnavailable(f"The XLA back end runs on {' or '.join(_OPTIONS)}, not on {platform}.")

    # PyTorch shares the GPU, and jax would take three quarters of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The size of XLA's thread pools, read once when its client starts. It decides how sums are split, so the default
    # (the number of cores) would change the last bits from one machine to the next.
    os.environ["PJRT_NPROC"] = str(torch.get_num_threads())

    try:
        import jax
    except ImportError as error:
        raise XlaUnavailable(f"The XLA back end needs jax ({error}). Install convcheck's `xla` extra.") from error

    # Unlike the matching environment variables, these settings also work if jax is already imported.
    jax.config.update("jax_platforms", platform)  # so that jax does not probe for a TPU
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", str(_cache_folder())))

    try:
        devices = jax.local_devices(backend=platform)
    except (RuntimeError, AssertionError) as error:  # jax asserts when it is left with no platform at all
        advice = " Install jax's CUDA plugin, such as 'jax[cuda13]'." if platform == "cuda" else ""
        raise XlaUnavailable(f"jax {jax.__version__} has no {platform} platform here.{advice} {error}") from error
    if platform == "cpu":
        return devices[0]
    index = torch.cuda.current_device() if device.index is None else device.index
    for candidate in devices:
        if candidate.local_hardware_id == index:
            return candidate
    raise XlaUnavailable(f"jax does not see cuda:{index}, only {devices}.")


def compiler_options(device: torch.device) -> dict[str, str | bool]:
    """Return XLA's options for each compilation, except those that the user has set in XLA_FLAGS."""
    user_flags = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in _OPTIONS[device.type].items() if name not in user_flags}


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convcheck" / "xla"
