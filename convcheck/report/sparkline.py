"""A chart in a few lines of block characters, for a terminal."""

from __future__ import annotations

import numpy as np

from convcheck.report import axes, text
from convcheck.report.charts import Chart, Key
from convcheck.trace.signals import Series

_BARS = "▁▂▃▄▅▆▇█"
WIDEST = 50


def lines(chart: Chart, key: Key) -> list[str]:
    if np.isnan(chart.ours).all():
        return []
    steps = len(chart.ours)
    stretches = np.array_split(np.arange(steps), min(steps, WIDEST))
    outside = np.abs(chart.used) > 1
    if chart.departs:
        outside[int(chart.departs) - 1] = True  # a drift departs within the band
    # Each stretch shows its most extreme value, so a spike survives with or without a band.
    extremity = np.nan_to_num(np.abs(chart.ours - np.nanmedian(chart.ours)), nan=-1)
    shown = np.array([max(stretch, key=lambda at: (outside[at], extremity[at])) for stretch in stretches])
    axis = axes.for_values(np.concatenate([chart.ours[shown], chart.theirs[shown]]), np.array([]))

    def row(name: str, series: Series, not_finite: list[float]) -> str:
        bars = [" " if np.isnan(x) else _BARS[int(x * len(_BARS))] for x in axis.place(axis.clip(series[shown]))]
        marked = ["x" if np.isin(at + 1, not_finite).any() else bar for at, bar in zip(stretches, bars, strict=True)]
        present = series[~np.isnan(series)]
        figures = f"from {present[0]:.4g} to {present[-1]:.4g}" + ("; x is not finite" if not_finite else "")
        return f"    {name:<12}{''.join(marked)}  {figures}"

    found = [f"    {text.one_line(chart.title)}, steps 1 to {steps}:"]
    if not np.isnan(chart.theirs).all():
        found.append(row("fp32" if key.theirs == "fp32" else "fp32 replay", chart.theirs, []))
    found.append(row(key.ours, chart.ours, chart.not_finite))
    if outside.any():
        marks = "".join("^" if outside[stretch].any() else " " for stretch in stretches)
        found.append(f"    out of band {marks}  {key.band}")
    return found
