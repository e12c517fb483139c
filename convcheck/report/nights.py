"""A history, on a terminal and as a page."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from markupsafe import Markup
from rich.console import Console

from convcheck.history.course import Course, Night, what_changed
from convcheck.history.records import Entry, Record
from convcheck.history.trends import memory_text, seconds_text, warnings_on
from convcheck.report import html, text
from convcheck.report.charts import Chart, Span
from convcheck.report.screen import say, table

_ON_A_TERMINAL, _ON_THE_PAGE = 14, 90
_MARKS = {"passed": ".", "failed": "F", "error": "E", "skipped": "s"}
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class _Measure:
    name: str
    of: Callable[[Entry], float | None]
    text: Callable[[float], str]
    unit: str = ""
    size: float = 1


_BAND_USED = _Measure("Band used", lambda x: x.band_used, text.share)
_MEASURES = (
    _BAND_USED,
    _Measure("Step time", lambda x: x.step_seconds, seconds_text, "ms", 1e-3),
    _Measure("Peak memory", lambda x: x.memory, memory_text, "MiB", 2**20),
)


@dataclass(frozen=True)
class Row:
    course: Course

    @property
    def name(self) -> str:
        return text.label(self.course.suite, self.course.case)

    @property
    def nights(self) -> list[Night]:
        return self.course.nights[-_ON_THE_PAGE:]

    @property
    def latest(self) -> Entry:
        return self.nights[-1].entry

    @property
    def red_since(self) -> str | None:
        """A case that has left its suite would otherwise be red for good."""
        return self.course.red_since if self.course.is_current else None

    @property
    def absence(self) -> str:
        return "" if self.course.is_current else f"last ran {self.nights[-1].started:%Y-%m-%d}"

    def outcomes(self, most: int) -> list[Night | None]:
        """One for each of its suite's latest runs."""
        own = {night.started: night for night in self.nights}
        return [own.get(started) for started in self.course.runs[-most:]]

    @cached_property
    def warnings(self) -> list[str]:
        return warnings_on(self.course) if self.course.is_current else []

    @property
    def figures(self) -> list[str]:
        return ["" if (value := x.of(self.latest)) is None else x.text(value) for x in _MEASURES]

    @property
    def log(self) -> list[tuple[int, Night, str]]:
        """Each night with its number, and what changed since the one before, beside the commit."""
        found = []
        for number, (then, now) in enumerate(zip([self.nights[0], *self.nights], self.nights, strict=False), 1):
            found.append(
                (number, now, "; ".join(what_changed(replace(then.entry, commit=now.entry.commit), now.entry)))
            )
        return found

    def plots(self) -> Markup:
        charts = [chart for measure in _MEASURES if (chart := _chart(self.nights, measure))]
        band = "room before an alarm" if any(chart.kind == "margin" for chart in charts) else ""
        return html.plots_of(charts, ("each night", "", band)) if charts else Markup()


def rows_of(courses: list[Course]) -> list[Row]:
    """What needs attention first."""
    return sorted(map(Row, courses), key=lambda row: (not row.red_since, not row.warnings))


def tally(rows: list[Row], records: list[Record]) -> str:
    red, warned = sum(bool(row.red_since) for row in rows), sum(bool(row.warnings) for row in rows)
    days = " to ".join(dict.fromkeys(f"{x.started:%Y-%m-%d}" for x in (records[0], records[-1])))
    nights = "1 night" if len(records) == 1 else f"{len(records)} nights"
    return f"{red} of {len(rows)} red, {warned} with a warning, over {nights} ({days})"


def show(screen: Console, rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        nights = row.nights[-_ON_A_TERMINAL:]
        bars = [_bars(nights, x) if screen.encoding.startswith("utf") else "" for x in _MEASURES]
        trends = [f"{line} {figure}".strip() for line, figure in zip(bars, row.figures, strict=True)]
        marks = "".join(_MARKS[x.entry.outcome] if x else "_" for x in row.outcomes(_ON_A_TERMINAL))
        return [row.name, row.absence or row.latest.outcome, marks, *trends]

    table(screen, ["case", "latest", "nights", *(x.name.lower() for x in _MEASURES)], map(cells, rows))
    say(screen, "The oldest night is on the left: . passed, F failed, E error, s skipped, _ not run.", "dim")
    for row in rows:
        if line := row.red_since:
            say(screen, f"\nRED {row.name}  {text.one_line(row.course.ran[-1].entry.cause or 'error')}", "bold red")
            say(screen, f"  {text.one_line(line)}")
        if row.warnings:
            say(screen, f"\nWARNING {row.name}", "bold yellow")
            say(screen, "\n".join(f"  {warning}" for warning in row.warnings))


def page(rows: list[Row], records: list[Record]) -> str:
    return (
        html.templates()
        .get_template("history.html")
        .render(rows=rows, tally=tally(rows, records), most_plotted=html.MOST_PLOTTED)
    )


def _bars(nights: list[Night], measure: _Measure) -> str:
    """From zero, so that noise looks as small as it is."""
    values = [measure.of(night.entry) for night in nights]
    top = 1 if measure is _BAND_USED else max(filter(None, values), default=1)
    return "".join(" " if x is None else _BARS[min(max(int(x / top * 8), 0), 7)] for x in values).strip()


def _chart(nights: list[Night], measure: _Measure) -> Chart | None:
    values = np.array([measure.of(night.entry) for night in nights], float) / measure.size
    if np.isnan(values).all():
        return None
    count, nothing = len(nights), np.full(len(nights), np.nan)
    span = Span(1, max(count, 2), "night", count)
    if measure is _BAND_USED:
        caption = f"Night 1 is {nights[0].when}."
        return Chart(
            measure.name, caption, values, nothing, np.zeros(count), np.ones(count), nothing, "margin", span=span
        )
    kinds = len({night.entry.hardware for night in nights if measure.of(night.entry)})
    caption = f"On {kinds} kinds of hardware." if kinds > 1 else ""
    return Chart(f"{measure.name}, {measure.unit}", caption, values, nothing, nothing, nothing, nothing, span=span)
