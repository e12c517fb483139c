"""The case sees the reference's samples, in any order within a step."""

from __future__ import annotations

import math

from convcheck.facts.evidence import Evidence
from convcheck.facts.sketches import same_sketch
from convcheck.findings import Finding, NotChecked, Verdicts, found
from convcheck.trace.events import Inputs

_INTEGERS = 1e-3
"""Sketches of integers differ only by the order of their sums."""
_FLOATS, _PER_ROOT_OF_ROWS = 0.03, 2**-8
"""Inputs may have been rounded to half precision, and equal pixels of different samples then round alike."""
_REMEDY = "Use the reference's seed, sampler and global batch; ranks must split that batch between them."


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
            if finding := _difference(record.step, seen[key], wanted[key], exact=key.startswith("int")):
                yield finding
                return
    if not compared:
        yield NotChecked("data", "the model's inputs were not seen, or have other shapes than the reference's")


def _rows(data: dict[str, Inputs]) -> list[int]:
    return [inputs.rows for inputs in data.values()]


def _difference(step: int, seen: Inputs, wanted: Inputs, exact: bool) -> Finding | None:
    if not all(map(math.isfinite, seen.sketch)):
        return None
    if seen.rows != wanted.rows:
        counts = f"The step trains on {seen.rows} samples, and the reference's on {wanted.rows}."
        return found("data", step, None, counts, _REMEDY, expected=f"{wanted.rows} samples")
    tolerance = _INTEGERS if exact else _FLOATS + _PER_ROOT_OF_ROWS * math.sqrt(seen.rows)
    if same_sketch(seen.sketch, wanted.sketch, tolerance):
        return None
    return found("data", step, None, "The model is given other samples than the reference's at this step.", _REMEDY)
