"""report.html: one file, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from convcheck.core.errors import Exit
from convcheck.core.findings import some
from convcheck.core.results import OUTCOMES, CaseResult, Results, SuiteResult
from convcheck.judge.evidence import Evidence
from convcheck.report import charts, conclusion, log_charts, matplotlib_import, svg, text
from convcheck.report.layers import layer_map
from convcheck.report.lines import lines_that_lose_most
from convcheck.report.stored import Stored
from convcheck.trace.environment import PROVENANCE, changes

MOST_PLOTTED = 200
MOST_PLOT_BYTES = 8 * 2**20
_VERDICTS = {
    Exit.PASSED: ("passed", "Passed"),
    Exit.FAILED: ("failed", "Failed"),
    Exit.USAGE: ("error", "No usable baseline"),
    Exit.UNJUDGED: ("error", "Could not be judged"),
    Exit.NOTHING_RAN: ("skipped", "Nothing ran"),
    Exit.INTERRUPTED: ("error", "Interrupted"),
}


@dataclass
class _Card:
    id: str
    suite: SuiteResult
    case: CaseResult
    plots: Markup | None = None
    farthest: str = ""
    """The signal that its band use is of."""
    left_out: bool = False
    alike: int = 0
    """How many more cases of its suite are errors for the same reason."""

    @property
    def environment(self) -> list[tuple[str, str, str]]:
        """Rows of a name, the case's value and the baseline's."""
        ours, theirs = self.case.environment, self.suite.baseline
        # A baseline need not name its attention kernel. The case's is told with its run.
        names = [x for x in ours | theirs if x not in PROVENANCE and (x != "attention" or x in theirs)]
        return [(x, ours.get(x, ""), theirs.get(x, "")) for x in names if ours]

    @property
    def differences(self) -> list[str]:
        return [change.name for change in changes(self.suite.baseline, self.case.environment)]


def render(results: Results, stored: Stored) -> str:
    urgent: list[_Card] = []
    suites: list[tuple[SuiteResult, list[_Card]]] = []
    for number, suite in enumerate(results.suites, 1):
        cards = {id(case): _Card(f"case-{number}-{at}", suite, case) for at, case in enumerate(suite.cases, 1)}
        reasons = Counter(case.reason for case in suite.cases if case.outcome == "error" and case.reason)
        for case in text.needing_attention(suite):
            urgent.append(replace(cards.pop(id(case)), alike=max(reasons[case.reason or ""] - 1, 0)))
        suites.append((suite, list(cards.values())))
    urgent.sort(key=lambda card: card.case.outcome != "failed")
    rest = sorted((card for _, cards in suites for card in cards), key=lambda card: not card.case.findings)
    _plot([*urgent, *rest], stored)
    tone, verdict = _verdict(results)
    return (
        templates()
        .get_template("report.html")
        .render(
            results=results,
            tone=tone,
            verdict=verdict,
            counts=[(outcome, count) for outcome in OUTCOMES if (count := results.count(outcome))],
            urgent=urgent,
            alone=len(results.cases) == 1,
            suites=suites,
            scope=_scope,
            left_out=sum(card.left_out for card in [*urgent, *rest]),
            problems=list(dict.fromkeys([*results.problems, *stored.unreadable])),
        )
    )


def _verdict(results: Results) -> tuple[str, str]:
    # A report that could not be written is told among the problems. It does not unsettle the cases' verdict.
    code = replace(results, problems=[]).exit_code
    if code == Exit.PASSED and any(case.warnings for case in results.cases):
        return "error", "Passed, with warnings"
    if code == Exit.PASSED and any(map(conclusion.is_quick, results.cases)):
        return "passed", "Passed a quick check"
    return _VERDICTS[code]


def _scope(suite: SuiteResult) -> dict[str, str]:
    """What a suite's passes rest on, for the top of its section. Each card has the same for its own case."""
    cases = [case for case in suite.cases if case.outcome == "passed" and case.checks]
    commands = list(dict.fromkeys(case.command for case in cases if case.command))
    counts = Counter(check for case in cases for check in text.checks(case))
    rows = {
        "Command" if len(commands) == 1 else "Commands": some(commands, 3),
        "Values judged" if suite.of_logs else "Steps judged": some(
            [f"{x:,}" for x in sorted({x.steps for x in cases})]
        ),
        "Checks that ran": ", ".join(check for check, count in counts.items() if count == len(cases)),
        "In some cases also": ", ".join(check for check, count in counts.items() if count < len(cases)),
    }
    return {name: words for name, words in rows.items() if words}


def _plot(cards: list[_Card], stored: Stored) -> None:
    """In order, while there is room. Only one case's traces are in memory at a time."""
    plotted, size = 0, 0
    for card in cards:
        if plotted >= MOST_PLOTTED or size >= MOST_PLOT_BYTES:
            card.left_out = bool(card.case.folder and (card.suite.baseline_copy or card.suite.of_logs))
        elif of_log := stored.log(card.suite, card.case):
            card.plots, card.farthest = plots_of(of_log, log_charts.key(of_log)), log_charts.farthest(of_log)
        elif evidence := stored.evidence(card.suite, card.case):
            peaks = charts.peaks(evidence.comparison)
            card.plots = _of_case(card.case, evidence, peaks)
            card.farthest = peaks[0].signal.in_words if peaks else ""
        if card.plots:
            plotted, size = plotted + 1, size + len(card.plots)


def _of_case(case: CaseResult, evidence: Evidence, peaks: list[charts.Peak]) -> Markup:
    lines = lines_that_lose_most(evidence)
    return plots_of(
        charts.of_case(case, evidence),
        charts.key_of(evidence),
        uncharted=charts.left_out(evidence),
        nearest=charts.nearest_to_alarm(peaks),
        map=layer_map(evidence),
        lines=lines,
        lines_explain=any(x.source and x.source == line.place.source for x in case.findings for line in lines),
    )


def plots_of(shown: list[charts.Chart], key: charts.Key, **more: Any) -> Markup:
    matplotlib_import.load()
    from convcheck.report.drawing import draw
    from convcheck.report.ticks import for_steps

    parts: dict[str, Any] = {"uncharted": [], "nearest": [], "map": None, "lines": [], "step_ticks": for_steps} | more
    return Markup(templates().get_template("plots.html").render(drawings=list(map(draw, shown)), key=key, **parts))


def _printable(value: Any) -> Any:
    return text.clipped(text.printable(value)) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("convcheck.report"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(text=text, svg=svg, conclusion=conclusion, some=some, title=charts.title)
    environment.filters.update(percent=svg.percent)
    return environment
