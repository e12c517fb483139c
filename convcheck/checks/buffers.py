"""Running statistics are kept as precisely as in the reference."""

from __future__ import annotations

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Verdicts, more
from convcheck.checks.precision import NAMES


def check(evidence: Evidence) -> Verdicts:
    ours = evidence.trace.buffers
    # A buffer that never changes is a constant, and is as good in half precision as a weight is.
    coarse = [
        name
        for name, dtype in evidence.reference.buffers.items()
        if dtype == "float32" and ours.get(name) in ("float16", "bfloat16") and name in evidence.running_statistics
    ]
    if coarse:
        yield Finding(
            "buffers",
            1,
            coarse[0],
            f"{coarse[0]} is kept in {NAMES[ours[coarse[0]]]}, where small corrections to a running statistic round "
            f"away.{more(len(coarse) - 1, 'buffer')}\nKeep BatchNorm in fp32, or declare `intended: [buffers]`.",
        )
