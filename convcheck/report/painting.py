"""Paints drawings with matplotlib. Shapes go straight onto the figure, since Axes would take several times as long."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Polygon
from matplotlib.transforms import Affine2D, Transform

from convcheck.report.drawing import Drawing, Panel, Point
from convcheck.report.lettering import outline

_INK, _QUIET, _RULE, _WELL, _ALARM, _BLUE = "#1c2330", "#5b6575", "#e0e4ea", "#f1f3f6", "#b8281f", "#1c5fd0"
_OURS: dict[str, Any] = {"color": _BLUE, "linewidth": 1.9}
_THEIRS: dict[str, Any] = {"color": "#4a5463", "linewidth": 1.3, "linestyle": (0, (4, 3))}
_BAND: dict[str, Any] = {"facecolor": "#e2e8ef", "edgecolor": "#9fb1c8", "linewidth": 0.8}
_DOT: dict[str, Any] = {"linestyle": "", "marker": "o", "markersize": 4, "color": _BLUE}
_RING: dict[str, Any] = {**_DOT, "markersize": 10, "fillstyle": "none", "markeredgewidth": 2, "color": _ALARM}
_SKIP: dict[str, Any] = {"linestyle": "", "marker": "^", "markersize": 6, "color": "#8f5600"}
_BROKEN: dict[str, Any] = {"linestyle": "", "marker": "x", "markersize": 6, "markeredgewidth": 1.5, "color": _ALARM}
_WIDTH, _HEIGHT, _HEAD, _MARGIN = 400, 350, 110, 20
_DPI = 72  # so that a point is a pixel


def png(heading: str, summary: str, key: tuple[str, str, str], drawings: list[Drawing]) -> bytes:
    """`key` names the solid line, the dashed line and the band."""
    columns = 4 if len(drawings) == 4 else 3
    width, height = columns * _WIDTH + _MARGIN, _HEAD + _HEIGHT * math.ceil(len(drawings) / columns)
    figure = Figure((width / _DPI, height / _DPI), _DPI, facecolor="white")
    figure.set_layout_engine("none")  # whatever the user's matplotlibrc says
    head = _Area(figure, Affine2D().scale(1, -1).translate(_MARGIN, height))
    head.write((0, 32), heading, 19, _INK, widest=width - 2 * _MARGIN)
    head.write((0, 56), summary, 14, _INK, widest=width - 2 * _MARGIN)
    _key(head, key, drawings)
    for at, drawing in enumerate(drawings):
        row, column = divmod(at, columns)
        _chart(figure, drawing, _MARGIN + column * _WIDTH, height - _HEAD - row * _HEIGHT)
    stream = io.BytesIO()
    FigureCanvasAgg(figure).print_png(stream, pil_kwargs={"compress_level": 2})
    return stream.getvalue()


class _Area:
    """A part of the figure, with coordinates of its own."""

    def __init__(self, figure: Figure, transform: Transform) -> None:
        self._figure, self._transform = figure, transform

    def line(self, points: Sequence[Point], **style: Any) -> None:
        if points:
            xs, ys = zip(*points, strict=True)
            self._figure.add_artist(Line2D(xs, ys, transform=self._transform, **style))

    def fill(self, points: Sequence[Point], **style: Any) -> None:
        if points:
            self._figure.add_artist(Polygon(points, transform=self._transform, **style))

    def write(
        self, at: Point, words: str, size: int = 12, color: str = _QUIET, align: float = 0, widest: int = _WIDTH - 20
    ) -> float:
        """`align` is the share of the text that lies left of `at`. Returns its width in pixels."""
        shape, width = outline(words, widest / size)
        x, y = self._transform.transform(at)
        placed = Affine2D().scale(size).translate(round(x - align * width * size), round(y))
        self._figure.add_artist(PathPatch(shape, transform=placed, facecolor=color, linewidth=0, snap=False, zorder=3))
        return width * size


def _key(head: _Area, names: tuple[str, str, str], drawings: list[Drawing]) -> None:
    entries = list(zip(names, (_OURS, _THEIRS, _BAND), strict=True))
    entries += [("leaves its band", _RING)] * any(x.values.departure for x in drawings)
    entries += [("skipped step", _SKIP)] * any(x.skipped for x in drawings)
    entries += [("not finite", _BROKEN)] * any(x.not_finite for x in drawings)
    x, y = 0.0, 82
    for name, style in entries:
        if style is _BAND:
            head.fill([(x, y - 5), (x + 22, y - 5), (x + 22, y + 5), (x, y + 5)], **style)
        else:
            head.line([(x + 14, y)] if "marker" in style else [(x, y), (x + 22, y)], **style)
        x += 50 + head.write((x + 28, y + 4), name)


def _chart(figure: Figure, drawing: Drawing, left: int, top: int) -> None:
    pixels = _Area(figure, Affine2D().scale(1, -1).translate(left, top))
    pixels.write((0, 14), drawing.chart.title, 15, _INK)
    for at, line in enumerate(textwrap.wrap(drawing.chart.caption, 58, max_lines=2)):
        pixels.write((0, 318 + 15 * at), line)
    start, width = 52, _WIDTH - 80
    panels = [(drawing.values, 40, 170), (drawing.strip, 218, 60)] if drawing.strip else [(drawing.values, 40, 238)]
    for panel, down, height in panels:
        area = _Area(figure, Affine2D().scale(width, height).translate(left + start, top - down - height))
        _panel(area, drawing, panel, height)
    pixels.write((start - 6, 295), "step", align=1)
    for x, label in drawing.ticks:
        pixels.write((start + x * width, 295), label, align=0.5)
    if drawing.cursor and drawing.cursor[1]:
        x, label = drawing.cursor
        pixels.write((start + x * width, 35), label, color=_ALARM, align=round(x), widest=200)


def _panel(area: _Area, drawing: Drawing, panel: Panel, height: int) -> None:
    if (stopped := drawing.stopped) is not None:
        area.fill([(stopped, 0), (1, 0), (1, 1), (stopped, 1)], facecolor=_WELL, linewidth=0)
        if panel is drawing.values:
            area.write((0.99, 0.02), f"stopped after step {drawing.chart.stopped_after}", align=1)
    levels = [0, *(y for y, _ in panel.ticks)]
    area.line([x for y in levels for x in ((0, y), (1, y), (math.nan, y))], color=_RULE, linewidth=0.8, zorder=0.5)
    for y, label in panel.ticks:
        area.write((-0.02, y - 4 / height), label, align=1)
    area.fill(panel.band, **_BAND)
    area.line(panel.theirs, **_THEIRS)
    area.line(panel.ours, **_OURS)
    area.line(panel.dots, **_DOT)
    if drawing.cursor:
        area.line([(drawing.cursor[0], 0), (drawing.cursor[0], 1)], color=_ALARM, linewidth=1, linestyle=(0, (2, 3)))
    area.line([panel.departure] if panel.departure else [], **_RING)
    if panel is drawing.values:
        area.line([(x, 0.02) for x in drawing.skipped], **_SKIP)
        area.line([(x, 0.98) for x in drawing.not_finite], **_BROKEN)
