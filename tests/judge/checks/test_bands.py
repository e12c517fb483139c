from dataclasses import replace

import pytest
from made_up import RUNNING_MEAN, TENSORS, away, baseline, evidence, healthy, healthy_ranks, rerun, summary, the_finding

from convcheck.baseline import store
from convcheck.baseline.change import Change
from convcheck.judge.checks.bands import check_curve, check_directions, check_held_out
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.evidence import Purpose
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case
from convcheck.trace.events import HeldOut


def curve_findings(*ranks, **options):
    return summary(check_curve(evidence(*ranks, **options)))


def loss_off(deviations, since=8, until=8):
    return healthy().multiply("loss", away(deviations), since, until)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_healthy(precision):
    assert curve_findings(healthy(precision, batch_norm=True)) == []


@pytest.mark.parametrize("side", [1, -1])
def test_a_band_is_twelve_deviations_wide(side):
    assert curve_findings(loss_off(side * 11.8)) == []
    assert curve_findings(loss_off(side * 12.2)) == [("curve", 8, None, "failure")]


def test_the_finding_gives_the_band():
    finding = the_finding(check_curve(evidence(loss_off(20, 1, 1))))
    assert finding.expected == "1.884 to 2.124"
    assert "2.21" in finding.seen and finding.expected in finding.seen


def test_a_drift_is_six_deviations_over_ten_steps():
    assert curve_findings(loss_off(5.9, 3, 20)) == []
    assert curve_findings(loss_off(6.1, 3, 11)) == []
    assert curve_findings(loss_off(6.1, 3, 12)) == [("curve", 12, None, "failure")]
    assert "stays above the reference's" in the_finding(check_curve(evidence(loss_off(6.1, 3, 12)))).seen


def test_the_tensor_that_departs_is_the_place():
    run = healthy().multiply("gradients", away(13), since=4, until=4, only=["head.bias"])
    assert curve_findings(run) == [("curve", 4, "head.bias", "failure")]


@pytest.mark.parametrize(("deviations", "expected"), [(11.8, []), (12.2, [("buffers", 4, RUNNING_MEAN, "failure")])])
def test_running_statistics_have_their_own_cause(deviations, expected):
    assert curve_findings(healthy(batch_norm=True).multiply("buffers", away(deviations), since=4)) == expected


@pytest.mark.parametrize(
    ("deviations", "expected"), [(11.8, []), (12.2, [("held-out", 10, "held_out_loss", "failure")])]
)
def test_a_metric_has_its_own_cause(deviations, expected):
    run = healthy()
    run.metrics["held_out_loss"][10] *= away(deviations)
    assert curve_findings(run) == expected


@pytest.mark.parametrize(("step", "causes"), [(10, ["curve"]), (11, ["curve", "held-out"])])
def test_a_metric_only_echoes_training_that_departed_no_later(step, causes):
    run = loss_off(20, step, step)
    run.metrics["held_out_loss"][10] *= 2
    assert [row[0] for row in curve_findings(run)] == causes


@pytest.mark.parametrize(("deviations", "expected"), [(5.8, []), (6.2, [("curve", 8, None, "failure")])])
def test_a_departure_is_chance_unless_every_confirming_rerun_goes_half_as_far(deviations, expected):
    reruns = [rerun(Purpose.CONFIRMING, loss_off(x)) for x in (20, deviations, 20)]
    assert curve_findings(loss_off(20), reruns=reruns) == expected


def test_a_replay_centres_the_bands():
    assert curve_findings(loss_off(40), reruns=[rerun(Purpose.REPLAY, loss_off(40))]) == []
    assert curve_findings(healthy(), reruns=[rerun(Purpose.REPLAY, loss_off(40))]) == [("curve", 8, None, "failure")]


def test_no_step_changes_a_weight():
    assert ("no-progress", None, None, "failure") in curve_findings(healthy().multiply("updates", 0))
    assert ("no-progress", None, None, "failure") not in curve_findings(healthy().multiply("updates", 0, since=2))


