"""Two savings on CPUs, where half precision makes a large temporary copy of every operand. Neither changes a bit."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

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
    filling = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(filling)
