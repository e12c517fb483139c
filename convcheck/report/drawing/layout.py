"""Lays a chart out as axes, ticks, lines and marks, in data coordinates. The page and the PNG plots both use it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal

import numpy as np
from matplotlib.scale import AsinhScale, LinearScale, LogScale, ScaleBase
from matplotlib.ticker import EngFormatter, Locator, LogLocator, MaxNLocator, ScalarFormatter
from numpy.typing import ArrayLike, NDArray

from convcheck.report import text
from convcheck.report.charts import Chart, Legend
from convcheck.trace.signals import Series

Point = tuple[float, float]
"""A step and a value."""
Lines = list[list[Point]]
"""A curve in pieces. It breaks wherever a value was expected and there is none."""
Ticks = dict[float, str]

SEGMENTS = 80
"""A long series is cut into this many segments, and only the extremes of each are drawn."""
_MAX_DOTS = 12
_MAX_DISTANCE = 1e6
_SIDE_MARGIN = 0.01


@dataclass(frozen=True)
class Panel:
    axis: Axis
    ticks: Ticks
    band: Lines
    """Closed outlines. Where the band is wider than the axis, they run out of the frame."""
    reference: Lines
    values: Lines
    dots: list[Point]
    """Markers for the points of a sparse line, and for isolated points, which a line would not show."""
    departure: Point | None


@dataclass(frozen=True)
class Drawing:
    chart: Chart
    edges: tuple[float, float]
    """The steps at the left and the right of the frame."""
    main: Panel
    strip: Panel | None
    """A second panel with the distance from the band's centre, because a band is often too thin to see in `main`."""
    ticks: Ticks
    skipped: list[float]
    not_finite: list[float]
    is_thinned: bool

    def position(self, step: float) -> float:
        """Map a step to the frame, from 0 at the left to 1 at the right."""
        left, right = self.edges
        return (step - left) / (right - left)


def lay_out(chart: Chart) -> Drawing:
    if span := chart.span:
        margin = _SIDE_MARGIN * (span.last - span.first)
        edges, ticks = (span.first - margin, span.last + margin), _span_ticks(span.first, span.last)
    else:
        edges, ticks = (0.5, len(chart.values) + 0.5), step_ticks(len(chart.values))
    sampler = _Sampler(chart, edges)
    return Drawing(
        chart,
        edges,
        _lay_out_main(chart, sampler),
        None if np.isnan(chart.used).all() else _lay_out_strip(chart, sampler, edges),
        ticks,
        skipped=_thin_marks(chart.skipped, edges),
        not_finite=_thin_marks(chart.not_finite, edges),
        is_thinned=int(np.count_nonzero(~np.isnan(chart.values))) > len(sampler.kept),
    )


def list_legend_entries(legend: Legend, drawings: list[Drawing]) -> dict[str, str]:
    """Return the label of each kind of line or mark that these drawings contain."""
    charts = [drawing.chart for drawing in drawings]
    stopped_after = charts[0].stopped_after
    entries = {
        "measured": legend.values,
        "reference": legend.reference,
        "band": legend.band,
        "departure": "leaves its band" if any(x.main.departure for x in drawings) else "",
        "safe": "safe loss scales (↓ lower ones were not tried)" if any(x.safe for x in charts) else "",
        "red": "failure or error" if any(x.red_nights for x in charts) else "",
        "skipped-step": "skipped step" if any(x.skipped for x in drawings) else "",
        "not-finite": "inf or NaN" if any(x.not_finite for x in drawings) else "",
        "stopped": "" if stopped_after is None else f"stopped after step {stopped_after}",
    }
    return {mark: label for mark, label in entries.items() if label}


def _lay_out_main(chart: Chart, sampler: _Sampler) -> Panel:
    axis, ticks = _choose_axis(chart)
    values, reference = sampler.lines(axis.clip(chart.values), is_case=True), sampler.lines(axis.clip(chart.reference))
    no_band = np.isnan(chart.low) | np.isnan(chart.high)
    low, high = (sampler.lines(np.where(no_band, np.nan, axis.clip_beyond_frame(x))) for x in (chart.low, chart.high))
    is_stairs = chart.kind == "scale" and not chart.span
    if is_stairs:
        values = list(map(_as_stairs, values))
    return Panel(
        axis,
        ticks if values or reference or high or chart.safe else {},
        [_widen(below) + _widen(above)[::-1] for below, above in zip(low, high, strict=True)],
        list(map(_widen, reference)),
        values,
        dots=[] if is_stairs else _choose_dots(values),
        departure=_find_departure(chart, values),
    )


