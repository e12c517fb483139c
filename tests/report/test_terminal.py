import io
import math
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from convcheck.core.results import CaseResult
from convcheck.judge.evidence import Purpose, Rerun
from convcheck.report import charts, screen, terminal, text
from convcheck.report.results_json import read_results


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def printed(real_run, monkeypatch):
    def show(encoding="utf-8", **environment):
        monkeypatch.delenv("CI", raising=False)
        for name, value in {"TERM": "xterm", "COLUMNS": "160", **environment}.items():
            monkeypatch.setenv(name, value)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream := Terminal(io.BytesIO(), encoding))
            terminal.show(screen.console(), read_results(real_run), real_run)
        stream.seek(0)
        return stream.read()

    return show


def test_a_failure_has_a_curve_above_its_command(printed):
    curve = r"fp32 +[▁-█]{24} .*\n +this case +[▁-█]{24} .*\n +out of band {12}\^.*\n  Reproduce: convcheck run"
    assert re.search(curve, printed(NO_COLOR="1"))


def test_a_terminal_gets_colour(printed):
    assert "\x1b[1;31m" in printed()


@pytest.mark.parametrize("variable", ["NO_COLOR", "CI"])
def test_no_escape_codes(printed, hostile, variable):
    shown = printed(**{variable: "1"})
    assert "\x1b" not in shown
    assert f"FAILED demo::{hostile}" in shown


def test_an_ascii_terminal_gets_names_spelled_out_and_no_curve(printed):
    shown = printed("ascii")
    assert "\\u6a21\\u578b" in shown
    assert "this case  " not in shown


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.data())
def test_no_text_commands_the_terminal_or_the_ci_runner(any_results, data):
    results = data.draw(any_results)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GITHUB_ACTIONS", "true")
        terminal.show(Console(file=(stream := io.StringIO()), color_system=None, width=500), results, Path("out"))
    shown = stream.getvalue()
    assert text.printable(shown) == shown
    assert not [line for line in shown.split("\n") if line.lstrip().startswith("::") or "##[" in line]
    assert text.tally(results) in shown


def sparklines(evidence):
    (loss, *_), legend = charts.chart_case(CaseResult("c", "failed"), evidence)
    return terminal.draw_sparklines(loss, legend)[1:]


def test_one_bad_step_in_a_long_run_shows(made_up):
    reference, ours, marks = sparklines(made_up({777: {"loss": 9.0}}, steps=1000))
    assert marks.count("^") == ours.count("█") == 1
    assert marks.index("^") == ours.index("█")
    assert "█" not in reference and reference.endswith("from 2 to 1.001")
    assert "fp16 rounding" in marks


def test_a_spike_and_a_nan_show_without_a_band(made_up):
    evidence = made_up({777: {"loss": 9.0}, 305: {"loss": math.nan}}, steps=1000)
    _, ours = sparklines(replace(evidence, intended=frozenset({"data"})))
    bars = ours.split()[2]
    assert (bars.index("x"), bars.index("█")) == (305 // 20, 777 // 20)


def test_no_curve_without_a_loss(made_up):
    assert sparklines(made_up({x: {"loss": None} for x in range(1, 21)})) == []


def test_a_replay_is_drawn_and_named_as_one(made_up):
    replay = Rerun(Purpose.REPLAY, made_up({20: {"loss": 1.06}}).ranks)
    plain, replayed = (sparklines(made_up().with_reruns(reruns))[0] for reruns in ([], [replay]))
    assert "replay" not in plain and plain.endswith("to 1.05")
    assert "fp32 replay" in replayed and replayed.endswith("to 1.06")
