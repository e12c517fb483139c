"""Renders report.html: one file, with no scripts and nothing to fetch. The markup is in templates/."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from convcheck.core.errors import Exit
from convcheck.core.findings import describe_line, percent, some
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.judge.checks.places import describe_operator, describe_scope
from convcheck.judge.checks.rounding import sink_text
from convcheck.judge.evidence import Evidence
from convcheck.report import charts, drift, text
from convcheck.report.layer_map import build_layer_map
from convcheck.report.stored import Stored
from convcheck.trace.environment import PROVENANCE, changes
from convcheck.trace.shadow_events import Deviation, LostChange, Place

MAX_PLOTTED = 200
MAX_PLOT_BYTES = 8 * 2**20
MAX_LOSSY_LINES = 8
_VERDICTS = {
    Exit.PASSED: ("passed", "Passed"),
    Exit.FAILED: ("failed", "Failed"),
    Exit.USAGE: ("error", "No usable baseline"),
    Exit.UNJUDGED: ("error", "Could not be judged"),
    Exit.NOTHING_RAN: ("skipped", "Nothing ran"),
    Exit.INTERRUPTED: ("error", "Interrupted"),
}
"""The page's CSS class and heading for each exit code."""


@dataclass
class _Card:
    """One case on the page."""

    id: str
    suite: SuiteResult
    case: CaseResult
    plots: Markup | None = None
    farthest_signal: str = ""
    """The signal that uses most of its band."""
    plots_omitted: bool = False
    same_errors: int = 0
    """How many other cases of the suite are errors for the same reason."""

    @property
    def environment(self) -> list[tuple[str, str, str]]:
        """Rows of a name, the case's value and the baseline's value."""
        case, baseline = self.case.environment, self.suite.baseline
        # A baseline need not record its attention kernel. The case's kernel is shown elsewhere on the card.
        names = [x for x in case | baseline if x not in PROVENANCE and (x != "attention" or x in baseline)]
        return [(x, case.get(x, ""), baseline.get(x, "")) for x in names if case]

    @property
    def differences(self) -> list[str]:
        return [change.name for change in changes(self.suite.baseline, self.case.environment)]


def render(results: Results, stored: Stored) -> str:
    """Render the page. Failures and errors come first, and the other cases follow by suite."""
    urgent: list[_Card] = []
    suites: list[tuple[SuiteResult, list[_Card]]] = []
    for number, suite in enumerate(results.suites, 1):
        cards = {id(case): _Card(f"case-{number}-{at}", suite, case) for at, case in enumerate(suite.cases, 1)}
        reasons = Counter(case.reason for case in suite.cases if case.outcome == "error" and case.reason)
        for case in text.needing_attention(suite):
            urgent.append(replace(cards.pop(id(case)), same_errors=max(reasons[case.reason or ""] - 1, 0)))
        suites.append((suite, list(cards.values())))
    urgent.sort(key=lambda card: card.case.outcome != "failed")
    rest = sorted((card for _, cards in suites for card in cards), key=lambda card: not card.case.findings)
    _add_plots([*urgent, *rest], stored)
    tone, verdict = _choose_verdict(results)
    return render_template(
        "report.html",
        results=results,
        tone=tone,
        verdict=verdict,
        urgent=urgent,
        suites=suites,
        summarise_scope=_summarise_scope,
        plots_omitted=sum(card.plots_omitted for card in [*urgent, *rest]),
        problems=list(dict.fromkeys([*results.problems, *stored.problems])),
    )


def _choose_verdict(results: Results) -> tuple[str, str]:
    # A report that could not be written is listed among the problems, and does not change the verdict on the cases.
    code = replace(results, problems=[]).exit_code
    if results.is_watching:
        return ("failed", "Failed, and still running") if results.count("failed") else ("skipped", "Still running")
    if code == Exit.PASSED and any(case.warnings for case in results.cases):
        return "error", "Passed, with warnings"
    if code == Exit.PASSED and any(map(text.lacks_bands, results.cases)):
        return "passed", "Passed without comparing curves"
    if code == Exit.PASSED and any(map(text.lacks_reference, results.cases)):
        return "passed", "Passed without a reference"
    return _VERDICTS[code]


def _summarise_scope(suite: SuiteResult) -> dict[str, str]:
    """Summarise what the suite's passes are based on: the commands, the number of steps and the checks."""
    cases = [case for case in suite.cases if case.outcome == "passed" and case.checks]
    commands = list(dict.fromkeys(case.command for case in cases if case.command))
    steps = [f"{count:,}" for count in sorted({case.steps for case in cases})]
    checks = Counter(check for case in cases for check in text.list_checks(case))
    rows = {
        "Command" if len(commands) == 1 else "Commands": some(commands, 3),
        "Values checked" if suite.of_logs else "Steps checked": some(steps),
        "Checks that ran": ", ".join(check for check, count in checks.items() if count == len(cases)),
        "In some cases also": ", ".join(check for check, count in checks.items() if count < len(cases)),
    }
    return {name: words for name, words in rows.items() if words}


