"""A chart as lines and marks, in steps and the signal's own units. The page and the PNG plots both paint these."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convcheck.report import axes, thinning, ticks
from convcheck.report.charts import Chart
from convcheck.report.ticks import Ticks
from convcheck.trace.signals import Series

Point = tuple[float, float]
"""A step and a value."""
_MOST_DOTS = 12
_FARTHEST = 1e6


@dataclass(frozen=True)
class Panel:
    axis: axes.Axis
    ticks: Ticks
    band: list[Point]
    theirs: list[Point]
    ours: list[Point]
    dotted: bool
    """A line of few points would not show where it was measured, and a line of one would not show at all."""
    departure: Point | None


@dataclass(frozen=True)
class Drawing:
    chart: Chart
    steps: int
    values: Panel
    strip: Panel | None
    """The distance from the band's centre. A band is often too thin to see on the values' own axis."""
    ticks: Ticks
    skipped: list[int]
    not_finite: list[int]
    thinned: bool


def draw(chart: Chart) -> Drawing:
    steps = len(chart.ours)
    # The band is drawn at the same steps as the case, so that a point outside it is outside in the picture too.
    kept = np.unique(np.concatenate([thinning.extremes(x) for x in (chart.ours, chart.used, chart.theirs, chart.high)]))
    kept = np.union1d(kept, [chart.departs - 1]) if chart.departs else kept
    return Drawing(
        chart,
        steps,
        _values(chart, kept),
        None if np.isnan(chart.used).all() else _strip(chart, kept),
        ticks.for_span(chart.span) if chart.span else ticks.for_steps(steps),
        skipped=thinning.spaced(chart.skipped, steps),
        not_finite=thinning.spaced(chart.not_finite, steps),
        thinned=int(np.count_nonzero(~np.isnan(chart.ours))) > len(kept),
    )


def _values(chart: Chart, kept: thinning.Indices) -> Panel:
    axis, labels = _axis(chart)
    ours, theirs, low, high = (_line(axis.clip(x), kept) for x in (chart.ours, chart.theirs, chart.low, chart.high))
    if chart.kind == "scale":
        ours, low, high = _stairs(ours), _stairs(low), _stairs(high)
    return Panel(
        axis,
        labels if ours or theirs or high else {},
        low + high[::-1],
        theirs,
        ours,
        dotted=len(ours) <= _MOST_DOTS and chart.kind != "scale",
        departure=_departure(chart, ours),
    )


def _strip(chart: Chart, kept: thinning.Indices) -> Panel:
    used = np.clip(chart.used, -_FARTHEST, _FARTHEST)
    farthest = float(used[np.nanargmax(np.abs(used))])
    start, end = 0.5, len(used) + 0.5
    ours = _line(used, kept)
    return Panel(
        axes.for_distances(farthest),
        ticks.for_distances(farthest),
        [(start, -1), (end, -1), (end, 1), (start, 1)],
        [],
        ours,
        dotted=len(ours) <= _MOST_DOTS,
        departure=_departure(chart, ours),
    )


def _axis(chart: Chart) -> tuple[axes.Axis, Ticks]:
    band = np.concatenate([chart.low, chart.high])
    if chart.kind == "scale":
        axis = axes.for_scales(np.concatenate([chart.ours, band]))
        return axis, ticks.for_scales(axis)
    if chart.kind == "margin":
        axis = axes.for_shares(chart.ours)
        return axis, ticks.for_shares(axis)
    axis = axes.for_values(np.concatenate([chart.ours, chart.theirs]), band)
    return axis, ticks.for_values(axis)


def _line(series: Series, kept: thinning.Indices) -> list[Point]:
    present = kept[~np.isnan(series[kept])]
    return list(zip((present + 1).tolist(), series[present].tolist(), strict=True))


def _stairs(line: list[Point]) -> list[Point]:
    return [(step + side, value) for step, value in line for side in (-0.5, 0.5)]


def _departure(chart: Chart, line: list[Point]) -> Point | None:
    return next((point for point in line if point[0] == chart.departs), None)
