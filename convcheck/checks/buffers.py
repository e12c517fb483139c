"""Running statistics are kept as precisely as in the reference."""

from __future__ import annotations

from convcheck.facts.evidence import Evidence
from convcheck.findings import Verdicts, found, more
from convcheck.formats import HALF_DTYPES, name_of


def check(evidence: Evidence) -> Verdicts:
    ours = evidence.trace.buffers
    # A buffer that never changes is a constant, and is as good in half precision as a weight is.
    coarse = [
        name
        for name, dtype in evidence.reference.buffers.items()
        if name_of(dtype) == "fp32" and ours.get(name) in HALF_DTYPES and name in evidence.running_statistics
    ]
    if coarse:
        kept = f"{coarse[0]} is kept in {name_of(ours[coarse[0]])}"
        seen = f"{kept}, where small corrections to a running statistic round away.{more(len(coarse) - 1, 'buffer')}"
        remedy = "Keep BatchNorm in fp32, or declare `intended: [buffers]`."
        step = next(model.step for model in evidence.trace.models if coarse[0] in model.buffers)
        yield found("buffers", step, coarse[0], seen, remedy, expected="fp32")