def _lay_out_strip(chart: Chart, sampler: _Sampler, edges: tuple[float, float]) -> Panel:
    used = np.clip(chart.used, -_MAX_DISTANCE, _MAX_DISTANCE)
    farthest = float(used[np.nanargmax(np.abs(used))])
    reach = max(abs(farthest), _MIN_STRIP_REACH)
    ticks = {0.0: "band"} | ({farthest: text.format_band_share(reach)} if reach > _MIN_STRIP_REACH else {})
    (left, right), values = edges, sampler.lines(used, is_case=True)
    band: Lines = [[(left, -1), (right, -1), (right, 1), (left, 1)]]
    # asinh is about linear inside the band, and logarithmic beyond it.
    axis = Axis(-reach, reach, "asinh")
    return Panel(axis, ticks, band, [], values, _choose_dots(values), _find_departure(chart, values))


def _as_stairs(line: list[Point]) -> list[Point]:
    return [(step + side, value) for step, value in line for side in (-0.5, 0.5)]


def _widen(line: list[Point]) -> list[Point]:
    """Stretch a band or a reference that has a single point across that step, so that it is visible."""
    return _as_stairs(line) if len(line) == 1 else line


def _choose_dots(lines: Lines) -> list[Point]:
    are_few = sum(map(len, lines)) <= _MAX_DOTS
    return [point for line in lines if are_few or len(line) == 1 for point in line]


def _find_departure(chart: Chart, lines: Lines) -> Point | None:
    return next((point for line in lines for point in line if point[0] == chart.departure), None)


# Downsampling


class _Sampler:
    """Downsamples all series of a chart at the same steps, so that a point outside the band is drawn outside it."""

    def __init__(self, chart: Chart, edges: tuple[float, float]) -> None:
        self._steps = steps = chart.steps
        every = chart.values, chart.used, chart.reference, chart.high
        self._expected = np.concatenate([steps[~np.isnan(every).all(axis=0)], chart.skipped, chart.gaps])
        self._not_finite = chart.not_finite
        present = np.flatnonzero(~np.isnan(chart.values))
        after_breaks = np.searchsorted(steps[present], _thin_marks(self._breaks(chart.values, True).tolist(), edges))
        beside_breaks = present[np.intersect1d([after_breaks - 1, after_breaks], np.arange(len(present)))]
        departure = np.flatnonzero(steps == chart.departure)
        self.kept = np.unique(np.concatenate([*map(_find_extremes, every), beside_breaks, departure]))

    def lines(self, series: Series, is_case: bool = False) -> Lines:
        """Return the kept points as lines. The case's own line also breaks where it was inf or NaN."""
        present = self.kept[~np.isnan(series[self.kept])]
        breaks_before = np.searchsorted(self._breaks(series, is_case), self._steps[present])
        pieces = np.split(present, np.flatnonzero(np.diff(breaks_before)) + 1) if present.size else []
        return [list(zip(self._steps[x].tolist(), series[x].tolist(), strict=True)) for x in pieces]

    def _breaks(self, series: Series, is_case: bool) -> Series:
        expected = np.append(self._expected, self._not_finite) if is_case else self._expected
        return np.setdiff1d(expected, self._steps[~np.isnan(series)])


def _find_extremes(series: Series) -> NDArray[np.intp]:
    """Return the indices of both ends, and of each segment's lowest and highest value. A mean would hide a spike."""
    present = np.flatnonzero(~np.isnan(series))
    if present.size <= 2 * SEGMENTS:
        return present
    extremes = [x[pick(series[x])] for x in np.array_split(present, SEGMENTS) for pick in (np.argmin, np.argmax)]
    return np.unique([present[0], *extremes, present[-1]])


