import pytest
from made_up import RUNNING_MEAN, away, baseline, evidence, healthy, healthy_ranks, rerun, summary, the_finding

from convcheck.judge.checks.bands import check_curve
from convcheck.judge.evidence import Purpose


def said(*ranks, **options):
    return summary(check_curve(evidence(*ranks, **options)))


def loss_off(deviations, since=8, until=8):
    return healthy().multiply("loss", away(deviations), since, until)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_healthy(precision):
    assert said(healthy(precision, batch_norm=True)) == []


@pytest.mark.parametrize("side", [1, -1])
def test_a_band_is_twelve_deviations_wide(side):
    assert said(loss_off(side * 11.8)) == []
    assert said(loss_off(side * 12.2)) == [("curve", 8, None, "failure")]


def test_the_finding_gives_the_band():
    finding = the_finding(check_curve(evidence(loss_off(20, 1, 1))))
    assert finding.expected == "1.884 to 2.124"
    assert finding.seen.startswith("The loss is 2.21; rounding explains 1.884 to 2.124 (z = +20).")


def test_a_drift_is_six_deviations_over_ten_steps():
    assert said(loss_off(5.9, 3, 20)) == []
    assert said(loss_off(6.1, 3, 11)) == []
    assert said(loss_off(6.1, 3, 12)) == [("curve", 12, None, "failure")]
    assert "stays above the reference's" in the_finding(check_curve(evidence(loss_off(6.1, 3, 12)))).seen


def test_the_tensor_that_departs_is_the_place():
    run = healthy().multiply("gradients", away(13), since=4, until=4, only=["head.bias"])
    assert said(run) == [("curve", 4, "head.bias", "failure")]


@pytest.mark.parametrize(("deviations", "expected"), [(11.8, []), (12.2, [("buffers", 4, RUNNING_MEAN, "failure")])])
def test_running_statistics_have_their_own_cause(deviations, expected):
    assert said(healthy(batch_norm=True).multiply("buffers", away(deviations), since=4)) == expected


@pytest.mark.parametrize(
    ("deviations", "expected"), [(11.8, []), (12.2, [("held-out", 10, "held_out_loss", "failure")])]
)
def test_a_metric_has_its_own_cause(deviations, expected):
    run = healthy()
    run.metrics["held_out_loss"][10] *= away(deviations)
    assert said(run) == expected


@pytest.mark.parametrize(("step", "causes"), [(10, ["curve"]), (11, ["curve", "held-out"])])
def test_a_metric_only_echoes_training_that_departed_no_later(step, causes):
    run = loss_off(20, step, step)
    run.metrics["held_out_loss"][10] *= 2
    assert [row[0] for row in said(run)] == causes


@pytest.mark.parametrize(("deviations", "expected"), [(5.8, []), (6.2, [("curve", 8, None, "failure")])])
def test_a_departure_is_chance_unless_every_confirming_rerun_goes_half_as_far(deviations, expected):
    reruns = [rerun(Purpose.CONFIRMING, loss_off(x)) for x in (20, deviations, 20)]
    assert said(loss_off(20), reruns=reruns) == expected


def test_a_replay_centres_the_bands():
    assert said(loss_off(40), reruns=[rerun(Purpose.REPLAY, loss_off(40))]) == []
    assert said(healthy(), reruns=[rerun(Purpose.REPLAY, loss_off(40))]) == [("curve", 8, None, "failure")]


def test_no_step_changes_a_weight():
    assert ("no-progress", None, None, "failure") in said(healthy().multiply("updates", 0))
    assert ("no-progress", None, None, "failure") not in said(healthy().multiply("updates", 0, since=2))


def with_losses(fall):
    """Its loss falls by `fall` between the first fifth of its steps and the last."""
    run = healthy()
    for record in run.records:
        record.loss = 2 - fall * (record.step - 2.5) / 16
    return run


def progress(run, reference, **options):
    """With bands so wide that only the fall is judged."""
    return [x for x in said(run, baseline=baseline(reference, spread=1.0), **options) if x[0] == "no-progress"]


NO_PROGRESS = [("no-progress", None, None, "failure")]


@pytest.mark.parametrize(("fall", "expected"), [(0.039, NO_PROGRESS), (0.041, [])])
def test_a_steady_fall_of_two_percent_is_learning(fall, expected):
    assert progress(with_losses(fall), with_losses(1.0)) == expected


