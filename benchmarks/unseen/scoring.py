"""Scores the verdicts on each report's two cases against the report's labels."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import cell, table, targets_table, verdict_cell
from benchmarks.unseen.reports import Report
from convcheck import CaseResult, Finding

CAUGHT_PERCENT, EXPLAINED_PERCENT, LINE_PERCENT = 90, 80, 70


@dataclass(frozen=True)
class Score:
    report: Report
    fault: CaseResult
    fixed: CaseResult

    @property
    def caught(self) -> bool:
        """A warning stops no job, so it does not count."""
        return self.fault.outcome == "failed"

    @property
    def first(self) -> Finding | None:
        return self.fault.failures[0] if self.caught else None

    @property
    def right_module(self) -> bool:
        """The module's own weight or bias counts too, since a gradient is named by its tensor."""
        module = self.report.module
        return bool(self.first and module and self.first.where in (module, f"{module}.weight", f"{module}.bias"))

    @property
    def explained(self) -> bool:
        return bool(self.first and self.first.cause in self.report.causes) or self.right_module

    @property
    def right_line(self) -> bool:
        return bool(self.first and self.first.source and Path(self.first.source).name in self.report.faulty_lines)

    @property
    def alarm(self) -> bool:
        return self.fixed.outcome != "passed" or bool(self.fixed.warnings)


def targets(scores: list[Score]) -> list[tuple[str, int, bool]]:
    """Return each target's description, its measured count, and whether it is met."""
    shares = [
        ("Caught", CAUGHT_PERCENT, sum(x.caught for x in scores)),
        ("The right cause or first divergence", EXPLAINED_PERCENT, sum(x.explained for x in scores)),
        ("The line", LINE_PERCENT, sum(x.right_line for x in scores)),
    ]
    alarms = sum(x.alarm for x in scores)
    return [
        *((f"{aim}: at least {percent}%", n, 100 * n >= percent * len(scores)) for aim, percent, n in shares),
        ("Alarms on the fixed programs: none", alarms, not alarms),
    ]


def row(score: Score) -> tuple[str, ...]:
    report, first = score.report, score.first
    return (
        f"`{report.name}`, {report.report}",
        " or ".join(f"`{cause}`" for cause in report.causes),
        f"{report.phase}, `{report.module}`" if report.module else report.phase,
        verdict_cell(score.fault),
        cell(", ".join(f"`{place}`" for place in (first.where, first.source) if place)) if first else "",
        "yes" if score.explained else "**no**",
        "yes" if score.right_line else "**no**",
        verdict_cell(score.fixed),
    )


def markdown(scores: list[Score], provenance: str) -> str:
    goals = [(aim, f"{count} of {len(scores)}", met) for aim, count, met in targets(scores)]
    header = "Report", "Right cause", "First divergence", "Fault", "Place", "Cause or divergence", "Line", "Fixed"
    return "\n\n".join(["# Public reports", provenance, targets_table(goals), table(header, [row(x) for x in scores])])
