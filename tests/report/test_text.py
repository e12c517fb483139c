import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.core.findings import Finding, found
from convcheck.core.results import CaseResult, Note, SuiteResult
from convcheck.report import text


@settings(derandomize=True, deadline=None)
@given(st.data())
def test_one_line_leaves_no_control_character(any_text, data):
    line = text.one_line(data.draw(any_text))
    assert not {unicodedata.category(x) for x in line} & {"Cc", "Cs", "Zl", "Zp"}
    assert text.one_line(line) == line


def test_a_clipped_log_keeps_both_ends():
    assert text.clipped("start" + "x" * 1000 + "cause", 10) == "start [1,000 characters left out] cause"


@pytest.mark.parametrize(("used", "shown"), [(0.3, "30%"), (1.5, "150%"), (3.51, "3.5x"), (171, "171x")])
def test_share(used, shown):
    assert text.share(used) == shown


def test_a_failure_leads_with_one_cause_and_ends_with_its_command():
    findings = [Finding("gradient-scale", 1, None, "Too big.\nFix it."), Finding("curve", 2, None, "Out.\nLook.")]
    assert text.account("s", CaseResult("c", "failed", findings=findings, reproduce="run it")).split("\n") == [
        "FAILED s::c  gradient-scale at step 1",
        "  Too big.",
        "  Fix it.",
        "  Also curve at step 2: Out.",
        "  Reproduce: run it",
    ]


def test_failures_come_first_and_each_reason_is_told_once():
    cases = [CaseResult(name, "error", reason=reason) for name, reason in zip("abcd", "xxyz", strict=True)]
    suite = SuiteResult("s", "s.yaml", [*cases, CaseResult("e", "failed")], baseline_problem="z")
    assert [case.name for case in text.needing_attention(suite)] == ["e", "a", "c"]


@pytest.mark.parametrize(
    ("modules", "barred"),
    [
        (["names", "text", "screen"], {"numpy", "matplotlib", "torch"}),
        (["writing", "terminal"], {"matplotlib", "torch"}),
    ],
)
def test_start_up_imports_nothing_slow(modules, barred):
    code = "".join(f"import convcheck.report.{name}\n" for name in modules) + "import sys; print(*sys.modules)"
    assert not barred & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.data(), st.sampled_from(["passed", "failed"]), st.sampled_from(["failure", "warning"]))
def test_every_part_of_a_verdict_is_made_printable(any_text, data, outcome, severity):
    words = data.draw(any_text)
    findings = [Finding(words, 1, words, words, severity)] * 2
    case = CaseResult(words, outcome, findings=findings, expect=words, ran_as=words, notes=[words], reproduce=words)
    told = "\n".join([text.account(words, case), *text.remarks(case)])
    assert text.printable(told) == told
    assert "\n" not in text.headline(case)


def test_a_warning_that_strict_made_the_reason_is_told_once():
    gap = found("not-checked", None, None, "It did not run.", "Mend it.", severity="warning")
    case = CaseResult("c", "error", findings=[gap], reason="It did not run. --strict forbids that.\nMend it.")
    assert text.account("s", case) == "ERROR s::c  It did not run. --strict forbids that.\n  Mend it."


def test_warnings_of_one_cause_are_told_together():
    findings = [found("files", None, None, seen, "Move it.", severity="warning") for seen in ("Gone.", "New.")]
    told = text.account("s", CaseResult("c", "passed", findings=findings))
    assert told.split("\n")[::2] == ["PASSED s::c  warning: files", "  Warning, files: Gone. New. Move it."]


def test_discarded_writes_are_one_footnote():
    cases = [CaseResult(name, "passed").with_notes([Note("files", f"It wrote {name}.pt.")]) for name in "ab"]
    suite = SuiteResult("s", "s.yaml", [*cases, CaseResult("c", "passed")])
    assert text.footnotes(suite) == ["Changes to files were discarded, in: a, b."]


def test_fp16s_range_is_a_footnote_of_its_case():
    cases = [CaseResult("a", "passed", largest_activation=6.181, largest_gradient=38_612.0), CaseResult("b", "passed")]
    (note,) = text.footnotes(SuiteResult("s", "s.yaml", cases))
    assert note.startswith("a: ") and "activation 6.18 and gradient 38,600" in note


def test_a_long_remark_ends_between_words():
    case = CaseResult("c", "error", reason="lengthiest " * 30)
    assert set(text.in_brief(SuiteResult("s", "s.yaml", [case]), case).split()) == {"lengthiest", "..."}
