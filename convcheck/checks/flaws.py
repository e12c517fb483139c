"""Faults that need no reference to be seen, and that the reference may share."""

from __future__ import annotations

from convcheck.facts.evidence import Evidence
from convcheck.findings import Verdicts


def check(evidence: Evidence) -> Verdicts:
    yield from ()
