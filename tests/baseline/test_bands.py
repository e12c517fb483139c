import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcheck.baseline import bands
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.model import Baseline
from convcheck.core.formats import FORMATS
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, LOSS, METRIC

STEPS = 30
sizes = st.floats(1e-8, 1e8)
noises = st.floats(0, 0.02)
seeds = st.integers(0, 2**32 - 1)


def bands_around(reference, noise, seed=0, name=LOSS):
    random = np.random.default_rng(seed)
    twins = [{name: reference * np.exp(random.normal(0, noise, len(reference)))} for _ in range(8)]
    spreads = bands.spreads({name: reference}, twins)
    return bands.bands_of(Baseline("x", {}, {}, Trace(), {name: reference}, {"fp16": spreads}, 8), "fp16")


def falling(size):
    return size * np.linspace(1, 0.3, STEPS)


@given(sizes, noises, seeds)
def test_a_further_twin_stays_inside(size, noise, seed):
    run = falling(size) * np.exp(np.random.default_rng(seed + 1).normal(0, noise, STEPS))
    comparison = Comparison({LOSS: run}, bands_around(falling(size), noise, seed))
    assert comparison.departures == []
    assert comparison.band_used < 1


@given(sizes, noises, seeds, st.integers(1, STEPS), st.sampled_from([0.5, 2.0]))
def test_a_gross_error_is_found_at_its_step(size, noise, seed, step, factor):
    run = falling(size)
    run[step - 1] *= factor
    comparison = Comparison({LOSS: run}, bands_around(falling(size), noise, seed))
    (departure,) = comparison.departures
    assert (departure.step, departure.z > 0) == (step, factor > 1)
    assert not departure.low <= departure.value <= departure.high
    assert comparison.band_used > 1


@given(sizes, noises, seeds)
def test_the_unit_of_a_signal_does_not_matter(size, noise, seed):
    scores = [bands_around(falling(unit), noise, seed)[LOSS].z(falling(unit) * 1.01) for unit in (1, size)]
    np.testing.assert_allclose(*scores, rtol=1e-6, atol=1e-6)


@given(sizes, noises, st.floats(-12, 12))
def test_the_drawn_edge_scores_its_own_z(size, noise, z):
    band = bands_around(falling(size), noise)[LOSS]
    np.testing.assert_allclose(band.z(band.at(z)), z, atol=1e-6)


def test_twins_that_agree_exactly_still_allow_a_roundoff():
    band = bands_around(falling(1), 0)[LOSS]
    assert band.z(falling(1) * (1 + FORMATS["fp16"].roundoff)) == pytest.approx(1, abs=0.01)


def test_a_slow_one_sided_drift_alarms_where_single_steps_do_not():
    found = bands_around(falling(1), 0.01)
    assert Comparison({LOSS: found[LOSS].at(9)}, found).departures[0].drift
    assert Comparison({LOSS: found[LOSS].at(9 * (-1) ** np.arange(STEPS))}, found).departures == []


def test_a_loss_that_converges_to_zero_raises_no_alarm():
    reference = np.geomspace(1, 1e-9, STEPS)
    assert Comparison({LOSS: reference + 1e-6}, bands_around(reference, 1e-3)).departures == []


def test_steps_without_a_value_are_left_out():
    reference = np.where(np.arange(STEPS) % 10 == 9, falling(1), np.nan)
    found = bands_around(reference, 1e-3, name=METRIC.of("x"))
    assert Comparison({METRIC.of("x"): falling(1)}, found).departures == []
    assert Comparison({METRIC.of("x"): falling(1.5)}, found).departures[0].step == 10


@pytest.mark.parametrize(
    ("scores", "departs"),
    [((7, 30, 9), True), ((30, 30, 5), False), ((30, 30, -30), False), ((30, np.nan, 30), True)],
)
def test_a_departure_counts_only_where_every_confirming_rerun_follows_it(scores, departs):
    found = bands_around(falling(1), 0.01)

    def run(z):
        return {LOSS: found[LOSS].at(np.where(np.arange(STEPS) == 4, z, 0))}

    confirming = [Comparison(run(z), found) for z in scores]
    assert bool(Comparison(run(20), found, confirming).departures) == departs


def test_a_gradient_of_pure_noise_keeps_its_threshold_while_the_first_optimizer_skips():
    bias = GRADIENT.of("bias")
    replay = {GRADIENT: np.array([np.nan, np.nan, 2.0]), bias: np.full(3, 5e-9)}
    assert bands.linear_thresholds(replay)[bias].tolist() == [2e-4] * 3
