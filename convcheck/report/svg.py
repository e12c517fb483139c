"""Shapes as SVG coordinates. Only numbers pass through here; text goes through the templates, which escape it.

matplotlib's own SVG is several times as large and as slow, and its type would stretch with the page.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from convcheck.report.axes import Axis
from convcheck.report.layers import NO_VALUE

if TYPE_CHECKING:
    from convcheck.report.drawing import Point

SIDE = 1000


@dataclass(frozen=True)
class Frame:
    """Places steps and values in a panel, whose origin is at the top left."""

    steps: int
    axis: Axis

    def x(self, step: float) -> str:
        return percent((step - 0.5) / self.steps)

    def y(self, value: float) -> str:
        return percent(1 - self.axis.place([value])[0])

    def path(self, points: list[Point]) -> Markup:
        """In a square of SIDE units. It is markup, so that it is not clipped as long text is."""
        steps, values = np.transpose(points)
        shares = np.column_stack([(steps - 0.5) / self.steps, 1 - self.axis.place(values)])
        rounded = np.rint(shares * SIDE).astype(int).tolist()
        corners = [
            point
            for at, point in enumerate(rounded)
            if not (0 < at < len(rounded) - 1 and _on_the_level(rounded[at - 1], point, rounded[at + 1]))
        ]
        return Markup("M" + " ".join(f"{x},{y}" for x, y in corners))


def _on_the_level(before: list[int], point: list[int], after: list[int]) -> bool:
    return before[1] == point[1] == after[1] and min(before[0], after[0]) <= point[0] <= max(before[0], after[0])


def cells(levels: NDArray[np.intp]) -> dict[int, str]:
    """One path for each level, with a unit square for each cell. An element for each cell would be far larger."""
    found: dict[int, list[str]] = {}
    for y, row in enumerate(levels.tolist()):
        x = 0
        for level, run in groupby(row):
            width = len(list(run))
            if level != NO_VALUE:
                found.setdefault(level, []).append(f"M{x},{y}h{width}v1h-{width}z")
            x += width
    return {level: "".join(parts) for level, parts in sorted(found.items())}


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"