def _thin_marks(steps: Sequence[float], edges: tuple[float, float]) -> list[float]:
    """Keep the first and the last of these steps in each segment of the frame."""
    left, right = edges
    inside = sorted(step for step in steps if left <= step <= right)
    segments = (list(x) for _, x in groupby(inside, key=lambda step: (step - left) * SEGMENTS // (right - left)))
    return sorted({step for segment in segments for step in (segment[0], segment[-1])})


# Axes and ticks

_TINY, _HUGE = 1e-150, 1e150  # so that no difference or ratio overflows
_PADDING = 0.08
_MIN_STRIP_REACH = 1.5
"""A strip shows at least this many band widths on each side."""
_ROUND_STEPS = (1, 2, 5, 10)
# Unless these options are given, they follow the user's matplotlibrc, and a label could come out as TeX.
_SCIENTIFIC = ScalarFormatter(useMathText=False, useLocale=False)
_THOUSANDS = EngFormatter(sep="", usetex=False, useMathText=False)


@dataclass(frozen=True)
class Axis:
    """A vertical axis: the range of values that it covers, and its scale."""

    low: float
    high: float
    kind: Literal["linear", "log", "asinh"] = "linear"

    @cached_property
    def scale(self) -> ScaleBase:
        if self.kind == "asinh":
            return AsinhScale(None, linear_width=0.5)
        return LogScale(None) if self.kind == "log" else LinearScale(None)

    @property
    def limits(self) -> Series:
        """The values at the bottom and the top of the frame, which leave room for a mark at either end."""
        return np.asarray(self.scale.get_transform().inverted().transform(self._pad(_PADDING)))

    def clip(self, values: ArrayLike) -> Series:
        return np.asarray(np.clip(values, self.low, self.high), float)

    def clip_beyond_frame(self, values: ArrayLike) -> Series:
        """Clip just outside the frame. A band that was clipped inside it would seem to end there."""
        return np.asarray(np.clip(values, *self._beyond_frame), float)

    def position(self, values: ArrayLike) -> Series:
        """Map values to the frame, from 0 at the bottom to 1 at the top."""
        bottom, top = self._pad(_PADDING)
        scaled = self.scale.get_transform().transform(self.clip_beyond_frame(values))
        return np.asarray((scaled - bottom) / (top - bottom))

    @cached_property
    def _beyond_frame(self) -> Series:
        return np.asarray(self.scale.get_transform().inverted().transform(self._pad(2 * _PADDING)))

    def _pad(self, share: float) -> Series:
        low, high = self.scale.get_transform().transform([self.low, self.high])
        return np.array([low - share * (high - low), high + share * (high - low)])


def fit_value_axis(values: Series, band: Series) -> Axis:
    """Fit an axis to the values, and to as much of the band as keeps the values readable."""
    values, band = _drop_nan(values), _drop_nan(band)
    if not values.size:
        return Axis(0, 1)
    low, high = float(values.min()), float(values.max())
    both = np.concatenate([values, band])
    if low > _TINY and high / low > 50:
        return Axis(max(both.min(), low / 3), min(both.max(), high * 3), "log")
    reach = max(high - low, 0.1 * max(abs(low), abs(high)))
    low, high = max(both.min(), low - reach), min(both.max(), high + reach)
    if high - low > max(1e-4 * abs(high), _TINY):
        return Axis(low, high)
    margin = 0.01 * abs(high) if abs(high) > _TINY else 1.0
    return Axis(low - margin if low else 0, high + margin)


def step_ticks(steps: int) -> Ticks:
    later = _locate(MaxNLocator(5, steps=_ROUND_STEPS, integer=True), 0, steps)[1:]
    return {x: _THOUSANDS(x) for x in (1, *later)}


def _span_ticks(first: float, last: float) -> Ticks:
    steps = _locate(MaxNLocator(5, steps=_ROUND_STEPS, integer=True), first, last)
    return {x: _THOUSANDS(x) if abs(x) >= 1000 else f"{round(x, 12):g}" for x in steps}


def _choose_axis(chart: Chart) -> tuple[Axis, Ticks]:
    if chart.kind == "scale":
        return _choose_scale_axis(np.append(chart.values, [(x.lowest, x.highest) for x in chart.safe]))
    if chart.kind == "band used":
        return _choose_band_used_axis(chart.values)
    axis = fit_value_axis(np.concatenate([chart.values, chart.reference]), np.concatenate([chart.low, chart.high]))
    locator: Locator = MaxNLocator(6, steps=_ROUND_STEPS)
    if axis.kind == "log":  # over fewer than three decades, powers of ten alone may give a single label
        locator = LogLocator(subs=(1, 3), numticks=9) if axis.high < 1e3 * axis.low else LogLocator(numticks=5)
    values = _locate(locator, axis.low, axis.high)
    return axis, {x: f"{x:g}" if x == 0 or 1e-3 <= abs(x) < 1e5 else _SCIENTIFIC.format_data(x) for x in values}


def _choose_scale_axis(scales: Series) -> tuple[Axis, Ticks]:
    """Fit a log axis to the loss scales, with a factor of two to spare on each side."""
    scales = _drop_nan(scales[scales > _TINY])
    axis = Axis(scales.min() / 2, scales.max() * 2, "log") if scales.size else Axis(0.5, 2, "log")
    powers = _locate(LogLocator(base=2, numticks=5), axis.low, axis.high)
    return axis, {x: "1" if x == 1 else f"2^{math.log2(x):.0f}" for x in powers}


def _choose_band_used_axis(shares: Series) -> tuple[Axis, Ticks]:
    """Fit an axis to the shares, always including the limit of 100%."""
    peak = float(_drop_nan(shares).max(initial=0))
    if peak <= 2:
        return Axis(0, max(peak, 1.1)), {0: "0", 0.5: "50%", 1: "100%"}
    return Axis(0.1, peak, "log"), {0.1: "≤10%"} | {
        x: text.format_band_share(x) for x in (1, *_locate(LogLocator(numticks=5), 1, peak))
    }


def _locate(locator: Locator, low: float, high: float) -> list[float]:
    """Return the locator's ticks, without those that it adds just beyond the range."""
    return [float(x) for x in locator.tick_values(low, high) if low <= x <= high]


def _drop_nan(values: Series) -> Series:
    return np.clip(values[~np.isnan(values)], -_HUGE, _HUGE)
