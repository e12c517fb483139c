import io
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from convcheck.report import screen, terminal, text
from convcheck.report.writing import read_results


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


@settings(derandomize=True, deadline=None, max_examples=30)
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


@pytest.mark.parametrize("interactive", [False, True])
@pytest.mark.parametrize("width", [70, 80, 200])
def test_a_narrow_table_breaks_no_word(width, interactive):
    row = (
        "fp16_static_scale_1024",
        "passed",
        "99% fp16, 1% fp32",
        "1.0 s",
        "gradient-underflow at step 1, as expected",
    )
    console = Console(file=(stream := io.StringIO()), color_system=None, width=width, force_interactive=interactive)
    screen.table(console, ("suite", "outcome", "ran as", "time", ""), [row])
    assert set(" ".join(row).split()) <= set(stream.getvalue().split())
    assert max(map(len, stream.getvalue().split("\n"))) <= width
