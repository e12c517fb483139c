"""A chart in a few lines of block characters, for a terminal."""

from __future__ import annotations

import numpy as np

from convcheck.report import axes, text
from convcheck.report.charts import Chart
from convcheck.trace.signals import Series

_BARS = "▁▂▃▄▅▆▇█"
WIDEST = 50


def lines(chart: Chart, replayed: bool = False) -> list[str]:
    if np.isnan(chart.ours).all():
        return []
    steps, used = len(chart.ours), np.abs(chart.used)
    stretches = np.array_split(np.arange(steps), min(steps, WIDEST))
    # Each stretch shows its farthest step; failing that, one at which the case has a value.
    rank = np.where(np.isnan(used), np.where(np.isnan(chart.ours), -2, -1), used)
    shown = np.array([stretch[rank[stretch].argmax()] for stretch in stretches])
    axis = axes.for_values(np.concatenate([chart.ours[shown], chart.theirs[shown]]), np.array([]))

    def bars(series: Series) -> str:
        return "".join(" " if np.isnan(x) else _BARS[int(x * len(_BARS))] for x in axis.place(series[shown]))

    outside = used > 1
    if chart.departs:
        outside[chart.departs - 1] = True  # a drift departs within the band
    marks = "".join("^" if outside[stretch].any() else " " for stretch in stretches)
    found = [
        f"    {'replay' if replayed else 'reference':<12}{bars(chart.theirs)}  {text.one_line(chart.signal.in_words)}",
        f"    this case   {bars(chart.ours)}".rstrip(),
    ]
    return [*found, f"    out of band {marks}".rstrip()] if "^" in marks else found
