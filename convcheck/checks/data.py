"""The case sees the reference's samples, in any order within a step."""

from __future__ import annotations

import math

from convcheck.facts.evidence import Evidence
from convcheck.facts.sketches import same_sketch
from convcheck.findings import NotChecked, Verdicts, found
from convcheck.trace.events import Inputs

_INTEGERS = 1e-3
"""Sketches of integers differ only by the order of their sums."""
_FLOATS, _PER_ROOT_OF_ROWS = 0.03, 2**-8
"""Inputs may have been rounded to half precision, and equal pixels of different samples then round alike."""


def check(evidence: Evidence) -> Verdicts:
    expected = {(x.optimizer, x.step): x.data for x in reversed(evidence.reference.records)}
    compared = False
    for record in evidence.trace.records:
        seen, wanted = record.data, expected.pop((record.optimizer, record.step), {})
        # Where padding varies, the shapes themselves depend on how the batch is split.
        if record.optimizer or not (seen.keys() <= wanted.keys() or wanted.keys() <= seen.keys()):
            continue
        if len(seen) != len(wanted) and min(_rows(seen), default=0) != min(_rows(wanted), default=0):
            continue
        for key in sorted(seen.keys() & wanted.keys()):
            compared = True
            if difference := _difference(seen[key], wanted[key], exact=key.startswith("int")):
                remedy = "Use the reference's seed, sampler and global batch; ranks must split that batch between them."
                yield found("data", record.step, None, difference, remedy)
                return
    if not compared:
        yield NotChecked("data", "the model's inputs were not seen, or have other shapes than the reference's")


def _rows(data: dict[str, Inputs]) -> list[int]:
    return [inputs.rows for inputs in data.values()]


def _difference(seen: Inputs, wanted: Inputs, exact: bool) -> str | None:
    if not all(map(math.isfinite, seen.sketch)):
        return None
    if seen.rows != wanted.rows:
        return f"The step trains on {seen.rows} samples, and the reference's on {wanted.rows}."
    tolerance = _INTEGERS if exact else _FLOATS + _PER_ROOT_OF_ROWS * math.sqrt(seen.rows)
    same = same_sketch(seen.sketch, wanted.sketch, tolerance)
    return None if same else "The model is given other samples than the reference's at this step."