@pytest.mark.parametrize(("fall", "expected"), [(0.024, NO_PROGRESS), (0.026, [])])
def test_a_quarter_of_the_references_fall_is_learning(fall, expected):
    assert progress(with_losses(fall), with_losses(0.1)) == expected


def test_a_loss_need_not_fall_where_the_references_does_not():
    assert progress(with_losses(0), with_losses(0.039)) == []


def test_a_suite_may_say_that_its_loss_need_not_fall():
    assert progress(with_losses(0), with_losses(1.0), must_learn=False) == [("no-progress", "not checked")]


def test_a_replay_excuses_a_flat_loss_after_skips_but_not_after_an_intended_change():
    replay = [rerun(Purpose.REPLAY, with_losses(0))]
    assert progress(with_losses(0), with_losses(1.0), reruns=replay) == []
    assert progress(with_losses(0), with_losses(1.0), reruns=replay, intended=["schedule"]) == NO_PROGRESS


def test_other_data_from_the_start_leaves_no_band():
    assert said(loss_off(20), intended=["data"]) == [("curve", "not checked"), ("no-bands", None, None, "warning")]


def test_bands_hold_until_an_intended_difference_acts():
    assert said(loss_off(20), intended=["data"], banded_steps=7)[2:] == []
    assert said(loss_off(20), intended=["data"], banded_steps=8)[2:] == [("curve", 8, None, "failure")]


def test_bands_on_under_half_of_the_steps_prove_too_little():
    assert said(healthy(), intended=["data"], banded_steps=10) == [("curve after step 10", "not checked")]
    assert said(healthy(), intended=["data"], banded_steps=9)[1:] == [("no-bands", None, None, "warning")]


def test_statistics_are_not_judged_under_another_layout():
    ranks = [run.multiply("buffers", 2) for run in healthy_ranks(batch_norm=True)]
    assert said(*ranks) == [("buffers and held-out", "not checked")]


def test_a_loss_that_is_not_seen_is_due_only_if_the_references_was():
    run = healthy()
    for record in run.records:
        record.loss = None
    assert said(run) == [("loss", "due")]
    assert said(run, reference=run) == [("loss", "not checked")]


def test_a_new_metric_is_not_checked():
    run = healthy()
    run.metrics["accuracy"] = {5: 0.5}
    assert said(run) == [("accuracy", "not checked")]


def test_a_metric_that_stops_is_due():
    run = healthy()
    run.metrics["held_out_loss"] = {5: run.metrics["held_out_loss"][5]}
    (unchecked,) = check_curve(evidence(run))
    assert (unchecked.check, unchecked.due) == ("held_out_loss", True)
    assert "at step 10, 15, 20" in unchecked.reason


@pytest.mark.parametrize(
    ("parts", "place", "words"),
    [
        (("loss", "gradients", "updates"), None, "in the forward."),
        (("gradients", "updates"), "head.weight", "in backward, at the gradient of head.weight."),
        (("updates",), "first.bias", "in the update of first.bias."),
    ],
)
def test_it_says_where_the_runs_first_part(parts, place, words):
    run = healthy()
    for part in parts:
        run.multiply(part, 1.5, since=4, only=["first.bias"]).multiply(part, 1.4, since=4, only=["head.weight"])
    finding = the_finding(check_curve(evidence(run)))
    assert (finding.step, finding.where, f"The runs first part {words}" in finding.seen) == (4, place, True)


def test_a_tensor_that_clipping_only_shrank_is_not_the_place():
    run = healthy().multiply("gradients", 0.8).multiply("gradients", 3, only=["first.bias"])
    assert said(run) == [("curve", 1, "first.bias", "failure")]


@pytest.mark.parametrize(("spread", "expected"), [(0.044, []), (0.047, [("loss at steps 1 to 17", "not checked")])])
def test_a_band_whose_top_is_three_times_its_bottom_means_nothing(spread, expected):
    rows = said(healthy(), baseline=baseline(spread=spread))
    assert [row for row in rows if row[0].startswith("loss")] == expected


def test_a_band_around_a_loss_that_has_converged_is_not_too_wide():
    run = healthy().multiply("loss", 1e-4, since=2)
    assert not [row for row in said(run, baseline=baseline(run, spread=0.1)) if row[0].startswith("loss")]


def test_a_wide_band_is_given_with_advice():
    unchecked = next(check_curve(evidence(healthy(), baseline=baseline(spread=0.09))))
    assert ("0.68 to 5.9 at step 1; a lower learning rate" in unchecked.reason, unchecked.due) == (True, False)
