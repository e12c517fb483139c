"""Paints charts as a PNG with matplotlib: the JUnit attachment of a failed case, and the plot of a refresh."""

from __future__ import annotations

import io
import math
import textwrap
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from convcheck.baseline.change import Change
from convcheck.core.results import CaseResult
from convcheck.report import text
from convcheck.report.charts import ChartSet, chart_refresh
from convcheck.report.drawing.layout import Drawing, Panel, Point, lay_out, list_legend_entries

_BLACK, _GREY, _LIGHT_GREY, _RED, _GREEN = "#1c2330", "#5b6575", "#e0e4ea", "#b8281f", "#17703f"
_MARKER: dict[str, Any] = {"linestyle": "", "color": _RED, "clip_on": False}
_STYLES: dict[str, dict[str, Any]] = {
    "measured": {"color": "#1c5fd0", "linewidth": 1.9, "markersize": 4},
    "reference": {"color": "#4a5463", "linewidth": 1.3, "dashes": (4, 3)},
    "band": {"facecolor": "#9fb1c84d", "edgecolor": "#9fb1c8", "linewidth": 0.8},
    "departure": {**_MARKER, "marker": "o", "markersize": 10, "fillstyle": "none", "markeredgewidth": 2},
    "safe": {"color": _GREEN, "alpha": 0.7, "linewidth": 5},
    "skipped-step": {**_MARKER, "marker": "^", "color": "#8f5600"},
    "not-finite": {**_MARKER, "marker": "x", "markeredgewidth": 1.5},
    "stopped": {"facecolor": "#f1f3f6", "zorder": 0},
}
_RC_PARAMS = {
    "figure.dpi": 72,  # so that a point is a pixel
    "font.size": 12,
    "text.color": _GREY,
    "text.parse_math": False,  # a `$` in a name must not start mathtext
    "axes.axisbelow": True,
    "axes.edgecolor": _LIGHT_GREY,
    "axes.titley": 1,  # otherwise each panel is measured, to place a title that it does not have
    "grid.color": _LIGHT_GREY,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.labelcolor": _GREY for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
}
# In pixels. The layout is fixed, because a layout engine would draw the figure twice.
_CHART_WIDTH, _CHART_HEIGHT, _HEADER_HEIGHT, _MARGIN, _LABEL_WIDTH = 400, 380, 128, 20, 52
_MAX_LABEL_LENGTH = 400  # more characters than any line has room for


def plot_case(suite: str, case: CaseResult, plotted: ChartSet) -> bytes:
    heading = f"{case.outcome.upper()} {text.label(suite, case.name)}   {text.headline(case)}"
    return _render(heading, " ".join(text.details(case)[:1]), plotted)


def plot_refresh(suite: str, change: Change) -> bytes:
    if change.old is None:
        return _render(f"{suite}: a new baseline", "There is no old baseline to compare with.", chart_refresh(change))
    remarks = " ".join(reversed(change.remarks))  # the most serious remark is the last, and the line may be cut
    return _render(f"{suite}: the new baseline against the old", remarks, chart_refresh(change))


def fit_label(label: Text, max_width: float) -> None:
    """Make a label one legible line of at most `max_width` pixels, whatever text the user put into it."""
    font = get_font(findfont(label.get_fontproperties()))
    line = text.one_line(label.get_text()[:_MAX_LABEL_LENGTH])
    # Escape characters that the font lacks, which matplotlib would draw as empty boxes, with a warning.
    line = "".join(x if font.get_char_index(ord(x)) else ascii(x)[1:-1] for x in line)
    label.set_text(line)
    while line and (width := label.get_window_extent().width) > max_width:
        line = line[: int(len(line) * max_width / width)]
        label.set_text(f"{line}…")


def _render(heading: str, summary: str, plotted: ChartSet) -> bytes:
    drawings = list(map(lay_out, plotted.charts))
    columns = 4 if len(drawings) == 4 else 2 if len(drawings) < 3 else 3
    width = columns * _CHART_WIDTH + _MARGIN
    height = _HEADER_HEIGHT + _CHART_HEIGHT * math.ceil(len(drawings) / columns)
    with matplotlib.style.context(["default", _RC_PARAMS]):  # ignores the user's matplotlibrc
        figure = Figure((width / 72, height / 72))
        canvas = FigureCanvasAgg(figure)
        _write(figure, (_MARGIN, height - 32), heading, 19, width - 2 * _MARGIN)
        _write(figure, (_MARGIN, height - 56), summary, 14, width - 2 * _MARGIN)
        _paint_legend(figure, list_legend_entries(plotted.legend, drawings), (_MARGIN / width, 1 - 66 / height))
        for position, drawing in enumerate(drawings):
            row, column = divmod(position, columns)
            _paint_chart(
                figure, drawing, _MARGIN + column * _CHART_WIDTH, height - _HEADER_HEIGHT - row * _CHART_HEIGHT
            )
        stream = io.BytesIO()
        canvas.print_png(stream, pil_kwargs={"compress_level": 2})
    return stream.getvalue()


