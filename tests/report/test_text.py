import io
import subprocess
import sys
import unicodedata
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from junitparser import JUnitXml
from rich.console import Console

from convcheck.core.findings import Finding, NotChecked, found
from convcheck.core.results import CaseResult, Note, Results, SuiteResult
from convcheck.report import html, junit, markdown, terminal, text
from convcheck.report.stored import Stored
from convcheck.report.text import conclude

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


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.data())
def test_one_line_leaves_no_control_character(any_text, data):
    line = text.one_line(data.draw(any_text))
    assert not {unicodedata.category(x) for x in line} & {"Cc", "Cs", "Zl", "Zp"}
    assert text.one_line(line) == line


def test_a_clipped_log_keeps_both_ends():
    assert text.clipped("start" + "x" * 1000 + "cause", 10) == "start [1,000 characters left out] cause"


@pytest.mark.parametrize(("used", "shown"), [(0.3, "30%"), (1.5, "150%"), (3.51, "3.5x"), (171, "171x")])
def test_share(used, shown):
    assert text.format_band_share(used) == shown


def test_a_failure_leads_with_one_cause_and_ends_with_its_command():
    findings = [Finding("gradient-scale", 1, None, "Too big.\nFix it."), Finding("curve", 2, None, "Out.\nLook.")]
    assert text.describe_case("s", CaseResult("c", "failed", findings=findings, reproduce="run it")).split("\n") == [
        "FAILED s::c  gradient-scale at step 1",
        "  Too big.",
        "  Fix it.",
        "  Also curve at step 2: Out.",
        "  Reproduce: run it",
    ]


def test_failures_come_first_and_each_reason_is_shown_once():
    cases = [CaseResult(name, "error", reason=reason) for name, reason in zip("abcd", "xxyz", strict=True)]
    suite = SuiteResult("s", "s.yaml", [*cases, CaseResult("e", "failed")], baseline_problem="z")
    assert [case.name for case in text.needing_attention(suite)] == ["e", "a", "c"]


