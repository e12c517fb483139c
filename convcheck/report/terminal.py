"""Prints results on a terminal: a table for each suite, a sentence for each pass, and then each failure in full."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console

from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import charts, files, text
from convcheck.report.screen import BARS, STYLES, say, table
from convcheck.report.stored import Stored
from convcheck.trace.signals import LOSS, Series

_MIN_SPARKLINE_STEPS, _MAX_SPARKLINE_WIDTH = 4, 50


def show(screen: Console, results: Results, out: Path, printed_notices: Container[str] = ()) -> None:
    results = replace(results, notices=[x for x in results.notices if x not in printed_notices])
    shown: list[str] = []
    for suite in results.suites:
        columns, footnotes = text.overview(suite), text.footnotes(suite)
        screen.print()
        table(screen, [suite.name, *list(columns)[1:]], zip(*columns.values(), strict=True))
        for note in footnotes:
            say(screen, note, "dim")
        shown += [*columns, *columns.get("remarks", []), *footnotes]
    stored = Stored(out) if screen.encoding.startswith("utf") else None
    for paragraph, style in _list_paragraphs(results, stored):
        say(screen, paragraph, style)
        shown.append(paragraph)
    if definitions := text.define_terms(shown, of_logs=any(suite.of_logs for suite in results.suites)):
        say(screen, "\n" + "\n".join(definitions), "dim")
    if any("not checked: " in paragraph for paragraph in shown):
        say(screen, '\nThe report gives the reason for each item that is "not checked".', "dim")
    page = f" Report: {out / files.PAGE}" if (out / files.PAGE).exists() else ""
    device = "" if results.device == "logs" else f" on {results.device}"
    verdict = f"\n{text.tally(results)} in {results.seconds:.0f} s{device}.{page}"
    say(screen, verdict, "bold green" if results.passed else "bold red")


def _list_paragraphs(results: Results, stored: Stored | None) -> Iterator[tuple[str, str]]:
    """Yield the text below the tables, with its style. Without `stored`, failures get no sparkline."""
    for suite in results.suites:
        for position, case in enumerate(text.passed_cleanly(suite)):
            yield "\n" * (position == 0) + f"PASSED {text.label(suite.name, case.name)}", f"bold {STYLES['passed']}"
            yield f"  {text.conclude(case)}", ""
    for suite in results.suites:
        if suite.baseline_problem:
            yield f"\n{suite.baseline_problem}", "red"
        for case in [*text.passed_with_warnings(suite), *text.needing_attention(suite)]:
            first, *rest = text.describe_case(suite.name, case).split("\n")
            yield f"\n{first}", f"bold {STYLES[case.outcome]}"
            if case.outcome == "failed" and stored:
                before_command = len(rest) - bool(case.reproduce)
                rest[before_command:before_command] = _plot_failure(stored, suite, case)
            if rest:
                yield "\n".join(rest), ""
    for notice in results.notices:
        yield f"\n{notice}", "yellow"
    if results.left_out:
        yield f"\n{text.describe_left_out(results)}", "yellow"
    elif not results.cases:
        yield "-k matches no case. `convcheck list SUITE` shows their names.", "yellow"
    for problem in results.problems:
        yield f"\n{problem}", "red"


def _plot_failure(stored: Stored, suite: SuiteResult, case: CaseResult) -> list[str]:
    """Plot the signal that leaves its band first, or else the loss."""
    evidence = stored.evidence(suite, case)
    if evidence is None or evidence.steps < _MIN_SPARKLINE_STEPS:
        return []
    first, plotted = evidence.comparison.first, charts.chart_case(case, evidence)
    chart = next(x for x in plotted.charts if x.signal == (first.signal if first else LOSS))
    return draw_sparklines(chart, plotted.legend)


def draw_sparklines(chart: charts.Chart, legend: charts.Legend) -> list[str]:
    """Draw the reference and the case as rows of block characters, and mark the steps that are outside the band."""
    from convcheck.report.drawing.layout import fit_value_axis  # imports matplotlib

    if np.isnan(chart.values).all():
        return []
    steps = len(chart.values)
    columns = np.array_split(np.arange(steps), min(steps, _MAX_SPARKLINE_WIDTH))
    outside = np.abs(chart.used) > 1
    if chart.departure:
        outside[int(chart.departure) - 1] = True  # a drift is an alarm although it stays inside the band
    # Each column shows the most extreme of its steps, so a spike is visible with or without a band.
    extremity = np.nan_to_num(np.abs(chart.values - np.nanmedian(chart.values)), nan=-1)
    shown = np.array([max(column, key=lambda at: (outside[at], extremity[at])) for column in columns])
    axis = fit_value_axis(np.concatenate([chart.values[shown], chart.reference[shown]]), np.array([]))

    def row(name: str, series: Series, not_finite: list[float]) -> str:
        bars = [" " if np.isnan(x) else BARS[int(x * len(BARS))] for x in axis.position(axis.clip(series[shown]))]
        marked = ["x" if np.isin(at + 1, not_finite).any() else bar for at, bar in zip(columns, bars, strict=True)]
        present = series[~np.isnan(series)]
        figures = f"from {present[0]:.4g} to {present[-1]:.4g}" + ("; x marks inf or NaN" if not_finite else "")
        return f"    {name:<12}{''.join(marked)}  {figures}"

    lines = [f"    {text.one_line(chart.title)}, steps 1 to {steps}:"]
    if not np.isnan(chart.reference).all():
        label = "fp32" if legend.reference.startswith("fp32") else "reference"
        if "replayed" in legend.reference:
            label = "fp32 replay" if "fp32" in legend.reference else "replay"
        lines.append(row(label, chart.reference, []))
    lines.append(row(legend.values, chart.values, chart.not_finite))
    if outside.any():
        marks = "".join("^" if outside[column].any() else " " for column in columns)
        lines.append(f"    out of band {marks}  {legend.band}")
    return lines
