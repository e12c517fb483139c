"""Findings about a curve."""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.findings import Finding, Severity, found
from convcheck.logs.model import Curve

FIND_IT = "To find the cause, run `convcheck check` on the training command, from a checkpoint before that."


def at(curve: Curve, cause: str, step: float, seen: str, remedy: str | None, severity: Severity = "failure") -> Finding:
    step = int(step) if step == int(step) else float(step)
    return replace(found(cause, step, curve.name, seen, remedy, severity=severity), unit=curve.unit)
