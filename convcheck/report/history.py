"""Shows a history of nightly runs, on a terminal and as history.html."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from rich.console import Console

from convcheck.core.errors import Exit
from convcheck.history import trends
from convcheck.history.records import Entry, Record
from convcheck.history.trends import CaseHistory, Night
from convcheck.report import html, text
from convcheck.report.charts import Chart, ChartSet, Legend
from convcheck.report.screen import BARS, say, table

_NIGHTS_ON_TERMINAL, _NIGHTS_ON_PAGE = 14, 90
_MARKS = {"passed": ".", "failed": "F", "error": "E", "skipped": "s"}


@dataclass(frozen=True)
class _Measure:
    """A quantity that is tracked from night to night."""

    name: str
    read: Callable[[Entry], float | None]
    format: Callable[[float], str]
    unit: str = ""
    unit_size: float = 1


_BAND_USED = _Measure("Band used", lambda x: x.band_used, text.format_band_share)
_MEASURES = (
    _BAND_USED,
    _Measure("Step time", lambda x: x.step_seconds, trends.seconds_text, "ms", 1e-3),
    _Measure("Peak memory", lambda x: x.memory, trends.memory_text, "MiB", 2**20),
)


@dataclass(frozen=True)
class Row:
    """One case, as the terminal and the page show it."""

    history: CaseHistory

    @property
    def name(self) -> str:
        return text.label(self.history.suite, self.history.case)

    @property
    def nights(self) -> list[Night]:
        return self.history.nights[-_NIGHTS_ON_PAGE:]

    @property
    def red_since(self) -> str | None:
        """None for a case that was removed from its suite, which would otherwise stay red forever."""
        return None if self.history.is_removed else self.history.red_since

    @cached_property
    def warnings(self) -> list[str]:
        return [] if self.history.is_removed else trends.find_trend_warnings(self.history)

    @property
    def current(self) -> Entry:
        """The latest result, except that a failure or error stays current while the case is skipped."""
        return self.history.ran[-1].entry if self.red_since else self.nights[-1].entry

    @property
    def absence(self) -> str:
        """Why the case is missing from its suite's latest run. Empty if it ran."""
        ran, is_removed = self.history.ran, self.history.is_removed
        if not ran and not is_removed:
            return "has never run"
        is_stale = ran and ran[-1].started < self.history.suite_runs[-1]
        last = [f"last ran {ran[-1].started:%Y-%m-%d}"] if is_stale else []
        return ", ".join(["removed from its suite", *last] if is_removed else last)

    @property
    def figures(self) -> dict[str, str]:
        """The current value of each measure, by name. Empty if it was not measured."""
        return {x.name: "" if (value := x.read(self.current)) is None else x.format(value) for x in _MEASURES}

    def latest_nights(self, count: int) -> list[Night | None]:
        """Return the case's night for each of the suite's latest runs, or None where it was not selected."""
        by_start = {night.started: night for night in self.nights}
        return [by_start.get(started) for started in self.history.suite_runs[-count:]]

    def list_changes(self) -> list[tuple[int, Night, str]]:
        """Return each night with its number, and what changed since the night before, apart from the commit."""
        pairs = zip([self.nights[0], *self.nights], self.nights, strict=False)
        return [
            (number, new, "; ".join(trends.list_changes(replace(old.entry, commit=new.entry.commit), new.entry)))
            for number, (old, new) in enumerate(pairs, 1)
        ]

    def render_plots(self) -> Markup:
        charts = [chart for measure in _MEASURES if (chart := _chart_measure(self.nights, measure))]
        band = "inside the band" if any(chart.kind == "band used" for chart in charts) else ""
        return html.render_charts(ChartSet(charts, Legend("each night", "", band))) if charts else Markup()


class Verdict(NamedTuple):
    words: str
    tone: str
    strict_exit: Exit


