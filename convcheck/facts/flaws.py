"""The faults that a run shows all by itself."""

from __future__ import annotations

from convcheck.findings import Finding
from convcheck.trace.reader import Trace


def flaws_of(ranks: list[Trace]) -> list[Finding]:
    return []
