"""A run that a few twins show to be certainly inside its bands is inside them, whatever the other twins do."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from made_up import TENSORS, baseline, evidence, healthy

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, bands_of, spreads
from convcheck.baseline.build import with_twins
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.few_twins import FewTwins
from convcheck.baseline.model import Baseline
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, GRADIENT_DIRECTION, LOSS, METRIC, UPDATE

STEPS, TOTAL, AT = 14, 8, 6
REFERENCE = np.linspace(2, 1, STEPS)
SIGNALS = [LOSS, UPDATE, GRADIENT.of("weight"), METRIC.of("accuracy")]
PLACES = [np.arange(STEPS) == AT, np.arange(STEPS) == 0, np.arange(STEPS) % 3 == 0, np.ones(STEPS)]


def baseline_of(name, twins):
    measured = spreads({name: REFERENCE}, [{name: REFERENCE * np.exp(x)} for x in twins])
    return Baseline("x", {}, {}, Trace(), {name: REFERENCE}, {"fp16": measured}, 0)


def score(name, error, baseline, on_replay):
    bands = bands_of(baseline, "fp16", {name: REFERENCE} if on_replay else None)
    return Comparison({name: REFERENCE * np.exp(error)}, bands)


def largest_accepted(is_accepted, high):
    low = 0.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if is_accepted(middle) else (low, middle)
    return low


@given(
    st.sampled_from(SIGNALS),
    st.integers(2, TOTAL - 1),
    st.sampled_from([0, 1e-4, 1e-3, 1e-2]),
    st.sampled_from(PLACES),
    st.booleans(),
    st.integers(0, 1000),
)
@example(LOSS, 2, 0, PLACES[3], False, 0)
def test_no_further_twins_put_a_run_outside_its_bands(name, made, noise, place, on_replay, seed):
    """The run is as far out as the rule accepts, and the other twins try to narrow the band and to move it away."""
    random = np.random.default_rng(seed)
    first = list(random.normal(noise * random.normal(), noise, (made, STEPS)))
    few, mean = FewTwins(made, TOTAL, on_replay), np.sum(first, 0) / (made + 1)
    narrowest, centre = few.narrowest(baseline_of(name, first), "fp16"), 0 if on_replay else mean
    size = largest_accepted(lambda x: few.is_certainly_inside(score(name, centre + x * place, narrowest, on_replay)), 1)
    assert size > 0
    pulls = [mean - x * where for x in (0, 1e-3, 3e-3, 1e-2, 3e-2) for where in (place, PLACES[2])]
    for other in [*pulls, np.zeros(STEPS), mean / 2]:
        final = baseline_of(name, first + [other] * (TOTAL - made))
        assert score(name, centre + size * place, final, on_replay).departures == []


@pytest.mark.parametrize(("place", "limit"), [(PLACES[0], ALARM), (PLACES[3], DRIFT_ALARM)])
def test_two_twins_accept_a_run_that_uses_a_third_of_their_band(place, limit):
    few, two = FewTwins(2, TOTAL, False), baseline_of(LOSS, [np.full(STEPS, 0.01), np.full(STEPS, -0.01)])
    scores = [score(LOSS, share * limit * 0.01 * place, few.narrowest(two, "fp16"), False) for share in (0.33, 0.4)]
    assert list(map(few.is_certainly_inside, scores)) == [True, False]


@settings(max_examples=10)
@given(st.lists(st.floats(1e-3, 0.1), min_size=2, max_size=TOTAL - 1))
def test_no_further_twins_narrow_a_direction_band_beyond_the_narrowest(distances):
    def top_of_band(baseline):
        bands = evidence(healthy("bf16"), baseline=baseline).comparison.bands
        return np.nanmax(bands[GRADIENT_DIRECTION.of(TENSORS[0])].at(ALARM))

    def with_distances(distances):
        twins = [[healthy().turn("gradient", x)] for x in distances]
        return with_twins(replace(baseline(), spreads={}), "bf16", [healthy()], twins)

    narrowest = FewTwins(len(distances), TOTAL, False).narrowest(with_distances(distances), "bf16")
    final = with_distances(distances + [0.0] * (TOTAL - len(distances)))
    assert 0.8 * top_of_band(final) < top_of_band(narrowest) <= top_of_band(final)
