"""Calls into the C library, for the system calls that Python lacks."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Raises OSError where the function fails."""
    result: int = getattr(_LIBC, function)(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def start_trial(trial: Callable[[], object]) -> int:
    """Tries in a fork what cannot be undone. The fork exits with 0 if nothing was raised."""
    if pid := os.fork():
        return pid
    try:
        trial()
        os._exit(0)
    finally:
        os._exit(1)
