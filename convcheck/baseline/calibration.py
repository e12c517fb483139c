"""What the twins show not to be exact for this program."""

from __future__ import annotations

from convcheck.trace.reader import Trace


def calibrated(reference: Trace, twins: list[Trace]) -> Trace:
    return reference
