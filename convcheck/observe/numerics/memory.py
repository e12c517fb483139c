"""Avoids two costs of allocating memory in an observed run, and recognises out-of-memory errors."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch.utils.deterministic

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, which makes every step page them in again."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def without_nan_fill() -> Iterator[None]:
    """Stop deterministic mode from filling new tensors with NaN, for tensors that are overwritten at once."""
    settings: Any = torch.utils.deterministic
    filling, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = filling


def is_out_of_memory(error: Exception) -> bool:
    # Only torch's GPU allocator has an exception of its own.
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(word in str(error) for word in words)
