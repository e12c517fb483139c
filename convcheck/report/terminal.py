"""Results on a terminal: a table for each suite, a sentence for each pass, then each failure in full."""

from __future__ import annotations

from pathlib import Path

from rich.console import Console

from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import charts, conclusion, names, sparkline, text
from convcheck.report.screen import STYLES, say, table
from convcheck.report.stored import Stored
from convcheck.trace.signals import LOSS


def show(screen: Console, results: Results, out: Path) -> None:
    stored = Stored(out)
    for suite in results.suites:
        screen.print()
        _overview(screen, suite)
    for suite in results.suites:
        for at, case in enumerate(x for x in suite.cases if x.outcome == "passed" and not x.warnings):
            say(screen, "\n" * (at == 0) + f"PASSED {text.label(suite.name, case.name)}", f"bold {STYLES['passed']}")
            say(screen, f"  {text.sentence(case)}")
    for suite in results.suites:
        if suite.baseline_problem:
            say(screen, f"\n{suite.baseline_problem}", "red")
        for case in [*text.passed_with_warnings(suite), *text.needing_attention(suite)]:
            first, *rest = text.account(suite.name, case).split("\n")
            say(screen, f"\n{first}", f"bold {STYLES[case.outcome]}")
            if case.outcome == "failed" and screen.encoding.startswith("utf"):
                before_command = len(rest) - bool(case.reproduce)
                rest[before_command:before_command] = _curve(stored, suite, case)
            if rest:
                say(screen, "\n".join(rest))
    for notice in results.notices:
        say(screen, f"\n{notice}", "yellow")
    if results.left_out:
        say(screen, f"\n{text.left_out(results)}", "yellow")
    elif not results.cases:
        say(screen, "-k matches no case. `convcheck list SUITE` shows their names.", "yellow")
    for problem in results.problems:
        say(screen, f"\n{problem}", "red")
    where = f" Report: {out / names.PAGE}" if (out / names.PAGE).exists() else ""
    verdict = f"\n{text.tally(results)} in {results.seconds:.0f} s on {results.device}.{where}"
    say(screen, verdict, "bold green" if results.passed else "bold red")


def _overview(screen: Console, suite: SuiteResult) -> None:
    rows = [
        (
            case.name,
            case.outcome,
            case.ran_as,
            text.band_used(case),
            conclusion.gap(case),
            f"{case.seconds:.1f} s",
            text.in_brief(suite, case),
        )
        for case in suite.cases
    ]
    head = suite.name, "outcome", "ran as", "band used", "loss gap", "time", ""
    has_gaps = any(case.loss_gap is not None for case in suite.cases)
    left_out = {"ran as", "loss gap", "time"} if suite.of_logs else set() if has_gaps else {"loss gap"}
    shown = [at for at, name in enumerate(head) if not at or name not in left_out]
    table(screen, [head[at] for at in shown], [[row[at] for at in shown] for row in rows])
    for note in text.footnotes(suite):
        say(screen, note, "dim")


def _curve(stored: Stored, suite: SuiteResult, case: CaseResult) -> list[str]:
    """The signal that departs first, or else the loss."""
    evidence = stored.evidence(suite, case)
    if evidence is None or evidence.baseline.steps < 4:  # too few for a curve
        return []
    first = evidence.comparison.first
    chart = next(x for x in charts.of_case(case, evidence) if x.signal == (first.signal if first else LOSS))
    return sparkline.lines(chart, charts.key_of(evidence))
