import json
import shutil
from dataclasses import replace

import pytest

from convcheck.core.errors import Exit
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import files, markdown
from convcheck.report.drawing import png
from convcheck.report.results_json import read_results
from convcheck.report.writing import append_job_summary, write_reports

PASSED = Results([SuiteResult("s", "s.yaml", [CaseResult("c", "passed")])])


def test_a_name_that_no_encoding_can_hold_stops_no_report(tmp_path, hostile):
    results = Results([SuiteResult("s", "s.yaml", [CaseResult(hostile + "\0\ud800", "error", reason="\ud800")])])
    assert write_reports(results, tmp_path).problems == []
    assert {path.name for path in tmp_path.iterdir()} == set(files.REPORTS)


def test_a_moved_folder_gives_the_same_reports(out, real_run):
    results = read_results(out)
    for name in files.REPORTS:
        (out / name).unlink()
    assert write_reports(results, out).problems == []
    for name in (files.RESULTS, files.SUMMARY, files.PAGE):
        assert (out / name).read_bytes() == (real_run / name).read_bytes()


def test_a_report_that_cannot_be_written_stops_no_other_and_is_no_pass(tmp_path):
    (tmp_path / files.JUNIT).mkdir()
    results = write_reports(PASSED, tmp_path)
    (problem,) = results.problems
    assert str(tmp_path / files.JUNIT) in problem and "Is a directory" in problem
    assert results.exit_code == json.loads((tmp_path / files.RESULTS).read_text())["exit_code"] == Exit.UNJUDGED
    assert "Is a directory" in (tmp_path / files.PAGE).read_text(encoding="utf-8")


def test_a_fault_in_a_plot_leaves_the_verdict_and_the_page(out, monkeypatch):
    monkeypatch.setattr(png, "plot_case", lambda *_: 1 / 0)
    results = write_reports(read_results(out), out)
    assert results.exit_code == Exit.FAILED
    assert "ZeroDivisionError" in results.problems[0]
    assert "ZeroDivisionError" in (out / files.PAGE).read_text(encoding="utf-8")


@pytest.mark.parametrize("harm", ["damaged trace", "unreadable trace", "no replay", "no baseline"])
def test_harmed_files_cost_only_plots(out, harm):
    results = read_results(out)
    healthy = results.cases[0]
    results = replace(results, suites=[replace(results.suites[0], cases=[healthy])])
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
    assert "There are no plots" in (out / files.PAGE).read_text(encoding="utf-8")


@pytest.mark.parametrize(("earlier", "fits"), [(5, True), (markdown.MAX_BYTES - 10, False)])
def test_the_job_summary_is_appended_to_within_its_limit(tmp_path, monkeypatch, earlier, fits):
    (path := tmp_path / "summary").write_text("x" * earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    assert append_job_summary(PASSED) == PASSED
    assert path.read_text() == "x" * earlier + f"\n{markdown.summary(PASSED)}" * fits


def test_a_job_summary_that_cannot_be_written_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    (problem,) = append_job_summary(PASSED).problems
    assert str(tmp_path) in problem and "Is a directory" in problem
