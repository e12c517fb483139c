import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import evidence, healthy
from made_up_shadows import deviation, lost_change, place

from convcheck.core.findings import NotChecked, found
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import html, text
from convcheck.report.stored import Stored
from convcheck.trace.shadow_events import Place

PASSED = CaseResult("c", "passed", folder="c")
TAGS = "html head meta title style body header main footer section nav details summary div span p pre code a b i"
TAGS += " h1 h2 h3 ul li table tr th td"


class Given(Stored):
    def __init__(self, evidence):
        super().__init__(Path("out"))
        self._evidence = evidence

    def evidence(self, suite, case):
        return self._evidence


def run_of(*cases, **suite):
    return Results([SuiteResult("s", "s.yaml", list(cases), baseline_copy="b.json", **suite)])


@pytest.fixture
def page(parse_html):
    return lambda results, evidence=None: parse_html(html.render(results, Given(evidence)))


@pytest.fixture(scope="module")
def real_page(real_run, parse_html):
    return parse_html((real_run / "report.html").read_text(encoding="utf-8"))


def test_it_opens_on_the_verdict_and_the_failure(real_page, hostile):
    assert real_page.all("h1")[0].text == "Failed"
    cards = [(x.all(of_class="name")[0].text, "open" in x.attributes) for x in real_page.all("details", "case")]
    assert cards == [(f"demo::{hostile}", True), ("healthy", False), ("tf32", False)]


def test_each_case_that_ran_shows_everything(real_page):
    failed, healthy, skipped = real_page.all("details", "case")
    for card in (failed, healthy):
        titles = {chart.all("h3")[0].text for chart in card.all(of_class="chart")}
        assert titles >= {"Loss", "Gradient norm", "Update norm", "held_out_loss", "Loss scale", "Band used"}
        assert "head" in card.all(of_class="map")[0].text
        assert "torch" in card.all(of_class="environment")[0].text
        assert card.all(of_class="reproduce")[0].all("code")[0].text.startswith("convcheck run ")
    assert "first out of band, step 12" in failed.text
    assert "Band used: " in healthy.text
    assert healthy.all("text", "skipped-step")
    assert not healthy.all(of_class="departure")
    assert "cannot run here" in skipped.text


def test_an_expected_failure_is_explained(page):
    case = replace(PASSED, findings=[found("resume", 3, None, "Seen.", None)], expect="resume")
    assert "Expected failure" in page(run_of(case)).text


def test_each_row_of_the_map_has_its_own_name_and_its_values(page, made_up):
    tensors = dict.fromkeys((f"layer{x}.weight" for x in range(60)), 1.0)
    root = page(run_of(PASSED), made_up({7: {"updates": tensors | {"layer41.weight": 0.0}}}, tensors=tensors))
    assert [x.all("bdi")[0].text for x in root.all("details", "layer")] == [f"layer{x}" for x in range(60)]
    (red,) = (x for x in root.all("details", "layer") if x.all("path", "level4"))
    (line,) = (x for x in red.all("tr") if x.all("td", "out"))
    assert (red.all("bdi")[0].text, line.all("th")[0].text) == ("layer41", "7")
    assert line.all("td", "out")[0].text.startswith("weight: 0 (1)")


def test_the_header_names_the_signal_that_its_figure_is_of(page, made_up):
    evidence = made_up({3: {"gradients": {"body.weight": 1.03, "head.weight": 1.0}}})
    root = page(run_of(replace(PASSED, band_used=evidence.comparison.band_used)), evidence)
    share, header = text.format_band_share(evidence.comparison.band_used), root.all(of_class="band-used")[0].text
    assert share in header and "gradient norm of body.weight" in header
    assert [x.text for x in root.all(of_class="farthest")[0].all("td")[:2]] == [
        "Gradient norm of body.weight",
        f"{share} at step 3",
    ]


@pytest.mark.parametrize(("source", "is_open"), [("train.py:12", True), ("train.py:47", False)])
def test_lines_that_no_finding_names_are_folded_away(page, made_up, source, is_open):
    case = replace(PASSED, outcome="failed", findings=[found("x", 1, None, "Seen.", None, source=source)])
    (lines,) = page(run_of(case), made_up(probes=[deviation(0.2)])).all("details", "lines")
    assert "train.py:12" in lines.text and ("open" in lines.attributes) == is_open


