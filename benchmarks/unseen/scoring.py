"""Scores the verdicts on each report's two cases against the causes that reports.json accepts."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.harness import table, targets_table, verdict_cell
from convcheck import CaseResult

CAUGHT_PERCENT, RIGHT_CAUSE_PERCENT = 90, 80


@dataclass(frozen=True)
class Score:
    name: str
    report: str
    causes: list[str]
    """The causes that count as right."""
    fault: CaseResult
    fixed: CaseResult

    @property
    def caught(self) -> bool:
        """A warning stops no job, so it does not count."""
        return self.fault.outcome == "failed"

    @property
    def right_cause(self) -> bool:
        return self.caught and self.fault.cause in self.causes

    @property
    def alarm(self) -> bool:
        return self.fixed.outcome != "passed"


def targets(scores: list[Score]) -> list[tuple[str, int, bool]]:
    """Return each target's description, its measured count, and whether it is met."""
    caught, right = sum(x.caught for x in scores), sum(x.right_cause for x in scores)
    alarms = sum(x.alarm for x in scores)
    return [
        (f"Caught: at least {CAUGHT_PERCENT}%", caught, 100 * caught >= CAUGHT_PERCENT * len(scores)),
        (
            f"The right cause first: at least {RIGHT_CAUSE_PERCENT}%",
            right,
            100 * right >= RIGHT_CAUSE_PERCENT * len(scores),
        ),
        ("Alarms on the fixed programs: none", alarms, not alarms),
    ]


def markdown(scores: list[Score], provenance: str) -> str:
    goals = [(aim, f"{count} of {len(scores)}", met) for aim, count, met in targets(scores)]
    rows = [
        (
            f"`{x.name}`, {x.report}",
            " or ".join(f"`{y}`" for y in x.causes),
            verdict_cell(x.fault),
            verdict_cell(x.fixed),
        )
        for x in scores
    ]
    tables = targets_table(goals), table(("Report", "Right cause", "Fault", "Fixed"), rows)
    return "\n\n".join(["# Public reports", provenance, *tables])
