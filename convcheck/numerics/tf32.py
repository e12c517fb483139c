"""Torch's switches that let fp32 matmuls and convolutions run in a coarser format."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_COARSE = ("tf32", "bf16")


@functools.cache
def _switches() -> list[Any]:
    backends: Any = torch.backends
    cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [*cuda, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


def set_tf32(allowed: bool) -> None:
    # The older flags go first: setting only `fp32_precision` makes a program's later read of them raise.
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed
    if not allowed:
        for switch in _switches():
            if switch.fp32_precision in _COARSE:
                switch.fp32_precision = "ieee"


def coarse_fp32_allowed() -> bool:
    return any(switch.fp32_precision in _COARSE for switch in _switches())


def runs_as_tf32(device: torch.device, family: str) -> bool:
    """Whether an fp32 operator of this family ("matmul", "conv" or "rnn") uses TF32 on the device."""
    if device.type != "cuda" or family not in ("matmul", "conv", "rnn"):
        return False
    switch = torch.backends.cuda.matmul if family == "matmul" else getattr(torch.backends.cudnn, family)
    return bool(switch.fp32_precision == "tf32") and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def exact_fp32() -> Iterator[None]:
    coarse = [(switch, switch.fp32_precision) for switch in _switches() if switch.fp32_precision in _COARSE]
    if not coarse:
        yield
        return
    try:
        older = (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the program uses only the newer switches, so the older ones cannot be read
        older = None
    if older:
        set_tf32(False)
    for switch, _ in coarse:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        if older:
            torch.set_float32_matmul_precision(older[0])
            torch.backends.cudnn.allow_tf32 = older[1]
        for switch, value in coarse:
            switch.fp32_precision = value