def test_start_up_imports_nothing_slow():
    code = """
import sys
from convcheck.report import files, screen, text
assert not {"numpy", "matplotlib", "torch"} & set(sys.modules)
from convcheck.report import terminal, writing
assert not {"matplotlib", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data(), st.sampled_from(["passed", "failed"]), st.sampled_from(["failure", "warning"]))
def test_every_part_of_a_verdict_is_made_printable(any_text, data, outcome, severity):
    words = data.draw(any_text)
    findings = [Finding(words, 1, words, words, severity, source=words, source_text=words)] * 2
    case = CaseResult(words, outcome, findings=findings, expect=words, ran_as=words, notes=[words], reproduce=words)
    shown = "\n".join([text.describe_case(words, case), *text.describe_background(case)])
    assert text.printable(shown) == shown
    assert "\n" not in text.headline(case)


def test_a_warning_that_strict_made_the_reason_is_shown_once():
    gap = found("not-checked", None, None, "It did not run.", "Fix it.", severity="warning")
    case = CaseResult("c", "error", findings=[gap], reason="It did not run. --strict forbids that.\nFix it.")
    assert text.describe_case("s", case) == "ERROR s::c  It did not run. --strict forbids that.\n  Fix it."


def test_warnings_of_one_cause_are_shown_together():
    findings = [found("files", None, None, seen, "Move it.", severity="warning") for seen in ("Gone.", "New.")]
    shown = text.describe_case("s", CaseResult("c", "passed", findings=findings))
    assert shown.split("\n")[::2] == ["PASSED s::c  warning: files", "  Warning, files: Gone. New. Move it."]


def test_discarded_writes_are_one_footnote():
    cases = [CaseResult(name, "passed").with_notes([Note("files", f"It wrote {name}.pt.")]) for name in "ab"]
    suite = SuiteResult("s", "s.yaml", [*cases, CaseResult("c", "passed")])
    (note,) = text.footnotes(suite)
    assert "a, b" in note


def test_fp16s_range_is_a_footnote_of_its_case():
    cases = [CaseResult("a", "passed", largest_activation=6.181, largest_gradient=38_612.0), CaseResult("b", "passed")]
    (note,) = text.footnotes(SuiteResult("s", "s.yaml", cases))
    assert note.startswith("a: ") and "activation is 6.18" in note and "is 38,600" in note


def test_a_long_remark_ends_between_words():
    case = CaseResult("c", "error", reason="lengthiest " * 30)
    assert set(text.overview(SuiteResult("s", "s.yaml", [case]))["remarks"][0].split()) == {"lengthiest", "..."}


def warning(cause, seen="It grows."):
    return [found(cause, None, None, seen, "Fix it.", severity="warning")]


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
    said = conclude(replace(PASSED, not_checked=[NotChecked("scale-rule", "No scale. None at all")]))
    assert all(part in said for part in ("bf16", "40 steps", GAP, "0.2%", "not checked: scale-rule"))
    assert said.endswith(".") and ". " not in said and "but" not in said


@pytest.mark.parametrize("case", [PASSED, replace(PASSED, findings=warning("schedule")), FORCED])
def test_every_report_has_the_same_sentence(reports, case):
    assert [conclude(case) in report for report in reports(case)] == [True] * 4


def test_every_report_gives_a_failures_gap_and_says_that_the_format_is_not_safe(reports):
    for report in reports(replace(FORCED, outcome="failed", findings=[FAILURE])):
        assert GAP in report and "3 steps from step 38" in report and "bf16 is not safe to switch on" in report


def test_what_the_finding_has_said_is_not_repeated(reports):
    seen = f"bf16 is not safe to switch on for the whole model. The gap is {GAP}, over 3 steps."
    *_, page = reports(replace(FORCED, outcome="failed", findings=[replace(FAILURE, message=seen)]))
    assert (page.count(GAP), page.count("not safe")) == (1, 1)


def test_only_a_format_that_convcheck_applied_is_called_safe_or_unsafe():
    assert conclude(FORCED).startswith("bf16 is safe to switch on")
    assert "loss scaling" in conclude(replace(FORCED, precision="fp16"))
    assert "safe" not in conclude(PASSED) + conclude(replace(PASSED, outcome="failed", findings=[FAILURE]))
    assert "does not show" in conclude(replace(FORCED, outcome="error", reason="It crashed."))


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({"findings": warning("inconclusive", "Only 3 steps ran. More.")}, "weak (inconclusive)"),
        ({"findings": warning("precision-loss")}, "a warning (precision-loss)"),
        ({"not_checked": [NotChecked("bands", "no twins")], "band_used": None}, "curves were not compared"),
        ({"loss_gap": None}, "loss gap was not measured"),
    ],
)
def test_a_doubtful_pass_claims_neither_that_it_tracked_fp32_nor_that_it_is_safe(change, doubt):
    own, forced = conclude(replace(PASSED, **change)), conclude(replace(FORCED, **change))
    assert doubt in own and doubt in forced and "tracked" not in own + forced
    assert "does not show that bf16 is safe" in forced


def test_fp32_needs_no_gap_and_a_warning_about_files_is_no_doubt():
    assert "but" not in conclude(replace(PASSED, precision="fp32", loss_gap=None, findings=warning("files")))


def test_an_expected_failure_and_an_intended_difference_are_said():
    assert "fails with precision-loss" in conclude(replace(FORCED, findings=[FAILURE], expect="precision-loss"))
    assert "intended differences in schedule" in conclude(replace(PASSED, intended=["schedule"]))


def test_a_pass_beyond_its_band_says_why_in_its_conclusion():
    beyond = replace(PASSED, band_used=5.1).with_notes([Note("chance", "At step 2, the loss used 510% of its band.")])
    assert "did not confirm" in conclude(beyond) and "did not confirm" not in conclude(PASSED)


def test_a_log_says_whether_it_had_a_reference():
    log = CaseResult("c", "passed", precision="", steps=2000)
    assert "2,000" in conclude(log) and "no reference" in conclude(log)
    assert "against its references" in conclude(replace(log, band_used=0.3))


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "Passed"),
        ({"findings": warning("inconclusive")}, "Passed, with warnings"),
        ({"not_checked": [NotChecked("bands", "no twins")]}, "Passed without comparing curves"),
    ],
)
def test_the_page_opens_on_the_verdict_the_command_the_steps_and_the_checks(parse_html, tmp_path, change, verdict):
    cases = [replace(PASSED, **change), replace(PASSED, checks=["the loss curve", "loss scaling"])]
    root = parse_html(html.render(Results([SuiteResult("s", "s.yaml", cases)]), Stored(tmp_path)))
    assert root.all("h1")[0].text == verdict
    scope = [x.text for x in root.all("table", "scope")[0].all("td")]
    assert scope == [PASSED.command, "40", "the loss curve, the loss gap", "loss scaling"]


@pytest.mark.parametrize("is_whole_loss", [True, False])
def test_a_loss_whose_band_judged_no_step_is_not_said_to_have_tracked_fp32(is_whole_loss):
    case = replace(PASSED, not_checked=[NotChecked("the loss", "its band is too wide", is_whole_loss=is_whole_loss)])
    assert ("tracked fp32" in conclude(case)) != is_whole_loss


def test_every_report_shows_each_line_at_fault_with_its_text(reports):
    def at(line, code, remedy, **more):
        finding = found("precision-loss", 1, None, f"Seen {line}.", remedy, source=f"train.py:{line}", **more)
        return replace(finding, source_text=f"    {code}")

    codes = {35: "angles = pos.to(dtype) * freq", 50: "mask = (a < b) & c  # ``` <b>", 70: "x = x.half()"}
    findings = [
        at(35, codes[35], "Fix A."),
        at(50, codes[50], "Fix B."),
        at(70, codes[70], "Fix C.", severity="warning"),
    ]
    echo = found("curve", 2, None, "It drifts.", "Look elsewhere.")
    for report in reports(replace(PASSED, outcome="failed", findings=[*findings, echo])):
        assert all(f"train.py:{line}: {code}" in report for line, code in codes.items())
        assert all(words in report for words in ("Fix A.", "Fix B.", "Fix C.", "It drifts."))
        assert "Look elsewhere." not in report


def test_warnings_of_one_cause_at_two_lines_stay_apart_even_without_the_text_of_the_lines(reports):
    findings = [found("precision-loss", 1, None, "Seen.", None, source=f"a.py:{x}", severity="warning") for x in (3, 9)]
    case = replace(PASSED, findings=findings)
    assert [line.split()[-1] for line in text.details(case) if "a.py" in line] == ["a.py:3", "a.py:9"]
    assert "a.py:3" in text.headline(case) and "a.py:9" in text.headline(case)


def test_a_term_is_defined_in_each_report_that_uses_it(reports):
    plain = CaseResult("c", "failed", findings=[FAILURE])
    with_twins = replace(plain, findings=[replace(FAILURE, message="All 8 twins end lower.")])
    assert all(text.TERMS["twin"].split(";")[0] in report for report in reports(with_twins))
    *others, _page = reports(plain)
    assert not any("twin" in report.lower() for report in others)


def test_a_later_failure_does_not_repeat_a_sentence_of_the_first():
    lead = found("gradient-direction", 1, None, "It diverges. The cosine is 0.9.", None)
    later = found("curve", 1, None, "The cosine is 0.9. 3 more signals are out of range.", None)
    assert text.split_message(later, lead) == ("3 more signals are out of range.", [])
