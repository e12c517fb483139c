"""Measures an error where it starts to matter, and keeps the worst for each line that causes one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from convcheck.observe.shadow.errors import distance
from convcheck.observe.shadow.sites import Sites
from convcheck.observe.shadow.store import Blame, Shadow, Store
from convcheck.observe.tensors import dtype_name
from convcheck.trace.shadow_events import Deviation, Sink
from convcheck.trace.watch import SHADOW_OVER_MATMULS


class Sinks:
    def __init__(self, store: Store, sites: Sites) -> None:
        self._store, self._sites = store, sites
        self._worst: dict[object, tuple[bool, float]] = {}
        self._new: dict[object, tuple[Blame, dict[str, Any]]] = {}

    def reach(self, x: torch.Tensor, sink: Sink, subject: str | None = None, least_size: float = 0.0) -> None:
        if (shadow := self._store.get(x)) is None or shadow.blame is None:
            return
        error = distance(x, shadow.exact, least_size)
        if math.isinf(error) and sink == "choice" and not (x.isnan() | x.isposinf()).any():
            return  # minus infinity is how an option is ruled out
        if sink != "choice" or math.isinf(error):
            self.record(shadow, sink, subject, error, distance(shadow.noisy, shadow.exact, least_size))

    def record(self, shadow: Shadow, sink: Sink, subject: str | None, error: float, explained: float) -> None:
        blame, phase = shadow.blame, self._sites.phase
        assert blame is not None
        key = (blame.rounded.place.source, blame.rounded.place.caller, blame.magnified is None, phase, sink)
        badness = (error > SHADOW_OVER_MATMULS * explained, error)
        if error and badness > self._worst.get(key, (False, 0.0)):
            self._worst[key] = badness
            seen = {"phase": phase, "sink": sink, "subject": subject, "error": error, "explained": explained}
            self._new[key] = blame, seen

    def taken(self, step: int) -> Iterator[Deviation]:
        """Those that are worse than any that were taken before."""
        new, self._new = self._new, {}
        for blame, seen in new.values():
            yield Deviation(
                step=step - 1 if seen["phase"] in ("evaluation", "after the step") else step,
                dtype=dtype_name(blame.dtype),
                rounded=self._sites.named(blame.rounded),
                magnified=self._sites.named(blame.magnified) if blame.magnified else None,
                peak=blame.peak,
                **seen,
            )
