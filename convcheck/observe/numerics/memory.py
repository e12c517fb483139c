"""Memory: whole storages, how to tell that it ran out, and two savings on CPUs."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch.utils.deterministic

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """By default glibc hands large blocks back to the system, and each step pays to fault them in again."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def without_nan_fill() -> Iterator[None]:
    """Deterministic mode fills new tensors with NaN, which is wasted on those that a cast is about to fill."""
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
