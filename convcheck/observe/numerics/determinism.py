"""Makes a training process repeat bit for bit where it can, by seeding it and selecting deterministic kernels.

An operator that has no deterministic kernel still runs. The judge then measures the noise that it causes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from convcheck.observe import private, seeds

_ALERT = re.compile(r"(.+?) does not have a deterministic implementation")
"""The warning that torch gives for such an operator."""


def make_repeatable(seed: int) -> None:
    """Seed the global generators, offset the program's own seeds by `seed`, and select deterministic kernels."""
    # cuBLAS reads this when CUDA starts, and is not deterministic without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    _use_deterministic_kernels(warn_only=True)
    torch.backends.cudnn.deterministic = True
    pin_convolution_algorithms()

    seeds.set_run_seed(seed)
    seeds.patch_torch_generator(torch.Generator)
    start = seeds.global_seed()
    random.seed(start)
    torch.manual_seed(start)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(start)
    if seed:
        _shift_seeds(seed)


def _use_deterministic_kernels(warn_only: bool) -> None:
    if private.find_missing("quick start"):
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
    else:  # the public call also imports inductor, which costs seconds in every process that imports torch
        torch._C._set_deterministic_algorithms(True, warn_only=warn_only)


@contextlib.contextmanager
def strict_determinism() -> Iterator[None]:
    """Switch `warn_only` off. With it on, attention is not deterministic, although it has deterministic kernels."""
    if not (torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()):
        yield
        return
    _use_deterministic_kernels(warn_only=False)
    try:
        yield
    finally:
        _use_deterministic_kernels(warn_only=True)


class NondeterministicOperators:
    """Collects the operators that torch warns about, and keeps those warnings, which convcheck caused, from the log."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        show = warnings.showwarning

        def collect(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            if alert := _ALERT.match(str(message)):
                self.names.add(alert[1])
            else:
                show(message, *args, **kwargs)

        warnings.showwarning = collect
        self._own_filter: object = None

    def keep_listening(self) -> None:
        """Overrule the program's own filters, which could hide these warnings or turn them into errors."""
        if self._own_filter not in warnings.filters[:1]:
            warnings.filterwarnings("default", _ALERT.pattern)
            self._own_filter = warnings.filters[0]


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
