"""Where an axis has its ticks, and what they read. The page and the PNG plots have the same ones."""

from __future__ import annotations

import math

from matplotlib.ticker import EngFormatter, Locator, LogLocator, MaxNLocator, ScalarFormatter

from convcheck.report import text
from convcheck.report.axes import NEAR_THE_BAND, Axis

Ticks = dict[float, str]
_ROUND = (1, 2, 5, 10)
# Left unset, these follow the user's matplotlibrc, and a label could come out as TeX.
_SCIENTIFIC = ScalarFormatter(useMathText=False, useLocale=False)
_THOUSANDS = EngFormatter(sep="", usetex=False, useMathText=False)


def for_values(axis: Axis) -> Ticks:
    locator: Locator = MaxNLocator(6, steps=_ROUND)
    if axis.kind == "log":  # under three decades, powers of ten alone may give a single label
        locator = LogLocator(subs=(1, 3), numticks=9) if axis.high < 1e3 * axis.low else LogLocator(numticks=5)
    return {x: _number(x) for x in _within(locator, axis.low, axis.high)}


def for_scales(axis: Axis) -> Ticks:
    powers = _within(LogLocator(base=2, numticks=5), axis.low, axis.high)
    return {x: "1" if x == 1 else f"2^{math.log2(x):.0f}" for x in powers}


def for_shares(axis: Axis) -> Ticks:
    if axis.kind == "linear":
        return {0: "0", 0.5: "50%", 1: "alarm"}
    beyond = {x: text.share(x) for x in _within(LogLocator(numticks=5), 1, axis.high)}
    return beyond | {0.1: "≤10%", 1: "alarm"}


def for_distances(farthest: float) -> Ticks:
    """Names the band, and the farthest share of it if that is well outside."""
    if abs(farthest) > NEAR_THE_BAND:
        return {0: "band", farthest: text.share(abs(farthest))}
    return {0: "band"}


def for_steps(steps: int) -> Ticks:
    later = _within(MaxNLocator(5, steps=_ROUND, integer=True), 0, steps)[1:]
    return {x: _THOUSANDS(x) for x in (1, *later)}


def for_span(first: float, last: float) -> Ticks:
    values = _within(MaxNLocator(5, steps=_ROUND, integer=True), first, last)
    return {x: _THOUSANDS(x) if abs(x) >= 1000 else f"{round(x, 12):g}" for x in values}


def _within(locator: Locator, low: float, high: float) -> list[float]:
    """A locator also gives the ticks just beyond the range."""
    return [float(x) for x in locator.tick_values(low, high) if low <= x <= high]


def _number(value: float) -> str:
    return f"{value:g}" if value == 0 or 1e-3 <= abs(value) < 1e5 else _SCIENTIFIC.format_data(value)