def _write(figure: Figure, pixel: tuple[int, int], words: str, size: int, max_width: int, color: str = _BLACK) -> None:
    fit_label(figure.text(*pixel, words, size=size, color=color, transform=None), max_width)


def _paint_legend(figure: Figure, entries: dict[str, str], corner: tuple[float, float]) -> None:
    handles = [
        Patch(label=label, **_STYLES[mark])
        if "facecolor" in _STYLES[mark]
        else Line2D([], [], label=label, **_STYLES[mark])
        for mark, label in entries.items()
    ]
    position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": corner, "borderpad": 0, "borderaxespad": 0}
    figure.legend(handles=handles, ncols=math.ceil(len(handles) / 2), frameon=False, **position)


def _paint_chart(figure: Figure, drawing: Drawing, left: int, top: int) -> None:
    def add_panel(panel: Panel, offset: int, height: int) -> Axes:
        box = left + _LABEL_WIDTH, top - offset - height, _CHART_WIDTH - 80, height
        axes = figure.add_axes(Bbox.from_bounds(*box).transformed(figure.transFigure.inverted()).bounds)
        _paint_panel(axes, drawing, panel)
        return axes

    chart = drawing.chart
    _write(figure, (left, top - 14), chart.title, 15, _CHART_WIDTH - _MARGIN)
    for number, line in enumerate(textwrap.wrap(chart.caption, 58, max_lines=4)):
        _write(figure, (left, top - 318 - 15 * number), line, 12, _CHART_WIDTH - _MARGIN, _GREY)
    main = add_panel(drawing.main, 40, 170 if drawing.strip else 238)
    bottom = add_panel(drawing.strip, 218, 60) if drawing.strip else main
    bottom.set_xticks(list(drawing.ticks), drawing.ticks.values())
    bottom.annotate(chart.unit, (0, 0), (-10, -6), "axes fraction", "offset points", ha="right", va="top")

    by_step = main.get_xaxis_transform()  # x is a step, and y a share of the frame's height
    _plot(main, [(step, 0.02) for step in drawing.skipped], transform=by_step, **_STYLES["skipped-step"])
    _plot(main, [(step, 0.98) for step in drawing.not_finite], transform=by_step, **_STYLES["not-finite"])
    for safe in chart.safe:
        ends: list[Point] = [(safe.step, safe.lowest), (safe.step, safe.highest)]
        _plot(main, ends, marker="s", markersize=5, markeredgewidth=0, **_STYLES["safe"])
        if safe.is_open:
            main.annotate(
                "↓", ends[0], (0, -4), textcoords="offset points", color=_GREEN, size=14, ha="center", va="top"
            )
    if chart.cursor:
        step, label = chart.cursor
        side = "right" if drawing.position(step) > 0.5 else "left"
        fit_label(main.text(step, 1.03, label, transform=by_step, color=_RED, ha=side), _CHART_WIDTH / 2)


def _paint_panel(axes: Axes, drawing: Drawing, panel: Panel) -> None:
    chart = drawing.chart
    axes.set_yscale(panel.axis.scale)
    axes.set(xlim=drawing.edges, ylim=panel.axis.limits, xticks=[])
    axes.set_yticks(list(panel.ticks), panel.ticks.values())
    axes.minorticks_off()
    axes.grid(axis="y")
    if chart.stopped_after is not None:
        axes.axvspan(chart.stopped_after + 0.5, drawing.edges[1], **_STYLES["stopped"])
    for outline in panel.band:
        axes.fill(*zip(*outline, strict=True), **_STYLES["band"])
    for line in panel.values:
        _plot(axes, line, **_STYLES["measured"])
    for line in panel.reference:
        _plot(axes, line, **_STYLES["reference"])
    _plot(axes, panel.dots, marker="o", linestyle="", **_STYLES["measured"])
    if chart.cursor:
        axes.axvline(chart.cursor[0], color=_RED, linewidth=1, dashes=(2, 3))
    if panel.departure:
        axes.plot(*panel.departure, **_STYLES["departure"])


def _plot(axes: Axes, points: list[Point], **style: Any) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), **style)
