"""What is drawn of a finished run's log, held against the log."""

from dataclasses import replace

import numpy as np
import pytest
from made_up_logs import STEPS, after, falling, log

from convcheck.logs import plot_data
from convcheck.logs.verdict import Reference, judge
from convcheck.report import log_charts, text
from convcheck.report.drawing import draw


@pytest.fixture
def drawn(tmp_path):
    def judge_and_draw(run, *references):
        case, bands = judge(run, [Reference.of(x) for x in references])
        plot_data.save(run, bands, tmp_path)
        return case, [draw(chart) for chart in log_charts.of_log(case, plot_data.load(tmp_path))]

    return judge_and_draw


def steps_of(drawing):
    return [(line[0][0], line[-1][0]) for line in drawing.values.ours]


def test_every_point_is_a_logged_one_and_the_extremes_are_among_them(drawn):
    loss, gradient = falling(), 5 * falling(1)
    loss[-3:], gradient[1233], gradient[1234] = (20, 60, 160), 0.01, 500
    for drawing, values in zip(drawn(log(loss, gradient=gradient))[1], (loss, gradient), strict=True):
        (line,) = drawing.values.ours
        assert drawing.thinned and set(line) <= set(zip(STEPS, values, strict=True))
        assert {(STEPS[at], values[at]) for at in (0, values.argmin(), values.argmax(), -1)} <= set(line)


@pytest.mark.parametrize("every", [1, 50])
def test_a_stretch_of_nan_is_a_gap(drawn, every):
    loss = np.where((STEPS > 800) & (STEPS <= 1200), np.nan, falling())
    _, (banded, alone) = drawn(log(loss), log(falling(1), every))
    assert steps_of(alone) == [(1, 800), (1201, 2000)]
    assert (alone.not_finite[0], alone.not_finite[-1]) == (801, 1200)
    assert len(banded.values.ours) == 2 and not [x for line in banded.values.ours for x, _ in line if 850 < x < 1150]


def test_a_stretch_with_no_entries_is_a_gap_but_a_growing_interval_is_not(drawn):
    run = log(falling())
    with_hole = replace(run, loss=run.loss.select((STEPS <= 800) | (STEPS > 1200)))
    doubling = replace(run, loss=run.loss.select(2 ** np.arange(11) - 1))
    assert [steps_of(drawn(x)[1][0]) for x in (with_hole, doubling)] == [[(1, 800), (1201, 2000)], [(1, 1024)]]


def test_a_log_in_epochs_keeps_its_fractions(drawn):
    run = log(after(1900, falling(), np.nan), 10)
    case, (loss,) = drawn(replace(run, loss=replace(run.loss, steps=run.loss.steps / 1000, unit="epoch")))
    assert (case.failures[0].step, text.headline(case)) == (1.9, "non-finite at epoch 1.9")
    assert loss.chart.cursor[0] == loss.not_finite[0] == 1.9


def test_less_than_an_epoch_fills_the_frame_and_has_plain_labels(drawn):
    run = log(falling(), 10)
    _, (loss,) = drawn(replace(run, loss=replace(run.loss, steps=run.loss.steps / 2500, unit="epoch")))
    assert list(loss.ticks.values()) == ["0.2", "0.4", "0.6", "0.8"]
    assert loss.across(0.8) > 0.95


def test_the_meter_is_the_farthest_point_of_the_plot(drawn):
    case, (banded, _) = drawn(log(after(1851, falling(), 1.15 * falling())), log(falling(1)))
    assert case.band_used == pytest.approx(max(share for _, share in banded.strip.ours[0]), abs=1e-3)
    assert case.band_used > 3
    assert banded.values.ours[0][-1] == pytest.approx((1950.5, 1.15 * falling()[-100:].mean()))
