"""Paints drawings as a PNG, on matplotlib's axes."""

from __future__ import annotations

import io
import math
import textwrap
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox

from convcheck.report.charts import Chart, Key
from convcheck.report.drawing import Drawing, Panel, Point, draw
from convcheck.report.lettering import fit

_INK, _QUIET, _RULE, _WELL, _ALARM, _BLUE = "#1c2330", "#5b6575", "#e0e4ea", "#f1f3f6", "#b8281f", "#1c5fd0"
_OURS: dict[str, Any] = {"color": _BLUE, "linewidth": 1.9, "markersize": 4}
_THEIRS: dict[str, Any] = {"color": "#4a5463", "linewidth": 1.3, "dashes": (4, 3)}
_BAND: dict[str, Any] = {"facecolor": "#9fb1c84d", "edgecolor": "#9fb1c8", "linewidth": 0.8}
_STOPPED: dict[str, Any] = {"facecolor": _WELL, "zorder": 0}
_MARK: dict[str, Any] = {"linestyle": "", "color": _ALARM, "clip_on": False}
_RING: dict[str, Any] = {**_MARK, "marker": "o", "markersize": 10, "fillstyle": "none", "markeredgewidth": 2}
_SKIP: dict[str, Any] = {**_MARK, "marker": "^", "color": "#8f5600"}
_BROKEN: dict[str, Any] = {**_MARK, "marker": "x", "markeredgewidth": 1.5}
_SAFE: dict[str, Any] = {"color": "#17703f", "alpha": 0.7, "linewidth": 5}
_UNTRIED: dict[str, Any] = {"color": "#17703f", "size": 14, "ha": "center", "va": "top"}
_STYLE = {
    "figure.dpi": 72,  # so that a point is a pixel
    "font.size": 12,
    "text.color": _QUIET,
    "text.parse_math": False,  # a `$` in a name is not mathematics
    "axes.axisbelow": True,
    "axes.edgecolor": _RULE,
    "axes.titley": 1,  # or each panel is measured, to place a title that it does not have
    "grid.color": _RULE,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.labelcolor": _QUIET for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
}
# In pixels. The layout is fixed, since a layout engine would draw the figure twice.
_WIDTH, _HEIGHT, _HEAD, _MARGIN, _LABELS = 400, 365, 128, 20, 52


def png(heading: str, summary: str, key: Key, charts: list[Chart]) -> bytes:
    drawings = [draw(chart) for chart in charts]
    columns = 4 if len(drawings) == 4 else 2 if len(drawings) < 3 else 3
    width, height = columns * _WIDTH + _MARGIN, _HEAD + _HEIGHT * math.ceil(len(drawings) / columns)
    with matplotlib.style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
        figure = Figure((width / 72, height / 72))
        canvas = FigureCanvasAgg(figure)
        _write(figure, (_MARGIN, height - 32), heading, 19, width - 2 * _MARGIN)
        _write(figure, (_MARGIN, height - 56), summary, 14, width - 2 * _MARGIN)
        entries, corner = _key(key, drawings), (_MARGIN / width, 1 - 66 / height)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": corner, "borderpad": 0, "borderaxespad": 0}
        figure.legend(handles=entries, ncols=math.ceil(len(entries) / 2), frameon=False, **place)
        for at, drawing in enumerate(drawings):
            row, column = divmod(at, columns)
            _chart(figure, drawing, _MARGIN + column * _WIDTH, height - _HEAD - row * _HEIGHT)
        stream = io.BytesIO()
        canvas.print_png(stream, pil_kwargs={"compress_level": 2})
    return stream.getvalue()


def _write(figure: Figure, pixel: tuple[int, int], words: str, size: int, widest: int, color: str = _INK) -> None:
    fit(figure.text(*pixel, words, size=size, color=color, transform=None), widest)


