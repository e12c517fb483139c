import io
import math
import os
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from convcheck.baseline.change import Change
from convcheck.core.results import CaseResult, SuiteResult
from convcheck.report import lettering, plots

pytestmark = pytest.mark.filterwarnings("error")
BLUE, RED = (0x1C, 0x5F, 0xD0), (0xB8, 0x28, 0x1F)
SUITE, CASE = SuiteResult("s", "s.yaml", []), CaseResult("c", "failed")


def shows(png, colour):
    """Whether the charts have this colour. The key above them does not count."""
    return bool((np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))[110:] == colour).all(-1).any())


def test_a_departure_is_marked(made_up):
    healthy, departing = (plots.case_png(SUITE, CASE, made_up(x)) for x in ({}, {5: {"loss": 3.0}}))
    assert [shows(healthy, BLUE), shows(healthy, RED), shows(departing, RED)] == [True, False, True]


@pytest.mark.parametrize("loss", [None, math.nan, math.inf, 0.0, -1e38, 1e38])
def test_odd_losses_and_hostile_names(made_up, hostile, loss):
    evidence = made_up({x: {"loss": loss} for x in range(1, 4)}, taken=3)
    with matplotlib.rc_context({"text.usetex": True, "figure.constrained_layout.use": True}):
        assert shows(plots.case_png(SUITE, replace(CASE, name=hostile + "\0\n\ud800" * 99), evidence), BLUE)


def test_a_refresh_marks_where_the_new_reference_leaves_the_old_band(made_up):
    old = made_up().baseline
    worse = replace(old, signals=old.signals | {"loss": old.signals["loss"] * 2})
    pngs = [plots.change_png("s", change) for change in (Change(None, old), Change(old, old), Change(old, worse))]
    assert [(shows(png, BLUE), shows(png, RED)) for png in pngs] == [(True, False), (True, False), (True, True)]


def test_the_users_matplotlibrc_changes_nothing_and_is_kept(made_up):
    plain = plots.case_png(SUITE, CASE, made_up())
    with matplotlib.rc_context({"axes.facecolor": "black", "font.family": "serif", "figure.dpi": 300}):
        assert plots.case_png(SUITE, CASE, made_up()) == plain
        assert matplotlib.rcParams["figure.dpi"] == 300


def test_lettering_spells_out_what_the_font_lacks_and_keeps_to_its_width():
    figure = FigureCanvasAgg(Figure()).figure
    foreign, long = figure.text(0, 0, "é模"), figure.text(0, 0, "long" * 99)
    for label in (foreign, long):
        lettering.fit(label, 200)
    assert foreign.get_text() == "é\\u6a21"
    assert long.get_text().endswith("…")
    assert 180 < long.get_window_extent().width <= 200


@pytest.mark.parametrize(
    ("backend", "afterwards"), [("not_installed", "True"), ("pdf", "matplotlib.get_backend() == 'pdf'")]
)
def test_plots_need_no_backend_and_leave_the_users_choice(out, backend, afterwards):
    code = f"""
import os, pathlib, sys
from convcheck.report.writing import read_results, write_reports
out = pathlib.Path(sys.argv[1])
assert write_reports(read_results(out), out).problems == []
import matplotlib
assert os.environ["MPLBACKEND"] == {backend!r} and {afterwards}
"""
    subprocess.run([sys.executable, "-c", code, out], env=os.environ | {"MPLBACKEND": backend}, check=True)
