"""Spares a run the two times at which Python's garbage collector scans torch's objects again and again."""

from __future__ import annotations

import atexit
import contextlib
import gc
from collections.abc import Iterator

from convcheck.sandbox.importing import during_import


def collect_once_for_each_large_import() -> None:
    for name in ("torch", "torch._dynamo"):
        during_import(name, _collecting_afterwards)


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect()
            gc.enable()


def skip_collections_at_exit() -> None:
    """Save about a second. Objects in reference cycles are then not finalised, so a file left open may lose its end."""
    atexit.register(gc.freeze)
