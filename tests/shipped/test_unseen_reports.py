import math
from dataclasses import replace

import pytest

from benchmarks.unseen.harm import Losses
from benchmarks.unseen.reports import PHASES, load
from benchmarks.unseen.scoring import Score, markdown, targets
from convcheck import CaseResult
from convcheck.core.causes import CAUSES
from convcheck.core.findings import found
from convcheck.suite.selection import load_suites

REPORTS = load()
REPORT = replace(REPORTS["left_in_eval"], causes=["data"], module="net")
LINE = REPORT.faulty_lines[0]


def verdict(outcome, cause=None, where=None, source=None):
    severity = "failure" if outcome == "failed" else "warning"
    findings = [found(cause, 1, where, "seen", None, severity=severity, source=source)] if cause else []
    return CaseResult("x", outcome, findings=findings)


def counts(fault, fixed):
    return [count for _, count, _ in targets([Score(REPORT, fault, fixed)])]


@pytest.mark.parametrize(
    ("fault", "caught_explained_line"),
    [
        (verdict("failed", "data"), [1, 1, 0]),
        (verdict("failed", "curve", "net", f"/suites/{LINE}"), [1, 1, 1]),
        (verdict("failed", "curve", "net.weight", f"{LINE}0"), [1, 1, 0]),
        (verdict("failed", "curve", "net.0", LINE), [1, 0, 1]),
        (verdict("passed", "data", "net", LINE), [0, 0, 0]),
        (verdict("error"), [0, 0, 0]),
    ],
)
def test_only_a_failure_is_scored_by_its_cause_module_and_line(fault, caught_explained_line):
    assert counts(fault, verdict("passed")) == [*caught_explained_line, 0]


def test_a_later_finding_earns_nothing():
    findings = verdict("failed", "curve").findings + verdict("failed", "data", "net", LINE).findings
    assert counts(CaseResult("x", "failed", findings=findings), verdict("passed")) == [1, 0, 0, 0]


def test_a_finding_with_no_place_does_not_match_a_label_with_no_module():
    assert not Score(replace(REPORT, module=None), verdict("failed", "curve"), verdict("passed")).explained


@pytest.mark.parametrize("fixed", [verdict("failed", "curve"), verdict("error"), verdict("passed", "curve")])
def test_anything_but_a_clean_pass_of_the_fix_is_an_alarm(fixed):
    assert counts(verdict("passed"), fixed) == [0, 0, 0, 1]


def test_the_table_gives_the_place_that_was_found():
    faults = verdict("failed", "curve", "head", LINE), verdict("passed")
    text = markdown([Score(REPORT, fault, verdict("passed")) for fault in faults], "")
    assert f"`head`, `{LINE}` | **no** | yes" in text


@pytest.mark.parametrize(
    ("fixed", "fault", "expected"),
    [(1.01, 1.1, True), (1, math.nan, True), (1, 1.01, False), (1, 0.5, False), (1.1, 2, False), (math.nan, 2, False)],
)
def test_a_report_counts_if_its_fault_harms_and_its_fix_trains_as_fp32_does(fixed, fault, expected):
    assert Losses(1.0, fixed, fault).counts == expected


def test_each_report_has_labels_and_a_suite_with_both_cases(tmp_path):
    suites = load_suites(tuple(report.write_suite(tmp_path) for report in REPORTS.values()))
    assert {x.name: [y.name for y in x.cases] for x in suites} == {name: ["fixed", "fault"] for name in REPORTS}
    for report in REPORTS.values():
        assert set(report.causes) <= set(CAUSES) and report.phase in PHASES, report.name
        assert report.faulty_lines and (report.causes or report.module), report.name
