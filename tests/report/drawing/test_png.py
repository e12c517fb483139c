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
from convcheck.core.results import CaseResult
from convcheck.report.charts import ChartSet, chart_case
from convcheck.report.drawing import png

pytestmark = pytest.mark.filterwarnings("error")
BLUE, RED = (0x1C, 0x5F, 0xD0), (0xB8, 0x28, 0x1F)
CASE = CaseResult("c", "failed")


def plot_losses(*evidence, case=CASE):
    """Paint one PNG with the loss chart of each evidence."""
    every = [chart_case(case, x) for x in evidence]
    return png.plot_case("s", case, ChartSet([x.charts[0] for x in every], every[0].legend))


def shows(image, colour):
    """Whether the charts have this colour. The legend above them does not count."""
    return bool((np.asarray(Image.open(io.BytesIO(image)).convert("RGB"))[110:] == colour).all(-1).any())


def test_a_departure_is_marked(made_up):
    healthy, departing = plot_losses(made_up()), plot_losses(made_up({5: {"loss": 3.0}}))
    assert [shows(healthy, BLUE), shows(healthy, RED), shows(departing, RED)] == [True, False, True]


def test_odd_losses_and_hostile_names(made_up, hostile):
    losses = [None, math.nan, math.inf, 0.0, -1e38, 1e38]
    evidence = [made_up({step: {"loss": loss} for step in range(1, 4)}, taken=3) for loss in losses]
    with matplotlib.rc_context({"text.usetex": True, "figure.constrained_layout.use": True}):
        assert shows(plot_losses(*evidence, case=replace(CASE, name=hostile + "\0\n\ud800" * 99)), BLUE)


def test_a_refresh_marks_where_the_new_reference_leaves_the_old_band(made_up):
    old = made_up().baseline
    worse = replace(old, signals=old.signals | {"loss": old.signals["loss"] * 2})
    images = [png.plot_refresh("s", change) for change in (Change(None, old), Change(old, old), Change(old, worse))]
    assert [(shows(image, BLUE), shows(image, RED)) for image in images] == [(True, False), (True, False), (True, True)]


def test_the_users_matplotlibrc_changes_nothing_and_is_kept(made_up):
    plain = plot_losses(made_up())
    with matplotlib.rc_context({"axes.facecolor": "black", "font.family": "serif", "figure.dpi": 300}):
        assert plot_losses(made_up()) == plain
        assert matplotlib.rcParams["figure.dpi"] == 300


def test_a_label_escapes_what_the_font_lacks_and_keeps_to_its_width():
    figure = FigureCanvasAgg(Figure()).figure
    foreign, long = figure.text(0, 0, "é模"), figure.text(0, 0, "long" * 99)
    for label in (foreign, long):
        png.fit_label(label, 200)
    assert foreign.get_text() == "é\\u6a21"
    assert long.get_text().endswith("…")
    assert 180 < long.get_window_extent().width <= 200


@pytest.mark.parametrize(
    ("backend", "afterwards"),
    [
        ("not_installed", "from convcheck.report.drawing import png; png.fit_label(png.Figure().text(0, 0, 'x'), 9)"),
        ("pdf", "import matplotlib; assert matplotlib.get_backend() == 'pdf'"),
    ],
)
def test_drawing_needs_no_backend_and_leaves_the_users_choice(backend, afterwards):
    code = f"import os, convcheck.report.drawing\nassert os.environ['MPLBACKEND'] == {backend!r}\n{afterwards}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"MPLBACKEND": backend}, check=True)
