import json

import pytest

from benchmarks.unseen.scoring import Score, targets
from convcheck import CaseResult
from convcheck.core.causes import CAUSES
from convcheck.core.findings import found
from convcheck.suite.selection import load_suites


def verdict(outcome, cause=None):
    severity = "failure" if outcome == "failed" else "warning"
    return CaseResult("x", outcome, findings=[found(cause, 1, None, "seen", None, severity=severity)] if cause else [])


@pytest.mark.parametrize(
    ("fault", "fixed", "counts"),
    [
        (verdict("failed", "data"), verdict("passed"), [1, 1, 0]),
        (verdict("failed", "curve"), verdict("passed", "curve"), [1, 0, 0]),
        (verdict("passed", "data"), verdict("failed", "curve"), [0, 0, 1]),
        (verdict("error"), verdict("error"), [0, 0, 1]),
    ],
)
def test_only_a_failure_counts_as_caught_and_anything_but_a_pass_is_a_false_alarm(fault, fixed, counts):
    assert [count for _, count, _ in targets([Score("x", "a/b#1", ["data"], fault, fixed)])] == counts


def test_each_report_has_a_suite_with_both_cases_and_known_causes(repository):
    folder = repository / "benchmarks" / "unseen"
    reports = json.loads((folder / "reports.json").read_bytes())
    suites = load_suites(tuple((folder / "program").glob("*.yaml")))
    assert {x.name: [y.name for y in x.cases] for x in suites} == {x["name"]: ["fixed", "fault"] for x in reports}
    assert {cause for x in reports for cause in x["causes"]} <= set(CAUSES)