def _add_plots(cards: list[_Card], stored: Stored) -> None:
    """Plot the cards in order, while the page has room. Only one case's traces are in memory at a time."""
    count, size = 0, 0
    for card in cards:
        if count >= MAX_PLOTTED or size >= MAX_PLOT_BYTES:
            card.plots_omitted = bool(card.case.folder and (card.suite.baseline_copy or card.suite.of_logs))
        elif card.case.samples:
            card.plots = render_charts(drift.chart_samples(card.case))
        elif curves := stored.log_curves(card.suite, card.case):
            plotted = charts.chart_log(card.case, curves)
            card.plots = render_charts(plotted)
            if banded := [chart for chart in plotted.charts if not np.isnan(chart.used).all()]:
                card.farthest_signal = str(max(banded, key=lambda chart: np.nanmax(np.abs(chart.used))).signal)
        elif evidence := stored.evidence(card.suite, card.case):
            peaks = charts.find_peaks(evidence.comparison)
            card.plots = _render_evidence(card.case, evidence, peaks)
            card.farthest_signal = peaks[0].signal.in_words if peaks else ""
        if card.plots:
            count, size = count + 1, size + len(card.plots)


def _render_evidence(case: CaseResult, evidence: Evidence, peaks: list[charts.Peak]) -> Markup:
    lines = find_lossy_lines(evidence)
    return render_charts(
        charts.chart_case(case, evidence),
        uncharted=charts.list_uncharted_metrics(evidence),
        peaks=charts.select_peaks(peaks),
        map=build_layer_map(evidence),
        lines=lines,
        lines_have_finding=any(x.source and x.source == line.place.source for x in case.findings for line in lines),
    )


def render_charts(plotted: charts.ChartSet, **tables: Any) -> Markup:
    """Render charts as inline SVG, followed by whichever of the optional tables of plots.html are given."""
    from convcheck.report.drawing import layout, svg  # imports matplotlib

    drawings = list(map(layout.lay_out, plotted.charts))
    legend = layout.list_legend_entries(plotted.legend, drawings)
    tables = {"uncharted": [], "peaks": [], "map": None, "lines": []} | tables
    return Markup(render_template("plots.html", drawings=drawings, legend=legend, layout=layout, svg=svg, **tables))


@dataclass(frozen=True)
class LossyLine:
    """A row in the table of source lines with the largest rounding error, as the shadow step measured them."""

    place: Place
    line: str
    operation: str
    affected: str
    error: str
    error_from_matmuls: str


def find_lossy_lines(evidence: Evidence) -> list[LossyLine]:
    """Return each line once, with its largest error. Errors that the rounding of matmuls explains come last."""
    ranked = [((x.is_explained, -x.error), _describe_deviation(x, evidence)) for x in evidence.probed(Deviation)]
    ranked += [((False, -x.lost), _describe_lost_change(x, evidence)) for x in evidence.probed(LostChange)]
    worst: dict[str, LossyLine] = {}
    for _, row in sorted(ranked, key=lambda pair: pair[0]):
        worst.setdefault(row.line, row)
    return list(worst.values())[:MAX_LOSSY_LINES]


def _describe_deviation(deviation: Deviation, evidence: Evidence) -> LossyLine:
    place = deviation.rounded
    operation = _describe_operation(place, evidence)
    if deviation.magnified:
        operation += f", magnified by {describe_operator(deviation.magnified.operator)}"
    affected = sink_text(deviation) + (", in evaluation" if deviation.phase == "evaluation" else "")
    error = "inf or NaN" if math.isinf(deviation.error) else percent(deviation.error)
    from_matmuls = percent(deviation.explained) if deviation.explained else "none"
    return LossyLine(place, describe_line(place) or "unknown", operation, affected, error, from_matmuls)


def _describe_lost_change(change: LostChange, evidence: Evidence) -> LossyLine:
    place, affected = change.place, f"an update of {change.tensor or 'a persistent tensor'}"
    operation = _describe_operation(place, evidence)
    return LossyLine(place, describe_line(place) or "unknown", operation, affected, percent(change.lost), "none")


def _describe_operation(place: Place, evidence: Evidence) -> str:
    return " in ".join(filter(None, [describe_operator(place.operator), describe_scope(place, evidence)]))


def render_template(name: str, **context: Any) -> str:
    return _load_templates().get_template(name).render(context)


@cache
def _load_templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("convcheck.report"),
        autoescape=True,
        finalize=_make_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(text=text, some=some, title=charts.title)
    environment.filters.update(percent="{:.1%}".format)
    return environment


def _make_printable(value: Any) -> Any:
    return text.clipped(text.printable(value)) if isinstance(value, str) and not isinstance(value, Markup) else value
