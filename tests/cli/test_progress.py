"""Progress as a CI log shows it."""

import io

from rich.console import Console

from convcheck.cli.progress import TerminalProgress
from convcheck.core.findings import found
from convcheck.core.results import CaseResult


def piped_progress(monkeypatch, **options):
    clock, pipe = [0.0], io.StringIO()
    monkeypatch.setattr("convcheck.cli.progress.time.monotonic", lambda: clock[0])
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return TerminalProgress(Console(file=pipe, width=200), **options), clock, lambda: pipe.getvalue().splitlines()


def test_a_long_refresh_prints_the_time_left_but_not_at_every_run(monkeypatch):
    progress, clock, lines = piped_progress(monkeypatch)
    progress.recording("big", 11)
    for clock[0] in (5, 60, 61):
        progress.recorded_one("big")
    _, line = lines()
    assert "2 of 11" in line and "4 min" in line


def test_a_run_that_was_made_earlier_gives_no_time_left(monkeypatch):
    progress, clock, lines = piped_progress(monkeypatch, is_check=True)
    clock[0] = 60
    progress.recording("train", 3)
    progress.recorded_one("train")
    assert lines() == []


def test_a_finding_is_printed_once_and_before_the_twins(monkeypatch, tmp_path):
    progress, _, lines = piped_progress(monkeypatch, is_check=True)
    finding = found("clipping", 1, None, "It clips.", "Do not.", severity="warning")
    for name in ("bf16", "fp16"):
        progress.planned("train", name, 10, 1.0, tmp_path)
    progress.found("train", "bf16", [finding])
    progress.making_twins("train", "bf16", 8)
    progress.recorded_one("train")
    progress.finished("train", CaseResult("bf16", "passed", findings=[finding]))
    assert [line.split()[0] for line in lines()] == ["warning", "Measuring", "passed"]
    assert lines()[0].endswith("clipping: It clips.")
