"""Makes a training process repeat bit for bit, by seeding its generators and selecting deterministic kernels."""

from __future__ import annotations

import contextlib
import functools
import os
import random
from collections.abc import Callable
from typing import Any

import torch

from convcheck.observe import private


def make_repeatable(seed: int, strict: bool) -> None:
    """Seed all generators, and offset the program's own seeds by `seed`. `strict` makes nondeterministic ops raise."""
    # cuBLAS reads this when CUDA starts, and refuses deterministic mode without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    if private.find_missing("quick start"):
        torch.use_deterministic_algorithms(True, warn_only=not strict)
    else:  # the public call also imports inductor, which costs seconds in every process that imports torch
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


def pin_convolution_algorithms() -> bool:
    """Switch cuDNN's benchmark mode off, and return whether it was on.

    That mode picks algorithms by timing them. Many programs switch it on, so the observer calls this at every forward.
    """
    if was_on := torch.backends.cudnn.benchmark:
        torch.backends.cudnn.benchmark = False
    return bool(was_on)


def _shift_seeds(shift: int) -> None:
    seeding = False

    def shifted(set_seed: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(set_seed)
        def set_shifted(seed: int) -> Any:
            nonlocal seeding
            if seeding:  # torch.manual_seed passes its seed on to the GPUs
                return set_seed(seed)
            seeding = True
            try:
                return set_seed((int(seed) + 7919 * shift) % 2**63)
            finally:
                seeding = False

        return set_shifted

    torch.manual_seed = torch.random.manual_seed = shifted(torch.manual_seed)
    for name in ("manual_seed", "manual_seed_all"):
        replacement = shifted(getattr(torch.cuda, name))
        for owner in (torch.cuda, torch.cuda.random):
            setattr(owner, name, replacement)
