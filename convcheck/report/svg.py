"""Shapes as SVG path data. Only numbers pass through here; text goes through the templates, which escape it."""

from __future__ import annotations

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from convcheck.report.drawing import Point
from convcheck.report.layers import NO_VALUE

SIDE = 1000


def path(points: list[Point]) -> str:
    """In a square of SIDE units, with its origin at the top left."""
    rounded = [(round(x * SIDE), round((1 - y) * SIDE)) for x, y in points]
    corners = [
        point
        for at, point in enumerate(rounded)
        if not (0 < at < len(rounded) - 1 and _on_the_level(rounded[at - 1], point, rounded[at + 1]))
    ]
    return "M" + " ".join(f"{x},{y}" for x, y in corners) if corners else ""


def _on_the_level(before: tuple[int, int], point: tuple[int, int], after: tuple[int, int]) -> bool:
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
