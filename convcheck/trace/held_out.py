"""The held-out losses that were read from a program, with all batches and ranks of one evaluation added up."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from convcheck.trace.events import HeldOut
from convcheck.trace.reader import Trace

_SAME_SUM = 1e-2
"""Targets that a model computes, such as a teacher's or an autoencoder's, differ by its rounding."""


def held_out(ranks: Iterable[Trace]) -> dict[tuple[str, int], HeldOut]:
    """By name and step. A program that gives a loss to `convcheck.log` at that step is taken at its word."""
    found: dict[tuple[str, int], HeldOut] = {}
    logged: set[int] = set()
    for trace in ranks:
        logged.update(step for name, steps in trace.metrics.items() if "loss" in name.lower() for step in steps)
        for x in trace.probed(HeldOut):
            if so_far := found.get((x.name, x.step)):
                samples = [a + b for a, b in zip(so_far.samples, x.samples, strict=True)]
                x = replace(x, total=so_far.total + x.total, count=so_far.count + x.count, samples=samples)
            found[x.name, x.step] = x
    return {key: x for key, x in found.items() if x.count and x.step not in logged}


def same_samples(a: HeldOut, b: HeldOut) -> bool:
    def same(x: float, y: float) -> bool:
        return x == y if x % 1 == y % 1 == 0 else math.isclose(x, y, rel_tol=_SAME_SUM)

    return a.count == b.count and all(map(same, a.samples, b.samples))
