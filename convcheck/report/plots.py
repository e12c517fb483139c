"""PNG plots, for a failed case's JUnit attachment and for a refresh."""

from __future__ import annotations

from convcheck.baseline.change import Change
from convcheck.core.results import CaseResult, SuiteResult
from convcheck.judge.evidence import Evidence
from convcheck.report import charts, log_charts, matplotlib_import, text
from convcheck.trace.signals import GRADIENT, LOSS, UPDATE


def case_png(suite: SuiteResult, case: CaseResult, evidence: Evidence) -> bytes:
    """The loss, the signal that departs first and the loss scale. Norms take the places that these leave."""
    matplotlib_import.load()
    from convcheck.report.painting import png

    every = charts.of_case(case, evidence)
    first = evidence.comparison.first
    by_name: dict[str, charts.Chart] = {chart.signal or chart.kind: chart for chart in every}
    wanted = dict.fromkeys([LOSS, first.signal if first else GRADIENT, "scale", GRADIENT, UPDATE])
    shown = [by_name[name] for name in wanted if name in by_name][:3]
    heading = f"{case.outcome.upper()} {text.label(suite.name, case.name)}   {text.headline(case)}"
    return png(heading, " ".join(text.details(case)[:1]), charts.key_of(evidence), shown)


def log_png(suite: SuiteResult, case: CaseResult, shown: list[charts.Chart]) -> bytes:
    matplotlib_import.load()
    from convcheck.report.painting import png

    heading = f"{case.outcome.upper()} {text.label(suite.name, case.name)}   {text.headline(case)}"
    return png(heading, " ".join(text.details(case)[:1]), log_charts.key(shown), shown)


def change_png(suite: str, change: Change) -> bytes:
    matplotlib_import.load()
    from convcheck.report.painting import png

    shown = charts.of_change(change)
    if change.old is None:
        key = charts.Key("fp32", "", "band: the range that rounding alone explains")
        return png(f"{suite}: a new baseline", "There is no old one.", key, shown)
    remarks = " ".join(reversed(change.remarks))  # the gravest is last, and the line may be cut
    key = charts.Key("new fp32", "old fp32", "old band: the range that rounding alone explains")
    return png(f"{suite}: the new baseline against the old", remarks, key, shown)
