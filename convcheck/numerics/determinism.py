"""Makes a process repeat bit for bit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import random
from typing import Any

import torch


def make_repeatable(seed: int, strict: bool) -> None:
    # cuBLAS reads this when CUDA starts, and refuses deterministic mode without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    # The public call also imports inductor, which costs seconds in every process that imports torch.
    torch._C._set_deterministic_algorithms(True, warn_only=not strict)
    torch.backends.cudnn.deterministic = True
    pin_convolution_algorithms()

    # A program that sets no seed expects its ranks to draw different numbers.
    start = 1000 * seed + int(os.environ.get("RANK", "0"))
    random.seed(start)
    torch.manual_seed(start)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(start)
    if seed:
        _shift_seeds(seed)


def pin_convolution_algorithms() -> None:
    """cuDNN's benchmark mode picks algorithms by timing them. Many programs switch it on, so call this again later."""
    torch._C._set_cudnn_benchmark(False)


def _shift_seeds(shift: int) -> None:
    manual_seed = torch.manual_seed

    @functools.wraps(manual_seed)
    def shifted(seed: Any) -> torch.Generator:
        return manual_seed((int(seed) + 7919 * shift) % 2**63)

    torch.manual_seed = torch.random.manual_seed = shifted


def generator_states() -> list[bytes]:
    """Equal before and after a stretch of code exactly when it drew nothing from torch's default generators."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return [tensor_bytes(state) for state in states]


def tensor_bytes(tensor: torch.Tensor) -> bytes:

    dense = tensor.detach().cpu().contiguous()
    # Read through ctypes because numpy may be absent, and has no bf16.
    return ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size())
