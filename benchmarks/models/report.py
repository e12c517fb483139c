"""The verdicts as one Markdown table."""

from __future__ import annotations

from benchmarks.harness import cell, table
from benchmarks.models.catalogue import Model
from convcheck import CaseResult

HEADER = ("Model", "Kind", "Precision", "Outcome", "Warnings", "Band used")


def markdown(verdicts: list[tuple[Model, CaseResult]], provenance: str) -> str:
    rows = [(model.name, model.kind, case.precision, *_verdict(case)) for model, case in verdicts]
    return "\n\n".join(["# Library models", provenance, table(HEADER, rows)])


def _verdict(case: CaseResult) -> tuple[str, str, str]:
    why = f"`{case.cause}`" if case.cause else case.reason
    warnings = dict.fromkeys(f"`{warning.cause}`" for warning in case.warnings)
    band = "" if case.band_used is None else f"{case.band_used:.0%}"
    return cell(f"{case.outcome}: {why}") if why else case.outcome, ", ".join(warnings), band
