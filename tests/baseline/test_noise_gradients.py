"""A gradient that is zero in exact arithmetic, such as that of a bias before a normalisation."""

import math
from dataclasses import replace

import pytest
from made_up import baseline, evidence, healthy

from convcheck.baseline.bands import spreads
from convcheck.trace.signals import signals_of

BIAS = "first.bias"


def with_bias(gradient, update):
    run = healthy("bf16")
    for record in run.records:
        record.gradients[BIAS], record.updates[BIAS] = gradient, update
    return run


def departures(run, reference, twin):
    twins = [{name: x * math.exp(side / 200) for name, x in signals_of([twin], 20).items()} for side in (1, -1) * 4]
    known = replace(baseline(reference), spreads={"bf16": spreads(signals_of([reference], 20), twins)})
    return {x.signal for x in evidence(run, baseline=known).comparison.departures}


@pytest.mark.parametrize(("gradient", "update"), [(0.0, 0.0), (1e-9, 1e-5), (0.01, 0.005)])
def test_noise_may_be_far_larger_or_smaller_than_the_twins(gradient, update):
    assert departures(with_bias(gradient, update), with_bias(1e-9, 1e-5), with_bias(1e-4, 1e-4)) == set()


def test_a_large_gradient_in_its_place_still_departs_in_the_total_norm():
    assert "gradient" in departures(with_bias(0.5, 1e-4), with_bias(1e-9, 1e-5), with_bias(1e-4, 1e-4))


def test_a_gradient_that_is_small_but_real_keeps_its_bands():
    small = with_bias(5e-5, 0.005)
    assert departures(with_bias(1e-4, 0.0), small, small) == {f"gradient:{BIAS}", f"update:{BIAS}"}