def with_losses(fall):
    """Its loss falls by `fall` between the first fifth of its steps and the last."""
    run = healthy()
    for record in run.records:
        record.loss = 2 - fall * (record.step - 2.5) / 16
    return run


def progress(run, reference, **options):
    """With bands so wide that only the fall is judged."""
    return [
        x for x in curve_findings(run, baseline=baseline(reference, spread=1.0), **options) if x[0] == "no-progress"
    ]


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
    assert curve_findings(loss_off(20), intended=["data"]) == [
        ("curve", "not checked"),
        ("no-bands", None, None, "warning"),
    ]


def test_bands_hold_until_an_intended_difference_acts():
    assert curve_findings(loss_off(20), intended=["data"], banded_steps=7)[2:] == []
    assert curve_findings(loss_off(20), intended=["data"], banded_steps=8)[2:] == [("curve", 8, None, "failure")]


def test_bands_on_under_half_of_the_steps_prove_too_little():
    assert curve_findings(healthy(), intended=["data"], banded_steps=10) == [("curve after step 10", "not checked")]
    assert curve_findings(healthy(), intended=["data"], banded_steps=9)[1:] == [("no-bands", None, None, "warning")]


def test_statistics_are_not_judged_under_another_layout():
    ranks = [run.multiply("buffers", 2) for run in healthy_ranks(batch_norm=True)]
    assert curve_findings(*ranks) == [("buffers and held-out", "not checked")]


def test_a_loss_that_is_not_seen_is_due_only_if_the_references_was():
    run = healthy()
    for record in run.records:
        record.loss = None
    assert curve_findings(run) == [("loss", "due")]
    assert curve_findings(run, reference=run) == [("loss", "not checked")]


def test_a_new_metric_is_not_checked():
    run = healthy()
    run.metrics["accuracy"] = {5: 0.5}
    assert curve_findings(run) == [("accuracy", "not checked")]


def test_a_metric_that_stops_is_due():
    run = healthy()
    run.metrics["held_out_loss"] = {5: run.metrics["held_out_loss"][5]}
    (unchecked,) = check_curve(evidence(run))
    assert (unchecked.check, unchecked.due) == ("held_out_loss", True)
    assert "at step 10, 15, 20" in unchecked.reason


@pytest.mark.parametrize(
    ("parts", "place", "words"),
    [
        (("loss", "gradients", "updates"), None, "The loss"),
        (("gradients", "updates"), "head.weight", "head.weight"),
        (("updates",), "first.bias", "first.bias"),
    ],
)
def test_it_names_the_signal_that_departs_first(parts, place, words):
    run = healthy()
    for part in parts:
        run.multiply(part, 1.5, since=4, only=["first.bias"]).multiply(part, 1.4, since=4, only=["head.weight"])
    finding = the_finding(check_curve(evidence(run)))
    assert (finding.step, finding.where, words in finding.seen) == (4, place, True)


def test_a_tensor_that_clipping_only_shrank_is_not_the_place():
    run = healthy().multiply("gradients", 0.8).multiply("gradients", 3, only=["first.bias"])
    assert curve_findings(run) == [("curve", 1, "first.bias", "failure")]


@pytest.mark.parametrize(("spread", "expected"), [(0.044, []), (0.047, [("loss at steps 1 to 17", "not checked")])])
def test_a_band_whose_top_is_three_times_its_bottom_means_nothing(spread, expected):
    rows = curve_findings(healthy(), baseline=baseline(spread=spread))
    assert [row for row in rows if row[0].startswith("loss")] == expected


def test_a_band_around_a_loss_that_has_converged_is_not_too_wide():
    run = healthy().multiply("loss", 1e-4, since=2)
    assert not [row for row in curve_findings(run, baseline=baseline(run, spread=0.1)) if row[0].startswith("loss")]


def test_a_wide_band_is_given_with_advice():
    unchecked = next(check_curve(evidence(healthy(), baseline=baseline(spread=0.09))))
    assert ("0.68 to 5.9 at step 1" in unchecked.reason, unchecked.due, unchecked.is_whole_loss) == (True, False, True)


