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
def overwritten_at_once() -> Iterator[None]:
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


def bits_sum(flat: torch.Tensor) -> int:
    """A checksum that costs one read. `flat` is a whole storage."""
    widest = next(x for x in (torch.int64, torch.int32, torch.int16, torch.int8) if not flat.nbytes % x.itemsize)
    return int(flat.view(widest).sum())


def whole_storage(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def laid_out_as(flat: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """What x would hold, if `flat` were its storage."""
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())
