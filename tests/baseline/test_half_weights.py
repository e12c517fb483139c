import math

import pytest
from chosen_experiments import only_experiments
from made_up import SHAPES, TENSORS, evidence, healthy

from convcheck.judge.diagnosis import diagnose
from convcheck.judge.experiments.twins import HalfWeightTwins


def in_half(spacing, rate=1.0):
    """`spacing` is in units of one update."""
    run = healthy("bf16")
    for name in TENSORS:
        run.tensor(name).dtype = "bfloat16"
    for record in run.records:
        record.spacing = dict.fromkeys(TENSORS, 0.05 * spacing)
        record.travel = {name: x * rate for name, x in record.travel.items()}
    return run


def causes(run, **options):
    return [finding.cause for finding in diagnose(evidence(run, **options)).findings]


@pytest.mark.parametrize("factor", [0, 2])
def test_an_update_below_the_spacing_may_have_any_size_and_direction(factor):
    assert causes(in_half(2).multiply("updates", factor, until=9).turn("update", 1.4)) == []


def test_an_update_far_above_the_spacing_keeps_its_bands():
    assert causes(in_half(0.01).multiply("updates", 1.035)) == []
    assert causes(in_half(0.01).multiply("updates", 1.1))[0] == "update-scale"
    assert causes(in_half(0.01).turn("update", 0.1))[0] == "update-direction"


def test_master_weights_get_no_room():
    run = in_half(2).multiply("updates", 2)
    for name in TENSORS:
        run.tensor(name).master = True
    assert causes(run)[0] == "update-scale"


@pytest.mark.parametrize("side", [1, -1])
def test_a_wrong_rate_shows_in_the_cumulative_weight_change(side):
    elements = math.prod(SHAPES["head.weight"])
    room = 12 * 0.005 + 0.75 * 2 / 16 + 6 * math.sqrt(2 / 16 / elements)
    assert causes(in_half(2, 1 + side * room * 0.98)) == []
    assert causes(in_half(2, 1 + side * room * 1.02)) == ["update-scale", "curve"]


@pytest.mark.parametrize("since", [1, 2])
def test_gradients_are_judged_by_direction_after_an_update_too(since):
    assert causes(in_half(2).turn("gradient", 0.1, since=since))[0] == "gradient-direction"


def test_a_rate_that_cannot_show_is_not_checked():
    def unchecked(run, **options):
        return [x.check for x in diagnose(evidence(run, **options)).not_checked if x.check != "update-direction"]

    assert (unchecked(in_half(3.5)), unchecked(in_half(4))) == ([], ["update-scale"])


@pytest.mark.parametrize("words", ["stochastic", "kahan"])
def test_a_real_run_that_keeps_small_updates_passes_its_bands(lab, fewer_twins, words):
    result = lab.judge(f"python own_optimizer.py bf16 {words}", "python own_optimizer.py")
    assert result.band_used is not None, result.reason
    assert result.findings == []


@only_experiments(HalfWeightTwins)
def test_a_real_run_with_a_wrong_rate_fails(lab, fewer_twins):
    result = lab.judge("python own_optimizer.py bf16 kahan rate=1.2", "python own_optimizer.py")
    assert {x.cause for x in result.failures} == {"update-scale", "curve"}