def evaluating(*totals):
    run = healthy()
    run.metrics = {}
    run.probes += [HeldOut(step=5, name="eval_loss", total=total, count=1, samples=[1]) for total in totals]
    return run


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([2.0], [1.0], []),
        ([], [1.0], [("eval_loss", "not checked")]),
    ],
)
def test_it_is_there_where_the_references_is(ours, theirs, expected):
    assert summary(check_held_out(evidence(evaluating(*ours), reference=evaluating(*theirs)))) == expected


HEAD = ["head.weight"]


def direction_findings(*ranks, **options):
    return summary(check_directions(evidence(*ranks, **options)))


def causes(*ranks, **options):
    return [finding.cause for finding in diagnose(evidence(*ranks, **options)).findings]


@pytest.mark.parametrize(
    ("part", "tensor", "spread", "limit"),
    [
        ("gradient", "head.weight", 0.005, 0.025),  # five times the twins' distance
        ("gradient", "head.weight", 0.0001, 0.01),
        ("update", "head.weight", 0.02, 0.1),
        ("update", "head.weight", 0.0001, 0.05),
        ("update", "head.bias", 0.0001, 2 * (3 / 256) ** 0.5),  # three elements that go the other way
    ],
)
def test_the_width_of_a_direction_band(part, tensor, spread, limit):
    within, beyond = (healthy().turn(part, x * limit, since=2, only=[tensor]) for x in (0.98, 1.02))
    assert direction_findings(within, baseline=baseline(spread=spread)) == []
    assert direction_findings(beyond, baseline=baseline(spread=spread)) == [(f"{part}-direction", 2, tensor, "failure")]


def test_a_value_just_outside_its_band_is_printed_apart_from_the_edge():
    finding = the_finding(check_curve(evidence(loss_off(12.001))))
    value, edge = finding.seen.split(" is ")[1].split(",")[0], finding.expected.split(" to ")[1]
    assert float(value) > float(edge)


def test_the_last_tensor_with_a_wrong_direction_is_named():
    finding = the_finding(check_directions(evidence(healthy().turn("gradient", 0.04, only=TENSORS[:2]))))
    assert (finding.where, finding.expected) == ("first.bias", "a cosine similarity of at least 0.99969")
    assert "cosine similarity 0.99920" in finding.seen and "1 more tensor" in finding.seen


def test_only_what_diverges_first_is_a_cause():
    assert causes(healthy().turn("gradient", 0.3).turn("update", 0.5)) == ["gradient-direction", "curve"]
    assert causes(healthy().turn("gradient", 0.3, since=2).turn("update", 0.5)) == ["update-direction", "curve"]
    assert causes(healthy().turn("gradient", 0.3).multiply("loss", 2)) == ["curve"]
    assert causes(healthy().turn("gradient", 0.3, since=2).multiply("updates", 2)) == ["update-scale", "curve"]
    assert causes(healthy().turn("gradient", 0.3).multiply("gradients", 2, since=5)) == ["gradient-direction", "curve"]


@pytest.mark.parametrize(("factor", "lead"), [(1.29, "gradient-direction"), (1.31, "curve")])
def test_the_direction_error_must_outweigh_the_change_in_size(factor, lead):
    run = healthy().turn("gradient", 0.3, only=HEAD).multiply("gradients", factor, only=HEAD)
    assert causes(run, baseline=baseline(spread=0.001))[0] == lead


@pytest.mark.parametrize(("factor", "words"), [(1.049, "norm is right"), (1.06, "off by 6%")])
def test_a_size_is_called_right_only_within_a_twentieth(factor, words):
    run = healthy().turn("gradient", 0.3, only=HEAD).multiply("gradients", factor, only=HEAD)
    assert words in the_finding(check_directions(evidence(run, baseline=baseline(spread=0.001)))).seen


@pytest.mark.parametrize(("turned", "lead"), [(TENSORS, "curve"), (HEAD, "gradient-direction")])
def test_where_a_batch_is_split_errors_in_all_directions_may_come_from_the_split(turned, lead):
    assert causes(*(run.turn("gradient", 0.3, only=turned) for run in healthy_ranks()))[0] == lead


