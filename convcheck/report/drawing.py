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
Lines = list[list[Point]]
"""A curve in pieces. It is broken wherever a value was due and there is none."""
_MOST_DOTS = 12
_FARTHEST = 1e6
_SIDE_MARGIN = 0.01


@dataclass(frozen=True)
class Panel:
    axis: axes.Axis
    ticks: Ticks
    band: Lines
    """Outlines. Where the band is wider than the axis they run out of the frame."""
    theirs: Lines
    ours: Lines
    dots: list[Point]
    """A line of few points would not show where it was measured, and a line of one would not show at all."""
    departure: Point | None


@dataclass(frozen=True)
class Drawing:
    chart: Chart
    edges: tuple[float, float]
    """The steps at the left and right of the frame."""
    values: Panel
    strip: Panel | None
    """The distance from the band's centre. A band is often too thin to see on the values' own axis."""
    ticks: Ticks
    skipped: list[float]
    not_finite: list[float]
    thinned: bool

    def across(self, step: float) -> float:
        """From 0 at the frame's left to 1 at its right."""
        left, right = self.edges
        return (step - left) / (right - left)


def draw(chart: Chart) -> Drawing:
    if span := chart.span:
        margin = _SIDE_MARGIN * (span.last - span.first)
        edges = span.first - margin, span.last + margin
    else:
        edges = 0.5, len(chart.ours) + 0.5
    pen = _Pen(chart, edges)
    return Drawing(
        chart,
        edges,
        _values(chart, pen),
        None if np.isnan(chart.used).all() else _strip(chart, pen, edges),
        ticks.for_span(span.first, span.last) if span else ticks.for_steps(len(chart.ours)),
        skipped=thinning.spaced(chart.skipped, edges),
        not_finite=thinning.spaced(chart.not_finite, edges),
        thinned=int(np.count_nonzero(~np.isnan(chart.ours))) > len(pen.kept),
    )


class _Pen:
    """Thins all of a chart's series at the same steps, so that a point outside the band is outside it when drawn."""

    def __init__(self, chart: Chart, edges: tuple[float, float]) -> None:
        self._steps = steps = chart.steps
        every = chart.ours, chart.used, chart.theirs, chart.high
        self._due = np.concatenate([steps[~np.isnan(every).all(axis=0)], chart.skipped, chart.gaps])
        self._not_finite = chart.not_finite
        present = np.flatnonzero(~np.isnan(chart.ours))
        after_breaks = np.searchsorted(steps[present], thinning.spaced(self._breaks(chart.ours, True).tolist(), edges))
        beside_breaks = present[np.intersect1d([after_breaks - 1, after_breaks], np.arange(len(present)))]
        departs = np.flatnonzero(steps == chart.departs)
        self.kept = np.unique(np.concatenate([*map(thinning.extremes, every), beside_breaks, departs]))

    def _breaks(self, series: Series, is_ours: bool) -> Series:
        due = np.append(self._due, self._not_finite) if is_ours else self._due
        return np.setdiff1d(due, self._steps[~np.isnan(series)])

    def lines(self, series: Series, is_ours: bool = False) -> Lines:
        present = self.kept[~np.isnan(series[self.kept])]
        breaks_before = np.searchsorted(self._breaks(series, is_ours), self._steps[present])
        pieces = np.split(present, np.flatnonzero(np.diff(breaks_before)) + 1) if present.size else []
        return [list(zip(self._steps[x].tolist(), series[x].tolist(), strict=True)) for x in pieces]


def _values(chart: Chart, pen: _Pen) -> Panel:
    axis, labels = _axis(chart)
    ours, theirs = pen.lines(axis.clip(chart.ours), is_ours=True), pen.lines(axis.clip(chart.theirs))
    neither = np.isnan(chart.low) | np.isnan(chart.high)
    low, high = (pen.lines(np.where(neither, np.nan, axis.clip_beyond_frame(x))) for x in (chart.low, chart.high))
    if chart.kind == "scale" and not chart.span:
        ours = list(map(_stairs, ours))
    return Panel(
        axis,
        labels if ours or theirs or high or chart.safe else {},
        [_wide(below) + _wide(above)[::-1] for below, above in zip(low, high, strict=True)],
        list(map(_wide, theirs)),
        ours,
        dots=[] if chart.kind == "scale" and not chart.span else _dots(ours),
        departure=_departure(chart, ours),
    )


def _strip(chart: Chart, pen: _Pen, edges: tuple[float, float]) -> Panel:
    used = np.clip(chart.used, -_FARTHEST, _FARTHEST)
    farthest = float(used[np.nanargmax(np.abs(used))])
    start, end = edges
    ours = pen.lines(used, is_ours=True)
    return Panel(
        axes.for_distances(farthest),
        ticks.for_distances(farthest),
        [[(start, -1), (end, -1), (end, 1), (start, 1)]],
        [],
        ours,
        dots=_dots(ours),
        departure=_departure(chart, ours),
    )


def _axis(chart: Chart) -> tuple[axes.Axis, Ticks]:
    if chart.kind == "scale":
        axis = axes.for_scales(np.append(chart.ours, [(x.lowest, x.highest) for x in chart.safe]))
        return axis, ticks.for_scales(axis)
    if chart.kind == "margin":
        axis = axes.for_shares(chart.ours)
        return axis, ticks.for_shares(axis)
    axis = axes.for_values(np.concatenate([chart.ours, chart.theirs]), np.concatenate([chart.low, chart.high]))
    return axis, ticks.for_values(axis)


def _stairs(line: list[Point]) -> list[Point]:
    return [(step + side, value) for step, value in line for side in (-0.5, 0.5)]


def _wide(line: list[Point]) -> list[Point]:
    """A band or a reference that has a value at one step alone is drawn across that step."""
    return _stairs(line) if len(line) == 1 else line


def _dots(lines: Lines) -> list[Point]:
    are_few = sum(map(len, lines)) <= _MOST_DOTS
    return [point for line in lines if are_few or len(line) == 1 for point in line]


def _departure(chart: Chart, lines: Lines) -> Point | None:
    return next((point for line in lines for point in line if point[0] == chart.departs), None)
