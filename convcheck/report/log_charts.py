"""A finished run's log as charts. Its steps may be any numbers, such as fractions of an epoch."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from convcheck.core.results import CaseResult
from convcheck.logs.plot_data import PlotData
from convcheck.report import text
from convcheck.report.charts import Chart, Key, Span
from convcheck.trace.signals import Signal


def of_log(case: CaseResult, plots: list[PlotData]) -> list[Chart]:
    """Charts that count in one unit cover the same range."""
    ranges = {}
    for unit in {plot.unit for plot in plots}:
        steps = [step for plot in plots if plot.unit == unit for step in plot.steps + plot.not_finite]
        ranges[unit] = min(steps), max(steps) if max(steps) > min(steps) else min(steps) + max(abs(min(steps)), 1)
    return [_chart(case, plot, Span(np.array(plot.steps), *ranges[plot.unit])) for plot in plots]


def key(charts: list[Chart]) -> Key:
    if all(np.isnan(chart.theirs).all() for chart in charts):
        return Key("this run", "", "")
    return Key("this run", "mean of the references", "band: the range expected of a healthy run")


def farthest(charts: list[Chart]) -> str:
    """The curve that uses most of its band. Empty with no reference."""
    banded = [chart for chart in charts if not np.isnan(chart.used).all()]
    return max(banded, key=lambda chart: np.nanmax(np.abs(chart.used))).signal if banded else ""


def _chart(case: CaseResult, plot: PlotData, span: Span) -> Chart:
    values, nothing = np.array(plot.values), np.full(len(plot.values), np.nan)
    chart = Chart(plot.name, _caption(plot), values, nothing, nothing, nothing, nothing, span=span, unit=plot.unit)
    chart = replace(chart, signal=Signal(plot.name), not_finite=plot.not_finite, gaps=plot.gaps)
    own = [x for x in case.findings if x.where == plot.name and (x.cause == "curve") == bool(plot.band)]
    if own and own[0].step is not None and own[0].cause != "ended-early":
        chart = replace(chart, cursor=(own[0].step, text.title(own[0])))
    if plot.band:
        theirs, low, high, used = np.transpose(plot.band)
        title = f"{plot.name}, against the references"
        return replace(chart, title=title, theirs=theirs, low=low, high=high, used=used, departs=plot.departs)
    return replace(chart, kind="scale") if plot.is_scale else chart


def _caption(plot: PlotData) -> str:
    words = [f"Each point is the mean of {plot.each:,} values."] if plot.each > 1 else []
    used = [abs(share) for *_, share in plot.band or [] if not np.isnan(share)]
    if used:
        words.append(f"Band used, at most: {text.share(max(used))}.")
    elif plot.values and plot.each == 1:
        lowest, highest, last = min(plot.values), max(plot.values), plot.values[-1]
        words.append(f"It lies between {lowest:.4g} and {highest:.4g}, and its last finite value is {last:.4g}.")
    return " ".join(words)