@dataclass(frozen=True)
class Overview:
    """A whole history. The page, the terminal's last line and the exit code under --strict share its verdict."""

    records: list[Record]
    newest_is_unread: bool = False

    @cached_property
    def rows(self) -> list[Row]:
        """Red cases come first, and then those with warnings."""
        rows = map(Row, trends.collect_case_histories(self.records))
        return sorted(rows, key=lambda row: (not row.red_since, not row.warnings, row.history.is_removed))

    @property
    def verdict(self) -> Verdict:
        has_warnings = any(row.warnings for row in self.rows)
        if any(row.red_since for row in self.rows):
            return Verdict("Red", "failed", Exit.FAILED)
        if self.newest_is_unread:
            return Verdict("The last night is unreadable", "error", Exit.FAILED if has_warnings else Exit.UNJUDGED)
        if all(entry.outcome == "skipped" for entry in self.records[-1].cases):
            return Verdict("Nothing ran on the last night", "error", Exit.FAILED if has_warnings else Exit.NOTHING_RAN)
        if has_warnings:
            return Verdict("Green, with warnings", "error", Exit.FAILED)
        return Verdict("Green", "passed", Exit.PASSED)

    @property
    def tally(self) -> str:
        rows, records = [row for row in self.rows if not row.history.is_removed], self.records
        red, warned = sum(bool(row.red_since) for row in rows), sum(bool(row.warnings) for row in rows)
        skipped = sum(row.current.outcome == "skipped" for row in rows)
        counts = f"{red} of {len(rows)} red, {warned} with a warning" + (f", {skipped} skipped" if skipped else "")
        days = " to ".join(dict.fromkeys(f"{x.started:%Y-%m-%d}" for x in (records[0], records[-1])))
        nights = "1 night" if len(records) == 1 else f"{len(records)} nights"
        return f"{counts}, over {nights} ({days})"


def show(screen: Console, rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        nights = row.nights[-_NIGHTS_ON_TERMINAL:]
        bars = [_draw_bars(nights, x) if screen.encoding.startswith("utf") else "" for x in _MEASURES]
        measures = [f"{line} {figure}".rstrip() for line, figure in zip(bars, row.figures.values(), strict=True)]
        marks = "".join(_MARKS[x.entry.outcome] if x else "_" for x in row.latest_nights(_NIGHTS_ON_TERMINAL))
        return [row.name, row.current.outcome, marks, *measures, row.absence]

    headings = ["case", "latest", "nights", *(x.name.lower() for x in _MEASURES), ""]
    table(screen, headings, map(cells, rows))
    say(screen, "The oldest night is on the left: . passed, F failed, E error, s skipped, _ not run.", "dim")
    say(screen, "\n".join(text.define_terms(headings)), "dim")
    for row in rows:
        if row.red_since:
            say(screen, f"\nRED {row.name}  {_explain(row.current)}", "bold red")
            say(screen, f"  {text.one_line(row.red_since)}")
        elif row.current.outcome == "skipped" and not row.history.is_removed:
            say(screen, f"\nSKIPPED {row.name}  {_explain(row.current)}", "yellow")
        if row.warnings:
            say(screen, f"\nWARNING {row.name}", "bold yellow")
            say(screen, "\n".join(f"  {warning}" for warning in row.warnings))


def page(overview: Overview) -> str:
    return html.render_template("history.html", overview=overview, explain=_explain, max_plotted=html.MAX_PLOTTED)


def _explain(entry: Entry) -> str:
    """Return the cause and the reason of a night's outcome. Empty for an ordinary pass."""
    if entry.outcome == "passed":
        return f"{entry.cause}, as expected" if entry.cause else ""
    return text.one_line(": ".join(filter(None, [entry.cause, entry.reason])))


def _draw_bars(nights: list[Night], measure: _Measure) -> str:
    """Draw one bar for each night. The bars start at zero, so that noise is not exaggerated."""
    values = [measure.read(night.entry) for night in nights]
    top = 1 if measure is _BAND_USED else max(filter(None, values), default=1)
    return "".join(" " if x is None else BARS[min(max(int(x / top * len(BARS)), 0), len(BARS) - 1)] for x in values)


def _chart_measure(nights: list[Night], measure: _Measure) -> Chart | None:
    values = np.array([measure.read(night.entry) for night in nights], float) / measure.unit_size
    if np.isnan(values).all():
        return None
    marks = {
        "unit": "night",
        "gaps": [number for number, value in enumerate(values, 1) if np.isnan(value)],
        "red_nights": [number for number, night in enumerate(nights, 1) if night.is_red],
    }
    if measure is _BAND_USED:
        return Chart.of_band_used(f"Night 1 is {nights[0].when}.", values, **marks)
    kinds = len({night.entry.hardware for night in nights if measure.read(night.entry)})
    caption = f"Measured on {kinds} kinds of hardware." if kinds > 1 else ""
    return Chart.without_band(f"{measure.name}, {measure.unit}", caption, values, **marks)
