"""Spares a run the two times at which Python's garbage collector scans torch's objects again and again."""

from __future__ import annotations

import atexit
import contextlib
import gc
from collections.abc import Iterator

from convcheck.sandbox.importing import during_import


def skip_collections_in_large_imports() -> None:
    for name in ("torch", "torch._dynamo", "transformers", "transformers.modeling_utils"):
        during_import(name, _without_collections)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # This moves the new objects to the oldest generation, which is seldom scanned, without looking at them.
            gc.freeze()
            gc.unfreeze()
            gc.enable()


def skip_collections_at_exit() -> None:
    """Save about a second. Objects in reference cycles are then not finalised, so a file left open may lose its end."""
    atexit.register(gc.freeze)
