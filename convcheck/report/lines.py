"""The lines of a program that lose most to half precision, as the shadow step measured them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from convcheck.core.findings import percent
from convcheck.judge.checks.rounding import is_explained, sink_text, sorted_deviations
from convcheck.judge.evidence import Evidence
from convcheck.trace.shadow_events import Deviation, LostChange, Place

MOST_LINES = 8


@dataclass(frozen=True)
class Line:
    place: Place
    reaches: str
    loss: str
    explained: str
    magnified: Place | None = None

    @property
    def source(self) -> str:
        """A library's file is known well enough by its path in the package."""
        return (self.place.source or "").rpartition("-packages/")[2]


def lines_that_lose_most(evidence: Evidence) -> list[Line]:
    sized = [((is_explained(x), -x.error), _of_deviation(x)) for x in sorted_deviations(evidence)]
    sized += [((False, -x.lost), _of_change(x)) for x in evidence.probed(LostChange)]
    worst: dict[object, Line] = {}
    for _, line in sorted(sized, key=lambda pair: pair[0]):
        worst.setdefault((line.place.source, line.place.caller), line)
    return list(worst.values())[:MOST_LINES]


def _of_deviation(deviation: Deviation) -> Line:
    reaches = sink_text(deviation) + (", in evaluation" if deviation.phase == "evaluation" else "")
    loss = "not finite" if math.isinf(deviation.error) else percent(deviation.error)
    explained = percent(deviation.explained) if deviation.explained else "none"
    return Line(deviation.rounded, reaches, loss, explained, deviation.magnified)


def _of_change(change: LostChange) -> Line:
    return Line(change.place, f"a change to {change.tensor or 'a lasting tensor'}", percent(change.lost), "none")
