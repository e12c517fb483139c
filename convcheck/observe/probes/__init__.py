"""Exact experiments within one step. Every subclass of Probe in this folder runs; none needs to be listed."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator

from convcheck.observe.probes.base import Emit, Probe
from convcheck.trace.watch import Watch

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def all_of(watch: Watch, emit: Emit) -> list[Probe]:
    return [kind(watch, emit) for kind in _named_below(Probe)]


def _named_below(base: type[Probe]) -> Iterator[type[Probe]]:
    """A class with no name of its own is only a base of others."""
    for kind in base.__subclasses__():
        if "name" in vars(kind):
            yield kind
        yield from _named_below(kind)
