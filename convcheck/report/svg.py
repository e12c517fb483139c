"""Shapes as SVG coordinates. Only numbers pass through here; text goes through the templates, which escape it.

matplotlib's own SVG is several times as large and as slow, and its type would stretch with the page.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from convcheck.report.axes import Axis
from convcheck.report.layers import Cell

if TYPE_CHECKING:
    from convcheck.report.drawing import Drawing, Lines, Point

SIDE = 1000


@dataclass(frozen=True)
class Frame:
    """Places steps and values in a panel, whose origin is at the top left."""

    drawing: Drawing
    axis: Axis

    def x(self, step: float) -> str:
        return percent(self.drawing.across(step))

    def y(self, value: float) -> str:
        return percent(1 - self.axis.place([value])[0])

    def path(self, lines: Lines, closed: bool = False) -> Markup:
        """In a square of SIDE units. It is markup, so that it is not clipped as long text is."""
        return Markup("".join(self._piece(line) + "z" * closed for line in lines))

    def _piece(self, points: list[Point]) -> str:
        steps, values = np.transpose(points)
        shares = np.column_stack([list(map(self.drawing.across, steps)), 1 - self.axis.place(values)])
        rounded = np.rint(shares * SIDE).astype(int).tolist()
        corners = [
            point
            for at, point in enumerate(rounded)
            if not (0 < at < len(rounded) - 1 and _on_the_level(rounded[at - 1], point, rounded[at + 1]))
        ]
        return "M" + " ".join(f"{x},{y}" for x, y in corners)


def _on_the_level(before: list[int], point: list[int], after: list[int]) -> bool:
    return before[1] == point[1] == after[1] and min(before[0], after[0]) <= point[0] <= max(before[0], after[0])


def cells(row: list[Cell | None], columns: list[range]) -> dict[int, str]:
    """One path for each level, in which a step is a unit square. An element for each cell would be far larger."""
    found: dict[int, str] = {}
    for level, run in groupby(zip(row, columns, strict=True), key=lambda pair: pair[0].level if pair[0] else None):
        steps = [column for _, column in run]
        if level is not None:
            found[level] = found.get(level, "") + f"M{steps[0][0] - 1},0H{steps[-1][-1]}v1H{steps[0][0] - 1}z"
    return found


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"