def test_it_fetches_nothing(real_run, real_page):
    assert not re.search(r"url\(|@import|<script|<link|https?:", (real_run / "report.html").read_text(encoding="utf-8"))
    ids = {f"#{x.attributes.get('id')}" for x in real_page.all()}
    assert {x.attributes[key] for x in real_page.all() for key in ("href", "src") if key in x.attributes} <= ids


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.data())
def test_any_results_stay_text(any_results, parse_html, data):
    results = data.draw(any_results)
    root = parse_html(html.render(results, Given(None)))
    assert {x.tag for x in root.all()} <= set(TAGS.split())
    assert text.printable(root.text) == root.text
    assert len(root.all("details", "case")) == len(results.cases)
    assert all(text.one_line(case.name) in root.text for case in results.cases)


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.data())
def test_names_of_tensors_and_metrics_stay_text(any_text, made_up, parse_html, data):
    def shape(name):
        evidence = made_up({2: {"gradients": {f"x{name}.w": 9.0}}}, 3, [f"x{name}.w"], metrics={f"x{name}": {1: 1.0}})
        return [(x.tag, list(x.attributes)) for x in parse_html(html.render(run_of(PASSED), Given(evidence))).all()]

    assert shape(data.draw(any_text)) == shape("plain")


@pytest.mark.parametrize(
    ("results", "verdict", "notice"),
    [
        (run_of(PASSED, fresh_baseline=True), "Passed", text.FRESH_BASELINE),
        (replace(run_of(PASSED), interrupted=True), "Interrupted", "had finished"),
        (run_of(CaseResult("c", "error", reason="Gone."), baseline_problem="Gone."), "No usable baseline", "Gone."),
        (replace(run_of(PASSED), problems=["The disk is full."]), "Passed", "The disk is full."),
    ],
)
def test_states_of_a_run(page, results, verdict, notice):
    root = page(results)
    assert root.all("h1")[0].text == verdict
    assert notice in root.all(of_class="notice")[0].text


def test_nothing_ran_is_not_a_pass(page):
    assert page(Results([])).all("h1")[0].text == "Nothing ran"


def test_differences_and_gaps_are_described(page):
    case = replace(PASSED, environment={"torch": "3", "cpu": "x"}, not_checked=[NotChecked("curve", "no loss")])
    root = page(run_of(case, baseline={"torch": "2", "cpu": "x", "commit": "abc"}))
    assert [x.text for x in root.all("tr", "differs")] == ["torch ≠32"]
    assert "differs in torch" in root.text
    assert "curve: no loss" in root.text


@pytest.mark.parametrize("loss", [None, math.nan, math.inf, 0.0, -1e38, 1e38])
def test_odd_losses_leave_only_numbers_in_the_shapes(page, made_up, loss):
    root = page(run_of(PASSED), made_up({x: {"loss": loss} for x in range(1, 4)}, taken=3))
    assert "stopped after step 3" in root.text
    assert not re.search("nan|inf", " ".join(v for x in root.all() for k, v in x.attributes.items() if k != "open"))


@pytest.mark.parametrize("limit", ["MAX_PLOTTED", "MAX_PLOT_BYTES"])
def test_of_1000_cases_the_failure_gets_its_plots_first(made_up, monkeypatch, limit):
    monkeypatch.setattr(html, limit, 1)
    cases = [replace(PASSED, name=f"c{x}", outcome="failed" if x == 999 else "passed") for x in range(1000)]
    source = html.render(run_of(*cases), Given(made_up()))
    assert "999 of the cases" in source
    (plotted,) = [card for card in source.split('<details class="case') if "<svg" in card]
    assert "s::c999" in plotted
    assert len(source) < 2**20


def test_a_long_run_makes_a_small_page(made_up):
    source = html.render(run_of(PASSED), Given(made_up({4321: {"loss": 5.0}}, steps=10_000)))
    assert len(source) < 100_000
    assert "The curves are thinned" in source
    assert "first out of band, step 4321" in source


def lossy_lines(*probes):
    return [(x.line, x.error) for x in html.find_lossy_lines(evidence(healthy().with_probes(*probes)))]


def test_each_lossy_line_appears_once_with_its_largest_error_and_explained_errors_come_last():
    explained = deviation(0.9, explained=0.5, rounded=place(1))
    overflow = deviation(math.inf, rounded=place(2))
    assert lossy_lines(explained, deviation(0.01), deviation(0.2), lost_change(0.3), overflow) == [
        ("train.py:2", "inf or NaN"),
        ("train.py:30", "30%"),
        ("train.py:12", "20%"),
        ("train.py:1", "90%"),
    ]


def test_a_lossy_line_names_its_operation_in_the_users_words():
    cast = Place(operator="aten._to_copy", phase="backward", module="head", source="train.py:3")
    (row,) = html.find_lossy_lines(evidence(healthy().with_probes(deviation(0.1, rounded=cast))))
    assert all(words in row.operation for words in ("cast", "backward", "head")) and "aten" not in row.operation


def test_the_table_is_short_and_so_are_a_librarys_paths():
    assert len(lossy_lines(*(deviation(0.1, rounded=place(line)) for line in range(50)))) == html.MAX_LOSSY_LINES
    library = Place(operator="aten.sin", phase="forward", source="/env/site-packages/timm/rope.py:3")
    assert lossy_lines(deviation(0.1, rounded=library)) == [("timm/rope.py:3", "10%")]
