"""Reads and sets the switches that let torch run fp32 matmuls and convolutions in TF32 or bf16.

torch has two sets of switches. The newer `fp32_precision` switches form a tree, in which one that is "none" follows its
parent and reads as its parent's value. The older flags, such as `allow_tf32`, write to the leaves of that tree, and
raise if they are read while the leaves disagree with them.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convcheck.observe import private

_COARSE = ("tf32", "bf16")


@functools.cache
def _leaf_switches() -> list[Any]:
    backends: Any = torch.backends
    cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [*cuda, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


def _clear_switches() -> list[tuple[Any, str]]:
    """Set every switch to "none" and return the old values. Parents go first, so that no inherited value is saved."""
    backends: Any = torch.backends
    previous = []
    for switch in (backends, backends.cudnn, backends.mkldnn, *_leaf_switches()):
        previous.append((switch, switch.fp32_precision))
        switch.fp32_precision = "none"
    return previous


def set_tf32(allowed: bool) -> None:
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed
    if not allowed:
        _clear_switches()  # not "ieee", which would hide a later `torch.backends.fp32_precision = "tf32"`


def switch_off_in_triton(overrule: bool) -> None:
    """Disable TF32 in Triton's `tl.dot`, which uses it by default regardless of torch's switches."""
    if overrule or "TRITON_F32_DEFAULT" not in os.environ:
        os.environ["TRITON_F32_DEFAULT"] = "ieee"


def keep_cudnn_flag_readable() -> None:
    """Keep `cudnn.allow_tf32` from raising after the program has enabled TF32 through the newer switches.

    `cudnn.flags()` reads the flag. That normally works because the flag starts as True, but convcheck sets it to False.
    """
    if private.find_missing("cudnn flag"):
        return
    strict = torch._C._get_cudnn_allow_tf32

    def read() -> bool:
        try:
            return strict()
        except RuntimeError:
            return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]

    torch._C._get_cudnn_allow_tf32 = vars(type(torch.backends.cudnn))["allow_tf32"].getter = read


def coarse_fp32_allowed() -> bool:
    return any(switch.fp32_precision in _COARSE for switch in _leaf_switches())


def runs_as_tf32(device: torch.device, family: str) -> bool:
    """Return whether an fp32 operator of this family uses TF32 on the device."""
    if device.type != "cuda" or family not in ("matmul", "conv", "rnn"):
        return False
    by_cudnn = family != "matmul" and torch.backends.cudnn.enabled
    switch = getattr(torch.backends.cudnn, family) if by_cudnn else torch.backends.cuda.matmul
    return bool(switch.fp32_precision == "tf32") and _has_tf32(device)


@functools.cache
def _has_tf32(device: torch.device) -> bool:
    # NVIDIA's libraries obey this variable whatever torch asks of them.
    return torch.cuda.get_device_capability(device) >= (8, 0) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Switch TF32 off within the block, and then restore the program's own settings."""
    if not coarse_fp32_allowed():
        yield
        return
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # the program uses the newer switches, and has left this flag as it was
        older = "highest"
    previous = _clear_switches()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, value in reversed(previous):
            switch.fp32_precision = value
