import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import STEPS, after, falling, log

from convcheck.logs import verdict
from convcheck.logs.model import Curve, Log
from convcheck.logs.shape_checks import check_shape

LOSS = falling()


def found(run):
    return [(x.cause, x.severity) for x in verdict.judge(run, [])[0].findings]


def lead(run):
    first = verdict.judge(run, [])[0].failures[0]
    return first.cause, first.step


@pytest.mark.parametrize("noise", [0, 0.01, 0.1, 0.3])
@pytest.mark.parametrize("every", [1, 10, 100])
def test_a_healthy_run_passes_at_any_noise_and_interval(noise, every):
    for seed in range(3):
        run = log(falling(seed, noise), every, held_out=falling(seed + 1, noise / 3) + 0.1)
        assert verdict.judge(run, [])[0].outcome == "passed"


@settings(deadline=None, max_examples=50)
@given(st.lists(st.floats(), min_size=1, max_size=40), st.lists(st.floats(), min_size=1, max_size=40))
def test_any_numbers_get_a_verdict_and_a_late_nan_never_passes(one, other):
    first, second = (Curve(name, STEPS[: len(x)], np.array(x)) for name, x in (("loss", one), ("val_loss", other)))
    with np.errstate(all="ignore"):
        references = [verdict.Reference(Log("reference", second), frozenset())]
        result, _ = verdict.judge(Log("run", first, second, second, second), references)
    assert result.outcome == "failed" or np.isfinite(one[1:]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_first_value_that_is_not_finite_is_named(value):
    assert lead(log(after(700, LOSS, value))) == ("non-finite", 700)
    assert lead(log(np.where(STEPS == 700, value, LOSS))) == ("non-finite", 700)
    assert found(log(np.where(STEPS == 1, value, LOSS))) == [("non-finite", "warning")]


@pytest.mark.parametrize("every", [1, 10, 50])
def test_a_blow_up_is_found_where_it_begins_at_any_interval(every):
    assert lead(log(after(1200, LOSS, 4 * LOSS), every)) == ("blow-up", 1200)


def test_a_blow_up_must_undo_a_third_of_the_fall():
    ramp = ((STEPS - 1000) / 800).clip(0, 1)
    assert found(log(LOSS + 1.5 * ramp)) == [("blow-up", "failure")]
    assert found(log(LOSS + 1.1 * ramp)) == [("blow-up", "warning")]
    assert found(log(LOSS + 0.2 * ramp)) == []


def test_a_sudden_doubling_is_a_blow_up_unless_it_is_on_its_way_back():
    loss = LOSS - 0.8
    assert lead(log(after(1200, loss, loss + 0.8))) == ("blow-up", 1200)
    assert found(log(after(1600, loss, loss + 1.2 - (STEPS - 1600) / 600))) == [("blow-up", "warning")]


def test_a_loss_that_fell_by_orders_of_magnitude_can_blow_up_far_below_its_start():
    loss = 1000 / STEPS**1.5
    assert lead(log(after(1500, loss, 5 * falling(noise=0.1)))) == ("blow-up", 1500)


def test_a_spike_that_recovers_or_may_yet_is_a_warning():
    assert found(log(LOSS + after(1000, 0, 6 * np.exp((1000 - STEPS) / 40)))) == [("spike", "warning")]
    assert found(log(after(2000, LOSS, 9), every=50)) == [("spike", "warning")]


def test_a_spike_at_the_end_is_named_before_an_earlier_one_that_recovered():
    (warning,) = check_shape(log(after(2000, np.where(STEPS == 1000, 12, LOSS), 9), every=50))
    assert warning.step == 2000 and "to 9. The log ends too soon" in warning.seen


def short(*values):
    return Log("run", Curve("loss", STEPS[: len(values)], np.array(values, float)))


def test_a_short_noisy_log_fails_only_if_it_rises_beyond_its_noise_or_doubles():
    assert found(short(0.3, 0.25, 0.26, 0.45, 0.36, 0.46, 0.37)) == [("blow-up", "warning")]
    assert lead(short(0.3, 0.25, 0.26, 0.9, 0.6, 0.9, 0.7)) == ("blow-up", 4)
    assert lead(short(2.3, 2.0, 1.8, 1.7, 1.65, 1.62, 2.3, 2.31, 2.29)) == ("blow-up", 7)


def test_a_loss_that_falls_steeply_to_the_rounding_floor_has_converged():
    falling_fast = [1, 1e-3, 1e-6, 1e-9, 1e-12]
    assert found(short(*falling_fast, *[0] * 6)) == found(short(*falling_fast, *[1e-13] * 6)) == []
    assert lead(short(2, 1.5, 1.2, 1.1, *[0] * 6)) == ("collapse", 5)


@pytest.mark.parametrize("constant", [0, 1.2, 1.0])
def test_a_collapse_to_a_constant_fails(constant):
    assert lead(log(after(1200, LOSS, constant)))[0] == "collapse"


def test_a_held_out_loss_is_frozen_only_if_its_noise_was_more_than_the_last_digit():
    noisy = 0.0005 + 0.03 * np.exp(-STEPS / 200) + np.random.default_rng(0).normal(0, 0.00015, 2000)
    frozen = after(1950, noisy, 0.0005)
    assert lead(log(falling(), held_out=frozen)) == ("held-out", 1950)
    assert found(log(falling(), held_out=frozen.round(4))) == []


def test_a_loss_that_never_moves_fails_and_one_that_converges_does_not():
    assert lead(log(np.full(2000, 0.6931))) == ("collapse", 1)
    assert found(log(np.round(2 * np.exp(-STEPS / 100), 4))) == []
    assert found(log(np.round(falling(noise=0), 3), every=20)) == []


def test_a_noisy_loss_that_does_not_fall_is_a_warning():
    assert found(log(2.3 + 0.01 * (-1) ** STEPS)) == [("no-progress", "warning")]


def test_a_loss_of_zero_with_gradients_is_only_a_warning():
    assert found(log(np.zeros(2000), gradient=LOSS)) == [("collapse", "warning")]


def test_gradients_that_stay_non_finite_fail_and_skipped_steps_do_not():
    assert lead(log(LOSS, gradient=after(1500, LOSS, np.nan))) == ("non-finite", 1500)
    assert found(log(LOSS, gradient=np.where((STEPS % 500 == 0) | (STEPS < 15), np.inf, LOSS))) == []


def test_a_loss_scale_that_collapses_fails_and_one_that_settles_does_not():
    cause, step = lead(log(LOSS, scale=np.clip(2.0 ** (16 - (STEPS - 1500).clip(0)), 1, None)))
    assert cause == "scale-collapse" and 1500 < step < 1505
    assert found(log(LOSS, scale=2.0 ** (32 - STEPS).clip(7))) == []
    assert found(log(LOSS, scale=np.ones(2000))) == []


def test_a_held_out_loss_that_diverges_from_training_fails():
    assert lead(log(LOSS, 100, held_out=after(1200, LOSS, 4 * LOSS))) == ("held-out", 1200)


@pytest.mark.parametrize("end", [2, 8])
def test_overfitting_is_a_warning_however_far_it_goes(end):
    held_out = falling(noise=0.01) + (STEPS - 600).clip(0) / 1400 * (end - 1)
    assert found(log(5 * np.exp(-STEPS / 400), 100, held_out=held_out)) == [("overfitting", "warning")]


def test_a_held_out_loss_that_blows_up_with_training_is_not_blamed():
    broken = after(1200, LOSS, 4 * LOSS)
    assert found(log(broken, 100, held_out=broken)) == [("blow-up", "failure")]


def test_a_rise_that_long_leaves_the_held_out_loss_unharmed_is_a_warning():
    ramped = after(500, LOSS, 100 * LOSS)
    assert found(log(ramped, 50, held_out=LOSS)) == [("blow-up", "warning")]
    best_so_far = after(500, LOSS, LOSS[499])
    assert ("blow-up", "failure") in found(log(ramped, 50, held_out=best_so_far))
    assert ("blow-up", "failure") in found(log(after(1800, LOSS, 100 * LOSS), 50, held_out=LOSS))


@pytest.mark.parametrize("last", [3, 10, 20])
def test_an_explosion_at_the_very_end_fails_with_its_size(last):
    (failure,) = verdict.judge(log(after(2001 - last, LOSS, 5e5 * LOSS)), [])[0].failures
    assert (failure.cause, failure.step) == ("blow-up", 2001 - last) and "e+05" in failure.seen


def test_a_warm_restart_that_has_not_come_back_yet_is_a_warning():
    assert found(log(LOSS + after(500, 0, 2.5 * (1 - (STEPS - 500) % 700 / 700)))) == [("blow-up", "warning")]


def test_a_negative_loss_can_blow_up():
    assert lead(log(after(1200, LOSS, 4 * LOSS) - 20)) == ("blow-up", 1200)
    assert found(log(LOSS - 20)) == []


def test_a_loss_that_barely_but_steadily_falls_is_a_warning():
    assert found(log(1.8 - STEPS / 2e6)) == [("collapse", "warning")]


def test_broken_evaluation_fails_and_a_value_that_is_carried_forward_does_not():
    for held_out in (np.full(2000, 2.3), after(1000, LOSS, 0), 5 + STEPS / 40):
        assert lead(log(LOSS, 50, held_out=held_out))[0] == "held-out"
    assert found(log(LOSS, held_out=np.repeat(LOSS[:1000:100], 200))) == []


def test_an_accuracy_may_rise():
    assert check_shape(Log("run", Curve("train/accuracy", STEPS, 1 / LOSS))) == []


def test_two_values_are_too_few_for_a_pass():
    assert verdict.judge(log(LOSS, every=1000), [])[0].outcome == "error"
