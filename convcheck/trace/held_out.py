"""Adds up the held-out losses recorded from a program, over the batches and ranks of each evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from convcheck.trace.events import HeldOut
from convcheck.trace.reader import Trace

_CHECKSUM_TOLERANCE = 1e-2
"""Targets that a model computes, such as a teacher's or an autoencoder's, differ by rounding."""


def held_out(ranks: Iterable[Trace]) -> dict[tuple[str, int], HeldOut]:
    """Return the losses by name and step. Steps at which a loss was passed to `convcheck.log` are left out."""
    totals: dict[tuple[str, int], HeldOut] = {}
    logged: set[int] = set()
    for trace in ranks:
        logged.update(step for name, steps in trace.metrics.items() if "loss" in name.lower() for step in steps)
        for x in trace.probed(HeldOut):
            if so_far := totals.get((x.name, x.step)):
                samples = [a + b for a, b in zip(so_far.samples, x.samples, strict=True)]
                x = replace(x, total=so_far.total + x.total, count=so_far.count + x.count, samples=samples)
            totals[x.name, x.step] = x
    return {key: x for key, x in totals.items() if x.count and x.step not in logged}


def same_samples(a: HeldOut, b: HeldOut) -> bool:
    def same(x: float, y: float) -> bool:
        return x == y if x % 1 == y % 1 == 0 else math.isclose(x, y, rel_tol=_CHECKSUM_TOLERANCE)

    return a.count == b.count and all(map(same, a.samples, b.samples))
