"""A held-out loss that was read from the program is finite where the reference's is. Its bands are `curve`'s."""

from __future__ import annotations

import math

from convcheck.core.findings import NotChecked, Verdicts, found, some
from convcheck.judge.evidence import Evidence
from convcheck.trace.held_out import held_out


def check(evidence: Evidence) -> Verdicts:
    ours, theirs = held_out(evidence.ranks), held_out([evidence.reference])
    missing: dict[str, list[int]] = {}
    for (name, step), expected in theirs.items():
        if (got := ours.get((name, step))) is None:
            missing.setdefault(name, []).append(step)
        elif math.isfinite(expected.total) and not math.isfinite(got.total):
            mean = expected.total / expected.count
            seen = f"After step {step}, {name} is {got.total}. The reference's is {mean:.4g}."
            yield found("held-out", step, name, seen, "Check evaluation's precision, and the statistics that it uses.")
            break
    for name, steps in missing.items():
        yield NotChecked(name, f"after step {some(steps)}, it was not seen on the samples that the reference evaluates")
