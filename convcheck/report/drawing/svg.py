"""Converts a laid-out chart to SVG coordinates for templates/plots.html.

Only numbers pass through here. Text goes through the template, which escapes it.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from markupsafe import Markup

from convcheck.report.drawing.layout import Axis, Drawing, Lines, Point
from convcheck.report.layer_map import Cell

SIDE = 1000
"""Paths are drawn in a square of this many units, which the page stretches to fit."""


@dataclass(frozen=True)
class Frame:
    """Maps steps and values to one panel, whose origin is at the top left."""

    drawing: Drawing
    axis: Axis

    def x(self, step: float) -> str:
        return f"{self.drawing.position(step):.1%}"

    def y(self, value: float) -> str:
        return f"{1 - self.axis.position([value])[0]:.1%}"

    def path(self, lines: Lines, closed: bool = False) -> Markup:
        """Return the path as markup, because the templates shorten any long plain text."""
        return Markup("".join(self._subpath(line) + "z" * closed for line in lines))

    def _subpath(self, points: list[Point]) -> str:
        steps, values = np.transpose(points)
        shares = np.column_stack([list(map(self.drawing.position, steps)), 1 - self.axis.position(values)])
        rounded = np.rint(shares * SIDE).astype(int).tolist()
        corners = [
            point
            for at, point in enumerate(rounded)
            if not (0 < at < len(rounded) - 1 and _is_on_horizontal(rounded[at - 1], point, rounded[at + 1]))
        ]
        return "M" + " ".join(f"{x},{y}" for x, y in corners)


def _is_on_horizontal(before: list[int], point: list[int], after: list[int]) -> bool:
    return before[1] == point[1] == after[1] and min(before[0], after[0]) <= point[0] <= max(before[0], after[0])


def outline_cells(row: list[Cell | None], columns: list[range]) -> dict[int, str]:
    """Return one path for each colour level in a row of the layer map. An element per cell would be far larger."""
    paths: dict[int, str] = {}
    for level, run in groupby(zip(row, columns, strict=True), key=lambda pair: pair[0].level if pair[0] else None):
        steps = [column for _, column in run]
        if level is not None:
            paths[level] = paths.get(level, "") + f"M{steps[0][0] - 1},0H{steps[-1][-1]}v1H{steps[0][0] - 1}z"
    return paths