def _key(names: Key, drawings: list[Drawing]) -> list[Artist]:
    ours, theirs, band = names
    entries = [Line2D([], [], label=ours, **_OURS), Line2D([], [], label=theirs, **_THEIRS), Patch(label=band, **_BAND)]
    entries = [entry for entry, name in zip(entries, names, strict=True) if name]
    if any(x.values.departure for x in drawings):
        entries.append(Line2D([], [], label="leaves its band", **_RING))
    if any(x.chart.safe for x in drawings):
        entries.append(Line2D([], [], label="safe scales at a probed step (↓ lower ones were not tried)", **_SAFE))
    if any(x.skipped for x in drawings):
        entries.append(Line2D([], [], label="skipped step", **_SKIP))
    if any(x.not_finite for x in drawings):
        entries.append(Line2D([], [], label="not finite", **_BROKEN))
    if drawings and (last := drawings[0].chart.stopped_after) is not None:
        entries.append(Patch(label=f"stopped after step {last}", **_STOPPED))
    return entries


def _chart(figure: Figure, drawing: Drawing, left: int, top: int) -> None:
    def panel(shapes: Panel, down: int, height: int) -> Axes:
        box = left + _LABELS, top - down - height, _WIDTH - 80, height
        axes = figure.add_axes(Bbox.from_bounds(*box).transformed(figure.transFigure.inverted()).bounds)
        _panel(axes, drawing, shapes)
        return axes

    chart = drawing.chart
    _write(figure, (left, top - 14), chart.title, 15, _WIDTH - _MARGIN)
    for at, line in enumerate(textwrap.wrap(chart.caption, 58, max_lines=3)):
        _write(figure, (left, top - 318 - 15 * at), line, 12, _WIDTH - _MARGIN, _QUIET)
    values = panel(drawing.values, 40, 170 if drawing.strip else 238)
    lowest = panel(drawing.strip, 218, 60) if drawing.strip else values
    lowest.set_xticks(list(drawing.ticks), drawing.ticks.values())
    lowest.annotate(chart.unit, (0, 0), (-10, -6), "axes fraction", "offset points", ha="right", va="top")

    by_step = values.get_xaxis_transform()  # the height is a share of the frame
    _plot(values, [(step, 0.02) for step in drawing.skipped], transform=by_step, **_SKIP)
    _plot(values, [(step, 0.98) for step in drawing.not_finite], transform=by_step, **_BROKEN)
    for safe in chart.safe:
        values.plot([safe.step] * 2, [safe.lowest, safe.highest], marker="s", markersize=5, markeredgewidth=0, **_SAFE)
        if safe.is_open:
            values.annotate("↓", (safe.step, safe.lowest), (0, -4), textcoords="offset points", **_UNTRIED)
    if chart.cursor:
        step, words = chart.cursor
        side = "right" if drawing.across(step) > 0.5 else "left"
        fit(values.text(step, 1.03, words, transform=by_step, color=_ALARM, ha=side), _WIDTH / 2)


def _panel(axes: Axes, drawing: Drawing, panel: Panel) -> None:
    chart = drawing.chart
    axes.set_yscale(panel.axis.scale)
    axes.set(xlim=drawing.edges, ylim=panel.axis.limits, xticks=[])
    axes.set_yticks(list(panel.ticks), panel.ticks.values())
    axes.minorticks_off()
    axes.grid(axis="y")
    if chart.stopped_after is not None:
        axes.axvspan(chart.stopped_after + 0.5, drawing.edges[1], **_STOPPED)
    for outline in panel.band:
        axes.fill(*zip(*outline, strict=True), **_BAND)
    for lines, style in ((panel.ours, _OURS), (panel.theirs, _THEIRS)):
        for line in lines:
            _plot(axes, line, **style)
    _plot(axes, panel.dots, marker="o", linestyle="", **_OURS)
    if chart.cursor:
        axes.axvline(chart.cursor[0], color=_ALARM, linewidth=1, dashes=(2, 3))
    if panel.departure:
        axes.plot(*panel.departure, **_RING)


def _plot(axes: Axes, points: list[Point], **style: Any) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), **style)
