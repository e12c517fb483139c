"""Scores convcheck's verdicts, and the peers' loss rules, against the labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from benchmarks.detection.scoring import PEERS
from benchmarks.format_cost.labels import Program
from benchmarks.harness import table, verdict_cell
from convcheck import CaseResult

_RULE_COLUMNS = ("Rule", "Harmed: failed", "Harmed: warned", "Harmless: failed", "Harmless: warned")
_PROGRAM_COLUMNS = ("Program", "Format", "Label", "Final loss: fp32, format", "Verdict", "Loss gap")


@dataclass(frozen=True)
class Score:
    program: Program
    result: CaseResult
    short_fp32: list[float]
    short_mixed: list[float]
    """The losses of the steps that convcheck judged, for the peers' rules."""

    @property
    def failed(self) -> bool:
        """An error counts as a false alarm on a harmless program, since it stops CI, and as a miss on a harmed one."""
        return self.result.outcome == "failed" if self.program.harmed else self.result.outcome != "passed"

    @property
    def warned(self) -> bool:
        """Any warning is a false alarm on a harmless program. Only `precision-loss` detects a harmed one."""
        causes = [warning.cause for warning in self.result.warnings]
        return self.result.outcome == "passed" and ("precision-loss" in causes if self.program.harmed else bool(causes))

    def fails_by(self, peer: str) -> bool:
        return not PEERS[peer](np.array(self.short_mixed), np.array(self.short_fp32))


def totals(scores: list[Score]) -> list[tuple[object, ...]]:
    """Return a row for each rule: harmed programs failed and warned about, then the same for harmless ones."""

    def count(harmed: bool, flags: Callable[[Score], bool]) -> str:
        group = [score for score in scores if score.program.harmed == harmed]
        return f"{sum(map(flags, group))} of {len(group)}"

    ours = [count(harmed, flags) for harmed in (True, False) for flags in (lambda x: x.failed, lambda x: x.warned)]
    rows: list[tuple[object, ...]] = [("convcheck", *ours)]
    for peer in PEERS:
        harmed, harmless = (count(label, lambda x, peer=peer: x.fails_by(peer)) for label in (True, False))
        rows.append((peer, harmed, "", harmless, ""))
    return rows


def markdown(scores: list[Score], provenance: str) -> str:
    sections = ["# The cost of the format", provenance]
    for split in dict.fromkeys(score.program.split for score in scores):
        group = [score for score in scores if score.program.split == split]
        sections += [
            f"## The {split} half",
            table(_RULE_COLUMNS, totals(group)),
            table(_PROGRAM_COLUMNS, list(map(_row, group))),
        ]
    return "\n\n".join(sections)


def _row(score: Score) -> tuple[object, ...]:
    program = score.program
    return (
        f"`{program.name}`",
        program.precision,
        "harmed" if program.harmed else "harmless",
        f"{fmean(program.final_fp32):.4g}, {fmean(program.final_mixed):.4g}",
        verdict_cell(score.result),
        _gap(score.result),
    )


def _gap(case: CaseResult) -> str:
    if case.loss_gap is None:
        return "not measured"
    share = "" if case.loss_gap_share is None else f" ({case.loss_gap_share:z.1%})"
    return f"{case.loss_gap:.2g}{share}"
