import io
from dataclasses import replace

import pytest
from junitparser import JUnitXml
from rich.console import Console

from convcheck.core.findings import NotChecked, found
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import html, junit, markdown, terminal
from convcheck.report.conclusion import sentence
from convcheck.report.stored import Stored

PASSED = CaseResult(
    "c",
    "passed",
    precision="bf16",
    band_used=0.2,
    loss_gap=0.00123,
    loss_gap_error=0.00048,
    loss_gap_share=0.002,
    loss_gap_steps=[38, 39, 40],
    command="python train.py --lr 1",
    steps=40,
    checks=["the loss curve"],
)
FORCED = replace(PASSED, force_amp=True)
FAILURE = found("precision-loss", 40, "head", "It loses much.", "Keep it in fp32.")
GAP = "0.0012 ± 0.0005"


def warning(cause, seen="It grows."):
    return [found(cause, None, None, seen, "Mend it.", severity="warning")]


@pytest.fixture
def reports(tmp_path, parse_html):
    def render(case):
        results = Results([SuiteResult("s", "s.yaml", [case])])
        terminal.show(Console(file=(stream := io.StringIO()), width=200), results, tmp_path)
        ((in_junit,),) = JUnitXml.fromstring(junit.render(results, tmp_path))
        junit_text = (in_junit.system_out or "") + "".join(x.text for x in in_junit.result)
        page = parse_html(html.render(results, Stored(tmp_path))).text
        return stream.getvalue(), markdown.summary(results), junit_text, page

    return render


def test_a_pass_is_one_sentence_with_its_format_steps_gap_and_what_was_not_checked():
    said = sentence(replace(PASSED, not_checked=[NotChecked("scale-rule", "No scale. None at all")]))
    assert all(part in said for part in ("bf16", "40 steps", GAP, "0.2%", "not checked: scale-rule"))
    assert said.endswith(".") and ". " not in said and "but" not in said


@pytest.mark.parametrize("case", [PASSED, replace(PASSED, findings=warning("schedule")), FORCED])
def test_every_report_has_the_same_sentence(reports, case):
    assert [sentence(case) in report for report in reports(case)] == [True] * 4


def test_every_report_gives_a_failures_gap_and_says_that_the_format_is_not_safe(reports):
    for report in reports(replace(FORCED, outcome="failed", findings=[FAILURE])):
        assert GAP in report and "3 steps from step 38" in report and "bf16 is not safe to switch on" in report


def test_what_the_finding_has_said_is_not_repeated(reports):
    seen = f"bf16 is not safe to switch on for the whole model. The gap is {GAP}, over 3 steps."
    *_, page = reports(replace(FORCED, outcome="failed", findings=[replace(FAILURE, message=seen)]))
    assert (page.count(GAP), page.count("not safe")) == (1, 1)


def test_only_a_format_that_convcheck_applied_is_called_safe_or_unsafe():
    assert sentence(FORCED).startswith("bf16 is safe to switch on")
    assert "loss scaling" in sentence(replace(FORCED, precision="fp16"))
    assert "safe" not in sentence(PASSED) + sentence(replace(PASSED, outcome="failed", findings=[FAILURE]))
    assert "does not show" in sentence(replace(FORCED, outcome="error", reason="It crashed."))


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({"findings": warning("inconclusive", "Only 3 steps ran. More.")}, "proves little (only 3 steps ran)"),
        ({"findings": warning("precision-loss")}, "a warning (precision-loss)"),
        ({"not_checked": [NotChecked("bands", "no twins")], "band_used": None}, "quick check"),
        ({"loss_gap": None}, "loss gap was not measured"),
    ],
)
def test_a_doubtful_pass_claims_neither_that_it_tracked_fp32_nor_that_it_is_safe(change, doubt):
    own, forced = sentence(replace(PASSED, **change)), sentence(replace(FORCED, **change))
    assert doubt in own and doubt in forced and "tracked" not in own + forced
    assert "does not show that bf16 is safe" in forced


def test_fp32_needs_no_gap_and_a_warning_about_files_is_no_doubt():
    assert "but" not in sentence(replace(PASSED, precision="fp32", loss_gap=None, findings=warning("files")))


def test_an_expected_failure_and_an_intended_difference_are_said():
    assert "fails with precision-loss" in sentence(replace(FORCED, findings=[FAILURE], expect="precision-loss"))
    assert "intended differences in schedule" in sentence(replace(PASSED, intended=["schedule"]))


def test_a_log_says_whether_it_had_a_reference():
    log = CaseResult("c", "passed", precision="", steps=2000)
    assert "2,000" in sentence(log) and "no reference" in sentence(log)
    assert "against its references" in sentence(replace(log, band_used=0.3))


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "Passed"),
        ({"findings": warning("inconclusive")}, "Passed, with warnings"),
        ({"not_checked": [NotChecked("bands", "no twins")]}, "Passed a quick check"),
    ],
)
def test_the_page_opens_on_the_verdict_the_command_the_steps_and_the_checks(parse_html, tmp_path, change, verdict):
    cases = [replace(PASSED, **change), replace(PASSED, checks=["the loss curve", "loss scaling"])]
    root = parse_html(html.render(Results([SuiteResult("s", "s.yaml", cases)]), Stored(tmp_path)))
    assert root.all("h1")[0].text == verdict
    scope = [x.text for x in root.all("table", "scope")[0].all("td")]
    assert scope == [PASSED.command, "40", "the loss curve, the loss gap", "loss scaling"]


@pytest.mark.parametrize(("steps", "tracked"), [("1 to 40", False), ("30 to 40", True)])
def test_a_loss_whose_band_judged_no_step_is_not_said_to_have_tracked_fp32(steps, tracked):
    case = replace(PASSED, not_checked=[NotChecked(f"loss at steps {steps}", "its band is too wide")])
    assert ("tracked fp32" in sentence(case)) == tracked
