"""A chart as shapes in a unit square, whose origin is at the bottom left. SVG and PNG only have to paint them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from convcheck.report import axes, thinning
from convcheck.report.charts import Chart
from convcheck.trace.signals import Series

Point = tuple[float, float]
_MOST_DOTS = 12
_FARTHEST = 1e6


@dataclass(frozen=True)
class Panel:
    ticks: list[tuple[float, str]]
    band: list[Point]
    theirs: list[Point]
    ours: list[Point]
    dots: list[Point]
    """A line of few points would not show where it was measured, and a line of one would not show at all."""
    departure: Point | None


@dataclass(frozen=True)
class Drawing:
    chart: Chart
    values: Panel
    strip: Panel | None
    """The distance from the band's centre. A band is often too thin to see on the values' own axis."""
    ticks: list[tuple[float, str]]
    cursor: tuple[float, str] | None
    skipped: list[float]
    not_finite: list[float]
    stopped: float | None
    thinned: bool


def draw(chart: Chart) -> Drawing:
    steps = len(chart.ours)
    # The band is drawn at the same steps as the case, so that a point outside it is outside in the picture too.
    kept = np.unique(np.concatenate([thinning.extremes(x) for x in (chart.ours, chart.used, chart.theirs, chart.high)]))
    kept = np.union1d(kept, [chart.departs - 1]) if chart.departs else kept

    def across(step: float) -> float:
        return (step - 0.5) / steps

    def points(heights: Series) -> list[Point]:
        places = kept[~np.isnan(heights[kept])]
        line = list(zip(((places + 0.5) / steps).tolist(), heights[places].tolist(), strict=True))
        return line if chart.kind != "scale" else _stairs(line, 0.5 / steps)

    def panel(axis: axes.Axis, ours: Series, theirs: Series, low: Series, high: Series) -> Panel:
        heights = axis.place(ours)
        line = points(heights)
        return Panel(
            ticks=[(float(axis.place(np.array([value]))[0]), label) for value, label in axis.ticks],
            band=points(axis.place(low)) + points(axis.place(high))[::-1],
            theirs=points(axis.place(theirs)),
            ours=line,
            dots=line if len(line) <= _MOST_DOTS and chart.kind != "scale" else [],
            departure=(across(chart.departs), float(heights[chart.departs - 1])) if chart.departs else None,
        )

    strip = None
    if not np.isnan(chart.used).all():
        used, level = np.clip(chart.used, -_FARTHEST, _FARTHEST), np.zeros(steps)
        axis = axes.for_distances(used)
        below, above = axis.place(axes.bent(np.array([-1.0, 1.0]))).tolist()
        strip = panel(axis, axes.bent(used), level * np.nan, level, level)
        strip = replace(strip, band=[(0, below), (1, below), (1, above), (0, above)])
    return Drawing(
        chart,
        panel(_axis(chart), chart.ours, chart.theirs, chart.low, chart.high),
        strip,
        ticks=[(across(step), label) for step, label in axes.step_ticks(steps)],
        cursor=(across(chart.cursor[0]), chart.cursor[1]) if chart.cursor else None,
        skipped=[across(step) for step in thinning.spaced(chart.skipped, steps)],
        not_finite=[across(step) for step in thinning.spaced(chart.not_finite, steps)],
        stopped=None if chart.stopped_after is None else chart.stopped_after / steps,
        thinned=int(np.count_nonzero(~np.isnan(chart.ours))) > len(kept),
    )


def _axis(chart: Chart) -> axes.Axis:
    band = np.concatenate([chart.low, chart.high])
    if chart.kind == "scale":
        return axes.for_scales(np.concatenate([chart.ours, band]))
    if chart.kind == "margin":
        return axes.for_shares(chart.ours)
    return axes.for_values(np.concatenate([chart.ours, chart.theirs]), band)


def _stairs(line: list[Point], half_step: float) -> list[Point]:
    return [(x + side, y) for x, y in line for side in (-half_step, half_step)]
