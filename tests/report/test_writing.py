import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.core.errors import Exit, UsageError
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import markdown, names, plots
from convcheck.report.writing import append_job_summary, as_json, read_results, write_reports

PASSED = Results([SuiteResult("s", "s.yaml", [CaseResult("c", "passed")])])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data())
def test_any_results_are_written_and_read_back(any_results, tmp_path_factory, data):
    results, out = replace(data.draw(any_results), problems=[]), tmp_path_factory.mktemp("out")
    assert write_reports(results, out).problems == []
    assert {path.name for path in out.iterdir()} == set(names.REPORTS)
    assert as_json(read_results(out)) == as_json(results)


def test_a_moved_folder_gives_the_same_reports(out, real_run):
    results = read_results(out)
    for name in names.REPORTS:
        (out / name).unlink()
    assert write_reports(results, out).problems == []
    for name in (names.RESULTS, names.SUMMARY, names.PAGE):
        assert (out / name).read_bytes() == (real_run / name).read_bytes()


def test_a_report_that_cannot_be_written_stops_no_other_and_is_no_pass(tmp_path):
    (tmp_path / names.JUNIT).mkdir()
    results = write_reports(PASSED, tmp_path)
    assert results.problems == [f"{tmp_path / names.JUNIT} cannot be written: Is a directory."]
    assert results.exit_code == json.loads((tmp_path / names.RESULTS).read_text())["exit_code"] == Exit.UNJUDGED
    assert "Is a directory" in (tmp_path / names.PAGE).read_text(encoding="utf-8")


def test_a_fault_in_a_plot_leaves_the_verdict_and_the_page(out, monkeypatch):
    monkeypatch.setattr(plots, "case_png", lambda *_: 1 / 0)
    results = write_reports(read_results(out), out)
    assert results.exit_code == Exit.FAILED
    assert "ZeroDivisionError" in results.problems[0]
    assert "ZeroDivisionError" in (out / names.PAGE).read_text(encoding="utf-8")


@pytest.mark.parametrize("harm", ["damaged trace", "unreadable trace", "no replay", "no baseline"])
def test_harmed_files_cost_only_plots(out, harm):
    results = read_results(out)
    healthy = results.cases[0]
    if harm == "damaged trace":
        (out / healthy.folder / "trace-rank0.jsonl").write_text("{}\n")
    elif harm == "unreadable trace":
        (out / healthy.folder / "trace-rank1.jsonl").mkdir()
    elif harm == "no replay":
        shutil.rmtree(out / healthy.replay_folder)
    else:
        (out / results.suites[0].baseline_copy).unlink()
    (problem,) = write_reports(results, out).problems
    assert str(out) in problem
    assert "There are no plots" in (out / names.PAGE).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "not JSON"),
        ('{"suites": 1}', "is damaged: suites"),
        ('{"suites": [], "format": 99}', "Upgrade convcheck"),
        ('{"suites": [{"name": "s", "file": "", "cases": [], "baseline_copy": "../x"}]}', "outside"),
    ],
)
def test_bad_results_are_refused(tmp_path, content, complaint):
    (tmp_path / names.RESULTS).write_text(content)
    with pytest.raises(UsageError, match=complaint):
        read_results(tmp_path)


@pytest.mark.parametrize(("earlier", "fits"), [(5, True), (markdown.MOST_BYTES - 10, False)])
def test_the_job_summary_is_appended_to_within_its_limit(tmp_path, monkeypatch, earlier, fits):
    (path := tmp_path / "summary").write_text("x" * earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    assert append_job_summary(PASSED) == PASSED
    assert path.read_text() == "x" * earlier + f"\n{markdown.summary(PASSED)}" * fits


def test_a_job_summary_that_cannot_be_written_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    assert append_job_summary(PASSED).problems == [f"{tmp_path} cannot be written: Is a directory."]
