"""Results on a terminal: a table for each suite, then each failure in full."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from rich.console import Console

from convcheck.baseline.bands import ALARM
from convcheck.checks.evidence import Evidence
from convcheck.report import names, text
from convcheck.report.screen import STYLES, say, table
from convcheck.report.stored import Stored
from convcheck.results import CaseResult, Results, SuiteResult
from convcheck.trace.signals import LOSS, Series, describe

_BARS = "▁▂▃▄▅▆▇█"
_WIDEST_CURVE = 50


def show(screen: Console, results: Results, out: Path) -> None:
    stored = Stored(out)
    for suite in results.suites:
        screen.print()
        _overview(screen, suite)
    for suite in results.suites:
        if suite.baseline_problem:
            say(screen, f"\n{suite.baseline_problem}", "red")
        told: set[str | None] = set()
        for case in [*(x for x in suite.cases if x.outcome == "passed" and x.warnings), *text.needing_attention(suite)]:
            if case.reason and case.reason in told:
                continue
            told.add(case.reason)
            first, *rest = text.account(suite.name, case).split("\n")
            say(screen, f"\n{first}", f"bold {STYLES[case.outcome]}")
            if case.outcome == "failed" and (evidence := stored.evidence(suite, case)):
                rest[-1:-1] = _curve(evidence) if screen.encoding.startswith("utf") else []
            say(screen, "\n".join(rest))
    for problem in results.problems:
        say(screen, f"\n{problem}", "red")
    where = f" Report: {out / names.PAGE}" if (out / names.PAGE).exists() else ""
    verdict = f"\n{text.tally(results)} in {results.seconds:.0f} s on {results.device}.{where}"
    say(screen, verdict, "bold green" if results.passed else "bold red")


def _overview(screen: Console, suite: SuiteResult) -> None:
    rows = [
        (case.name, case.outcome, case.ran_as, text.band_used(case), f"{case.seconds:.1f} s", _remark(suite, case))
        for case in suite.cases
    ]
    table(screen, (suite.name, "outcome", "ran as", "band used", "time", ""), rows)
    shared = (note for case in suite.cases for note in case.notes if "half-precision kernels" in note.lower())
    for note in [*dict.fromkeys(shared), *[text.FRESH] * suite.fresh_baseline]:
        say(screen, note, "dim")


def _remark(suite: SuiteResult, case: CaseResult) -> str:
    if case.reason and case.reason == suite.baseline_problem:
        return "no usable baseline"
    headline = text.headline(case)
    parts = [headline if len(headline) <= 90 or case.outcome == "skipped" else f"{headline[:87]}..."]
    parts += [
        note.rstrip(".") for note in case.notes if note.startswith(("Bit-identical", "XLA")) or "seeds fail" in note
    ]
    parts += [f"{len(case.skipped_steps)} skipped"] * bool(case.skipped_steps)
    parts += [f"not checked: {', '.join(x.check for x in case.not_checked)}"] * bool(case.not_checked)
    return "; ".join(filter(None, parts))


def _curve(evidence: Evidence) -> list[str]:
    """The signal that departs first, or else the loss, over the reference's."""
    comparison = evidence.comparison
    whole = [x for x in comparison.departures if not x.subject] or comparison.departures
    name = whole[0].signal if whole else LOSS
    if name not in comparison.bands:
        return []
    groups = np.array_split(np.arange(evidence.baseline.steps), min(evidence.baseline.steps, _WIDEST_CURVE))
    ours, theirs, z = comparison.signals[name], comparison.bands[name].at(0), np.nan_to_num(np.abs(comparison.z[name]))
    both = np.concatenate([ours, theirs])
    if np.isnan(both).all():
        return []
    low, span = np.nanmin(both), np.nanmax(both) - np.nanmin(both) or 1.0

    def bars(series: Series) -> str:
        heights = (series[group[0]] for group in groups)
        return "".join(" " if np.isnan(x) else _BARS[round((x - low) / span * (len(_BARS) - 1))] for x in heights)

    marks = "".join("^" if (z[group] > ALARM).any() else " " for group in groups)
    lines = [f"    reference   {bars(theirs)}  {text.one_line(describe(name))}", f"    this case   {bars(ours)}"]
    return lines + [f"    out of band {marks}".rstrip()] * ("^" in marks)
