"""Exact experiments within one step. Every subclass of Probe in this folder runs; none needs to be listed."""

from __future__ import annotations

import importlib
import pkgutil

from convcheck.observe.probes.base import Emit, Probe
from convcheck.trace.watch import Watch

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def all_of(watch: Watch, emit: Emit) -> list[Probe]:
    return [kind(watch, emit) for kind in Probe.__subclasses__()]
