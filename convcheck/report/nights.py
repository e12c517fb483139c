"""A history, on a terminal and as a page."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from rich.console import Console

from convcheck.core.errors import Exit
from convcheck.history.records import Entry, Record
from convcheck.history.trends import (
    CaseHistory,
    Night,
    collect_case_histories,
    find_trend_warnings,
    list_changes,
    memory_text,
    seconds_text,
)
from convcheck.report import html, text
from convcheck.report.charts import Chart, Key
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
    course: CaseHistory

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
        return None if self.course.is_removed else self.course.red_since

    @property
    def standing(self) -> Entry:
        """The night that decides its colour. Skipping a red case does not mend it."""
        return self.course.ran[-1].entry if self.red_since else self.latest

    @property
    def absence(self) -> str:
        """Empty if it ran in its suite's latest run."""
        ran = self.course.ran
        if not ran and not self.course.is_removed:
            return "has never run"
        last = [f"last ran {ran[-1].started:%Y-%m-%d}"] if ran and ran[-1].started < self.course.suite_runs[-1] else []
        return ", ".join(["left its suite", *last] if self.course.is_removed else last)

    def outcomes(self, most: int) -> list[Night | None]:
        """One for each of its suite's latest runs."""
        own = {night.started: night for night in self.nights}
        return [own.get(started) for started in self.course.suite_runs[-most:]]

    @cached_property
    def warnings(self) -> list[str]:
        return [] if self.course.is_removed else find_trend_warnings(self.course)

    @property
    def figures(self) -> list[str]:
        return ["" if (value := x.of(self.standing)) is None else x.text(value) for x in _MEASURES]

    @property
    def log(self) -> list[tuple[int, Night, str]]:
        """Each night with its number, and what changed since the one before, beside the commit."""
        found = []
        for number, (then, now) in enumerate(zip([self.nights[0], *self.nights], self.nights, strict=False), 1):
            found.append(
                (number, now, "; ".join(list_changes(replace(then.entry, commit=now.entry.commit), now.entry)))
            )
        return found

    def plots(self) -> Markup:
        charts = [chart for measure in _MEASURES if (chart := _chart(self.nights, measure))]
        band = "room before an alarm" if any(chart.kind == "margin" for chart in charts) else ""
        return html.plots_of(charts, Key("each night", "", band)) if charts else Markup()


class Verdict(NamedTuple):
    words: str
    tone: str
    strict_exit: Exit


@dataclass(frozen=True)
class Overview:
    """A whole history. Its page, its last line on a terminal and the exit code of --strict all have one verdict."""

    records: list[Record]
    newest_is_unread: bool = False

    @cached_property
    def rows(self) -> list[Row]:
        """What needs attention first."""
        rows = map(Row, collect_case_histories(self.records))
        return sorted(rows, key=lambda row: (not row.red_since, not row.warnings, row.course.is_removed))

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
        rows, records = [row for row in self.rows if not row.course.is_removed], self.records
        red, warned = sum(bool(row.red_since) for row in rows), sum(bool(row.warnings) for row in rows)
        skipped = sum(row.standing.outcome == "skipped" for row in rows)
        counts = f"{red} of {len(rows)} red, {warned} with a warning" + (f", {skipped} skipped" if skipped else "")
        days = " to ".join(dict.fromkeys(f"{x.started:%Y-%m-%d}" for x in (records[0], records[-1])))
        nights = "1 night" if len(records) == 1 else f"{len(records)} nights"
        return f"{counts}, over {nights} ({days})"


def why(entry: Entry) -> str:
    """The cause and the reason of a night that was red or skipped. Older records have no reason."""
    if entry.outcome == "passed":
        return f"{entry.cause}, as expected" if entry.cause else ""
    return text.one_line(": ".join(filter(None, [entry.cause, entry.reason])) or "The reason was not recorded.")


def show(screen: Console, rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        nights = row.nights[-_ON_A_TERMINAL:]
        bars = [_bars(nights, x) if screen.encoding.startswith("utf") else "" for x in _MEASURES]
        trends = [f"{line} {figure}".rstrip() for line, figure in zip(bars, row.figures, strict=True)]
        marks = "".join(_MARKS[x.entry.outcome] if x else "_" for x in row.outcomes(_ON_A_TERMINAL))
        return [row.name, row.standing.outcome, marks, *trends, row.absence]

    table(screen, ["case", "latest", "nights", *(x.name.lower() for x in _MEASURES), ""], map(cells, rows))
    say(screen, "The oldest night is on the left: . passed, F failed, E error, s skipped, _ not run.", "dim")
    for row in rows:
        if line := row.red_since:
            say(screen, f"\nRED {row.name}  {why(row.standing)}", "bold red")
            say(screen, f"  {text.one_line(line)}")
        elif row.standing.outcome == "skipped" and not row.course.is_removed:
            say(screen, f"\nSKIPPED {row.name}  {why(row.standing)}", "yellow")
        if row.warnings:
            say(screen, f"\nWARNING {row.name}", "bold yellow")
            say(screen, "\n".join(f"  {warning}" for warning in row.warnings))


def page(overview: Overview) -> str:
    template = html.templates().get_template("history.html")
    return template.render(overview=overview, why=why, most_plotted=html.MOST_PLOTTED)


def _bars(nights: list[Night], measure: _Measure) -> str:
    """From zero, so that noise looks as small as it is."""
    values = [measure.of(night.entry) for night in nights]
    top = 1 if measure is _BAND_USED else max(filter(None, values), default=1)
    return "".join(" " if x is None else _BARS[min(max(int(x / top * 8), 0), 7)] for x in values)


def _chart(nights: list[Night], measure: _Measure) -> Chart | None:
    values = np.array([measure.of(night.entry) for night in nights], float) / measure.size
    if np.isnan(values).all():
        return None
    count, nothing = len(nights), np.full(len(nights), np.nan)
    chart = Chart(
        f"{measure.name}, {measure.unit}",
        "",
        values,
        nothing,
        nothing,
        nothing,
        nothing,
        unit="night",
        gaps=[number for number, value in enumerate(values, 1) if np.isnan(value)],
        red=[number for number, night in enumerate(nights, 1) if night.is_red],
    )
    if measure is _BAND_USED:
        caption = f"Night 1 is {nights[0].when}."
        return replace(
            chart, title=measure.name, caption=caption, low=np.zeros(count), high=np.ones(count), kind="margin"
        )
    kinds = len({night.entry.hardware for night in nights if measure.of(night.entry)})
    return replace(chart, caption=f"On {kinds} kinds of hardware." if kinds > 1 else "")
