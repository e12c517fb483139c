from dataclasses import replace
from itertools import chain

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import STEPS, after, falling, log

from convcheck.baseline.bands import Band
from convcheck.baseline.comparison import Comparison
from convcheck.core.results import CaseResult
from convcheck.logs import plot_data
from convcheck.logs.verdict import Reference, judge
from convcheck.report import charts, text
from convcheck.report.drawing.layout import SEGMENTS, lay_out, step_ticks
from convcheck.trace.signals import LOSS


def test_thinning_100_000_steps_keeps_a_departure_that_is_no_extreme():
    steps, at = 100_000, 54_320
    reference = np.random.default_rng(0).uniform(1, 3, steps)
    reference[at] = 2
    ours = reference.copy()
    ours[at], ours[at + 5] = 2.3, 9
    band = Band(np.arcsinh(reference), np.full(steps, 0.001), np.ones(steps))
    drawing = lay_out(charts.chart_signal(LOSS, Comparison({LOSS: ours}, {LOSS: band}), {}, steps))
    assert drawing.is_thinned
    assert len(drawing.main.values[0]) < 9 * SEGMENTS
    for panel in (drawing.main, drawing.strip):
        x, y = panel.departure
        assert x == at + 1
        assert (x, y) in panel.values[0]
        assert y > max(edge for across, edge in panel.band[0] if across in (x, 0.5))
    assert max(drawing.main.values[0], key=lambda point: point[1])[0] == at + 6


def steps_of(lines):
    return [(line[0][0], line[-1][0]) for line in lines]


def test_a_line_breaks_where_a_value_is_missing_but_not_between_evaluations(made_up):
    changes = {4: {"loss": np.nan}, 6: {"loss": np.inf}, 9: {"skipped": True}}
    evidence = made_up(changes, metrics={"accuracy": {5: 0.5, 10: 0.7, 20: 0.9}})
    drawn = {x.title: lay_out(x) for x in charts.chart_case(CaseResult("c", "failed"), evidence).charts}
    loss = drawn["Loss"]
    assert steps_of(loss.main.values) == steps_of(loss.strip.values) == [(1, 3), (5, 5), (7, 20)]
    assert (loss.main.dots, steps_of(loss.main.reference)) == ([(5, 1.2)], [(1, 20)])
    assert steps_of(drawn["Gradient norm"].main.values) == [(1, 8), (10, 20)]
    assert steps_of(drawn["accuracy"].main.values) == [(5, 20)]


def test_thinning_keeps_the_edges_of_a_gap(made_up):
    evidence = made_up({x: {"loss": np.nan} for x in range(3003, 3019)}, steps=5000)
    loss = lay_out(charts.chart_case(CaseResult("c", "failed"), evidence).charts[0])
    assert steps_of(loss.main.values) == [(1, 3002), (3019, 5000)]


def test_a_band_that_is_wider_than_the_axis_runs_out_of_the_frame():
    ours, nothing = np.array([1.0, 2.0]), np.full(2, np.nan)
    panel = lay_out(charts.Chart("", "", ours, nothing, ours - 0.5, ours + 100, nothing)).main
    assert max(value for _, value in panel.band[0]) > panel.axis.limits[1]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.data(), st.sampled_from(["signal", "scale", "band used"]))
def test_any_numbers_stay_in_the_frame(any_series, data, kind):
    series = [np.resize(data.draw(any_series), 6) for _ in range(5)]
    with np.errstate(all="raise", under="ignore"):
        drawing = lay_out(charts.Chart("", "", *series, kind))
    for panel in filter(None, (drawing.main, drawing.strip)):
        points, band = list(chain(*panel.values, *panel.reference)), list(chain(*panel.band))
        values = [*(value for _, value in points), *panel.ticks]
        bottom, top = panel.axis.limits
        assert all(0.5 <= step <= 6.5 for step, _ in points + band)
        assert all(-1 < height < 2 for height in panel.axis.position([value for _, value in band]))
        assert all(bottom < value < top for value in values)
        assert all(0 < height < 1 for height in panel.axis.position(values))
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
        ("band used", [0.1, 0.4], "0 50% 100%"),
        ("band used", [0.1, 300], "≤10% 100% 10x 100x"),
    ],
)
def test_ticks_are_round_and_plain_whatever_the_matplotlibrc(kind, values, labels):
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        found = lay_out(charts.Chart("", "", np.array(values, float), *np.full((4, 2), np.nan), kind)).main.ticks
    assert " ".join(found[value] for value in sorted(found)).replace("\N{MINUS SIGN}", "-") == labels