def test_a_direction_error_by_chance_is_a_note():
    seen = evidence(healthy().turn("gradient", 0.3), reruns=[rerun(Purpose.CONFIRMING, healthy())])
    assert diagnose(seen).findings == []
    assert [x.kind for x in notes_on(Case(name="x"), seen)].count("chance") == 1
    assert "chance" not in [x.kind for x in notes_on(Case(name="x"), seen, fails=True)]


def test_the_note_on_a_pass_gives_the_largest_deviation_and_the_reruns_that_lack_it():
    def jumping():
        return healthy().multiply("loss", 1.5, since=5, until=5).multiply("loss", 3, since=9, until=9)

    seen = evidence(jumping(), reruns=[rerun(Purpose.CONFIRMING, x) for x in (jumping(), jumping(), healthy())])
    (note,) = (x.text for x in notes_on(Case(name="x"), seen) if x.kind == "chance")
    assert note.startswith(f"At step 9, the loss used {seen.comparison.band_used:,.0%} of its band")
    assert "1 of 3 did not" in note


@pytest.mark.parametrize(("distance", "way", "fails"), [(0.013, 1, True), (0.012, 1, False), (0.3, -1, False)])
def test_confirming_reruns_must_go_half_as_far_the_same_way(distance, way, fails):
    reruns = [rerun(Purpose.CONFIRMING, healthy().turn("gradient", distance, way=way))]
    assert causes(healthy().turn("gradient", 0.3), reruns=reruns) == (["gradient-direction", "curve"] if fails else [])


def test_after_skipped_steps_the_replay_gives_the_directions():
    def skipping():
        return healthy("fp16", skipped=(1, 2, 3, 4))

    replay = [rerun(Purpose.REPLAY, skipping().turn("gradient", 1.0))]
    assert direction_findings(skipping().turn("gradient", 1.0), reruns=replay) == []
    assert direction_findings(skipping(), reruns=replay) == [("gradient-direction", 5, "head.bias", "failure")]


def test_an_intended_direction_excuses_its_echoes_and_nothing_else():
    both = healthy().turn("gradient", 0.3).turn("update", 0.5)
    assert causes(both, intended=["gradient-direction"]) == []
    assert causes(both, intended=["update-direction"])[0] == "gradient-direction"
    assert causes(healthy().turn("update", 0.5).turn("gradient", 0.3, since=2), intended=["update-direction"]) == []
    assert causes(both.multiply("updates", 2), intended=["gradient-direction"])[0] == "update-scale"


@pytest.mark.parametrize(("share", "judged"), [(0.9e-4, False), (1.1e-4, True)])
def test_what_is_left_of_a_cancellation_has_no_direction(share, judged):
    def run():
        return healthy().multiply("gradients", share * 3**0.5, only=HEAD)

    assert bool(direction_findings(run().turn("gradient", 1.4, only=HEAD), reference=run())) == judged


def test_a_baseline_without_directions_does_not_check_them():
    assert direction_findings(
        healthy().turn("gradient", 1), baseline=store.loads(store.dumps(replace(baseline(), early={})))
    ) == [("directions", "not checked")]


def test_twins_that_point_anywhere_check_nothing():
    assert direction_findings(healthy(), baseline=baseline(spread=0.28)) == []
    expected = [("gradient-direction", "not checked"), ("update-direction", "not checked")]
    assert direction_findings(healthy(), baseline=baseline(spread=0.29)) == expected


def test_directions_are_stored_on_one_line_each():
    stored = baseline()
    text = store.dumps(stored)
    assert store.loads(text).early == stored.early
    (line,) = (x for x in text.splitlines() if '"gradient turn:head.bias"' in x)
    assert ('"steps":[1,2,3]' in line, '"spreads"' in line, "null" in line) == (True, True, False)


def test_a_refresh_says_that_the_references_directions_changed():
    (remark,) = Change(baseline(), baseline(healthy().turn("gradient", 0.3, only=HEAD))).remarks
    assert "step 1" in remark and "gradient direction of head.weight" in remark
    (remark,) = Change(replace(baseline(), early={}), baseline()).remarks
    assert "no more than rounding" in remark
