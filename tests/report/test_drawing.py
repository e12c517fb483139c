from itertools import chain

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.baseline.bands import Band
from convcheck.baseline.comparison import Comparison
from convcheck.core.results import CaseResult
from convcheck.report import charts, thinning, ticks
from convcheck.report.drawing import draw
from convcheck.trace.signals import LOSS


def test_thinning_100_000_steps_keeps_a_departure_that_is_no_extreme():
    steps, at = 100_000, 54_320
    reference = np.random.default_rng(0).uniform(1, 3, steps)
    reference[at] = 2
    ours = reference.copy()
    ours[at], ours[at + 5] = 2.3, 9
    band = Band(np.arcsinh(reference), np.full(steps, 0.001), np.ones(steps))
    drawing = draw(charts.of_signal(LOSS, Comparison({LOSS: ours}, {LOSS: band}), {}, steps))
    assert drawing.thinned
    assert len(drawing.values.ours[0]) < 9 * thinning.STRETCHES
    for panel in (drawing.values, drawing.strip):
        x, y = panel.departure
        assert x == at + 1
        assert (x, y) in panel.ours[0]
        assert y > max(edge for across, edge in panel.band[0] if across in (x, 0.5))
    assert max(drawing.values.ours[0], key=lambda point: point[1])[0] == at + 6


def steps_of(lines):
    return [(line[0][0], line[-1][0]) for line in lines]


def test_a_line_breaks_where_a_value_is_missing_but_not_between_evaluations(made_up):
    changes = {4: {"loss": np.nan}, 6: {"loss": np.inf}, 9: {"skipped": True}}
    evidence = made_up(changes, metrics={"accuracy": {5: 0.5, 10: 0.7, 20: 0.9}})
    drawn = {x.title: draw(x) for x in charts.of_case(CaseResult("c", "failed"), evidence)}
    loss = drawn["Loss"]
    assert steps_of(loss.values.ours) == steps_of(loss.strip.ours) == [(1, 3), (5, 5), (7, 20)]
    assert (loss.values.dots, steps_of(loss.values.theirs)) == ([(5, 1.2)], [(1, 20)])
    assert steps_of(drawn["Gradient norm"].values.ours) == [(1, 8), (10, 20)]
    assert steps_of(drawn["accuracy"].values.ours) == [(5, 20)]


def test_thinning_keeps_the_edges_of_a_gap(made_up):
    evidence = made_up({x: {"loss": np.nan} for x in range(3003, 3019)}, steps=5000)
    loss = draw(charts.of_case(CaseResult("c", "failed"), evidence)[0])
    assert steps_of(loss.values.ours) == [(1, 3002), (3019, 5000)]


def test_a_band_that_is_wider_than_the_axis_runs_out_of_the_frame():
    ours, nothing = np.array([1.0, 2.0]), np.full(2, np.nan)
    panel = draw(charts.Chart("", "", ours, nothing, ours - 0.5, ours + 100, nothing)).values
    assert max(value for _, value in panel.band[0]) > panel.axis.limits[1]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data(), st.sampled_from(["signal", "scale", "margin"]))
def test_any_numbers_stay_in_the_frame(any_series, data, kind):
    series = [np.resize(data.draw(any_series), 6) for _ in range(5)]
    with np.errstate(all="raise", under="ignore"):
        drawing = draw(charts.Chart("", "", *series, kind))
    for panel in filter(None, (drawing.values, drawing.strip)):
        points, band = list(chain(*panel.ours, *panel.theirs)), list(chain(*panel.band))
        values = [*(value for _, value in points), *panel.ticks]
        bottom, top = panel.axis.limits
        assert all(0.5 <= step <= 6.5 for step, _ in points + band)
        assert all(-1 < height < 2 for height in panel.axis.place([value for _, value in band]))
        assert all(bottom < value < top for value in values)
        assert all(0 < height < 1 for height in panel.axis.place(values))
        assert len(set(panel.ticks.values())) == len(panel.ticks) <= 8


@pytest.mark.parametrize(
    ("kind", "values", "labels"),
    [
        ("signal", [1.55, 2.45], "1.6 1.8 2 2.2 2.4"),
        ("signal", [-0.25, 0.25], "-0.2 -0.1 0 0.1 0.2"),
        ("signal", [0.9e6, 3.1e6], "1e6 1.5e6 2e6 2.5e6 3e6"),
        ("signal", [5e-5, 0.2], "1e-4 0.001 0.01 0.1"),
        ("signal", [0.15, 9], "0.3 1 3"),
        ("signal", [np.nan, np.nan], ""),
        ("scale", [1, 4], "2^-1 1 2^1 2^2 2^3"),
        ("scale", [np.nan, np.nan], ""),
        ("margin", [0.1, 0.4], "0 50% alarm"),
        ("margin", [0.1, 300], "≤10% alarm 10x 100x"),
    ],
)
def test_ticks_are_round_and_plain_whatever_the_matplotlibrc(kind, values, labels):
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        found = draw(charts.Chart("", "", np.array(values, float), *np.full((4, 2), np.nan), kind)).values.ticks
    assert " ".join(found[value] for value in sorted(found)).replace("\N{MINUS SIGN}", "-") == labels


@pytest.mark.parametrize(
    ("steps", "labels"), [(2, "1 2"), (24, "1 5 10 15 20"), (2500, "1 500 1k 1.5k 2k 2.5k"), (30_000, "1 10k 20k 30k")]
)
def test_steps_are_counted_from_one(steps, labels):
    assert " ".join(ticks.for_steps(steps).values()) == labels
