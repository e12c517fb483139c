from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from convcheck.baseline.change import Change
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import markdown, text

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])
OURS = {"heading", "paragraph", "table", "thead", "tbody", "tr", "th", "td", "inline", "fence"}


def rows(tokens):
    found = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "tr_open":
            found.append([])
        elif token.type == "inline" and before.type == "td_open":
            found[-1].append("".join(x.content for x in token.children).strip())
    return [row for row in found if row]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data())
def test_names_and_messages_make_no_markup(any_results, data):
    results = data.draw(any_results)
    tokens = GITHUB.parse(markdown.summary(results))
    assert {x.type.removesuffix("_open").removesuffix("_close") for x in tokens} <= OURS
    assert {child.type for x in tokens for child in x.children or []} == {"text"}
    assert sum(x.type == "heading_open" for x in tokens) == 1 + len(results.suites)
    assert [row[:2] for row in rows(tokens)] == [[text.one_line(x.name).strip(), x.outcome] for x in results.cases]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.data(), st.integers(-5, 1500))
def test_it_keeps_to_any_limit(any_results, data, most):
    assert len(markdown.summary(data.draw(any_results), most).encode()) <= max(most, 0)


def test_a_huge_run_fits_a_job_summary_and_says_that_it_was_cut():
    cases = [CaseResult(f"c{x}", "error", reason=f"crash {x}\n" + "é" * 2000) for x in range(1000)]
    summary = markdown.summary(Results([SuiteResult("s", "s.yaml", cases)]))
    assert 900_000 < len(summary.encode()) < 2**20
    assert summary.startswith("## convcheck: 1000 errors")
    assert "report.html" in summary.splitlines()[-1]


def test_one_long_log_does_not_crowd_out_the_rest():
    cases = [CaseResult("loud", "error", reason="x" * 2**21), CaseResult("quiet", "passed")]
    assert "| quiet | passed |" in markdown.summary(Results([SuiteResult("s", "s.yaml", cases)]))


def test_a_refresh_tables_old_against_new(made_up):
    comparison = markdown.change("s", Change(made_up(steps=20).baseline, made_up(steps=30).baseline))
    assert ["steps", "20", "30"] in rows(GITHUB.parse(comparison))