@pytest.mark.parametrize(
    ("steps", "labels"), [(2, "1 2"), (24, "1 5 10 15 20"), (2500, "1 500 1k 1.5k 2k 2.5k"), (30_000, "1 10k 20k 30k")]
)
def test_steps_are_counted_from_one(steps, labels):
    assert " ".join(step_ticks(steps).values()) == labels


@pytest.fixture
def drawn(tmp_path):
    def judge_and_draw(run, *references):
        case, bands = judge(run, [Reference.of(x) for x in references])
        plot_data.save(run, bands, tmp_path)
        return case, [lay_out(chart) for chart in charts.chart_log(case, plot_data.load(tmp_path)).charts]

    return judge_and_draw


def test_every_point_is_a_logged_one_and_the_extremes_are_among_them(drawn):
    loss, gradient = falling(), 5 * falling(1)
    loss[-3:], gradient[1233], gradient[1234] = (20, 60, 160), 0.01, 500
    for drawing, values in zip(drawn(log(loss, gradient=gradient))[1], (loss, gradient), strict=True):
        (line,) = drawing.main.values
        assert drawing.is_thinned and set(line) <= set(zip(STEPS, values, strict=True))
        assert {(STEPS[at], values[at]) for at in (0, values.argmin(), values.argmax(), -1)} <= set(line)


@pytest.mark.parametrize("every", [1, 50])
def test_a_stretch_of_nan_is_a_gap(drawn, every):
    loss = np.where((STEPS > 800) & (STEPS <= 1200), np.nan, falling())
    _, (banded, alone) = drawn(log(loss), log(falling(1), every))
    assert steps_of(alone.main.values) == [(1, 800), (1201, 2000)]
    assert (alone.not_finite[0], alone.not_finite[-1]) == (801, 1200)
    assert len(banded.main.values) == 2 and not [x for line in banded.main.values for x, _ in line if 850 < x < 1150]


def test_a_stretch_with_no_entries_is_a_gap_but_a_growing_interval_is_not(drawn):
    run = log(falling())
    with_hole = replace(run, loss=run.loss.select((STEPS <= 800) | (STEPS > 1200)))
    doubling = replace(run, loss=run.loss.select(2 ** np.arange(11) - 1))
    assert [steps_of(drawn(x)[1][0].main.values) for x in (with_hole, doubling)] == [
        [(1, 800), (1201, 2000)],
        [(1, 1024)],
    ]


def test_a_log_in_epochs_keeps_its_fractions(drawn):
    run = log(after(1900, falling(), np.nan), 10)
    case, (loss,) = drawn(replace(run, loss=replace(run.loss, steps=run.loss.steps / 1000, unit="epoch")))
    assert (case.failures[0].step, text.headline(case)) == (1.9, "non-finite at epoch 1.9")
    assert loss.chart.cursor[0] == loss.not_finite[0] == 1.9


def test_less_than_an_epoch_fills_the_frame_and_has_plain_labels(drawn):
    run = log(falling(), 10)
    _, (loss,) = drawn(replace(run, loss=replace(run.loss, steps=run.loss.steps / 2500, unit="epoch")))
    assert list(loss.ticks.values()) == ["0.2", "0.4", "0.6", "0.8"]
    assert loss.position(0.8) > 0.95


def test_the_meter_is_the_farthest_point_of_the_plot(drawn):
    case, (banded, _) = drawn(log(after(1851, falling(), 1.15 * falling())), log(falling(1)))
    assert case.band_used == pytest.approx(max(share for _, share in banded.strip.values[0]), abs=1e-3)
    assert case.band_used > 3
    assert banded.main.values[0][-1] == pytest.approx((1950.5, 1.15 * falling()[-100:].mean()))
