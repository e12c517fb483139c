"""A finished run's log as charts. Its steps may be any numbers, so they are laid on a fine, even grid."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from convcheck.logs.plotted import Plotted
from convcheck.report import text
from convcheck.report.charts import Chart, Span
from convcheck.results import CaseResult
from convcheck.trace.signals import Series

_PLACES = 1000


def of_log(case: CaseResult, plots: list[Plotted]) -> list[Chart]:
    spans = {}
    for unit in {plot.unit for plot in plots}:
        steps = [step for plot in plots if plot.unit == unit for step in plot.steps + plot.not_finite]
        spans[unit] = Span(min(steps), max(*steps, min(steps) + 1), unit, _PLACES)
    return [_chart(case, plot, spans[plot.unit]) for plot in plots]


def key(charts: list[Chart]) -> tuple[str, str, str]:
    has_band = any(not np.isnan(chart.theirs).all() for chart in charts)
    return ("this run", "references", "band") if has_band else ("this run", "", "")


def _chart(case: CaseResult, plot: Plotted, span: Span) -> Chart:
    def laid(values: list[float] | tuple[float, ...]) -> Series:
        series = np.full(_PLACES, np.nan)
        series[[span.place(step) - 1 for step in plot.steps]] = values
        return series

    nothing = np.full(_PLACES, np.nan)
    caption = f"Each point is the mean of {plot.each:,} values." if plot.each > 1 else ""
    broken = [span.place(step) for step in plot.not_finite]
    chart = Chart(
        plot.name, caption, laid(plot.values), nothing, nothing, nothing, nothing, span=span, not_finite=broken
    )
    own = [x for x in case.findings if x.where == plot.name and (x.cause == "curve") == bool(plot.band)]
    if own and own[0].step is not None and own[0].cause != "ended-early":
        chart = replace(chart, cursor=(span.place(own[0].step), text.title(own[0])))
    if plot.band:
        theirs, low, high, used = map(laid, zip(*plot.band, strict=True))
        departs = None if plot.departs is None else span.place(plot.departs)
        title = f"{plot.name}, against the references"
        return replace(chart, title=title, theirs=theirs, low=low, high=high, used=used, departs=departs)
    return replace(chart, kind="scale") if plot.is_scale else chart
