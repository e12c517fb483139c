from dataclasses import replace

import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.optimizer import check_optimizer_steps, check_settings
from convcheck.trace.events import FORCED_AMP, Call, OptimizerState

FALLING = [0.01 * (1 - done / 100) for done in range(20)]


def with_setting(key, values, **options):
    run = healthy(**options)
    for record, value in zip(run.records, values, strict=False):
        record.groups[0][key] = value
    return run


def setting_findings(run, **options):
    return summary(check_settings(evidence(run, **options)))


def scheduled(rates, skipped=(), **options):
    return setting_findings(
        with_setting("lr", rates, skipped=skipped), reference=with_setting("lr", FALLING), **options
    )


def test_the_references_schedule_passes():
    assert scheduled(FALLING) == []


@pytest.mark.parametrize(
    ("factor", "expected"), [(1 + 0.9e-5, []), (1 + 1.1e-5, [("schedule", 1, "first.weight", "failure")])]
)
def test_a_rate_may_be_rounded_to_fp32(factor, expected):
    assert scheduled([rate * factor for rate in FALLING]) == expected


@pytest.mark.parametrize(("rate", "expected"), [(0.9e-15, []), (1.1e-15, [("schedule", 1, "first.weight", "failure")])])
def test_a_rate_may_be_a_rounding_error_away_from_zero(rate, expected):
    assert setting_findings(with_setting("lr", [rate]), reference=with_setting("lr", [0.0])) == expected


def test_a_schedule_may_wait_on_a_skipped_step():
    assert scheduled(FALLING[:5] + FALLING[4:], skipped=[5]) == []


def test_a_schedule_that_advances_on_a_skipped_step_is_a_warning():
    assert scheduled(FALLING, skipped=[5]) == [("schedule", 6, None, "warning")]


def test_a_schedule_need_not_wait_on_a_step_that_convchecks_own_scaler_skipped():
    run, reference = with_setting("lr", FALLING, precision="fp16", skipped=[5]), with_setting("lr", FALLING)
    run.records[-1].notes[FORCED_AMP] = "fp16"
    assert setting_findings(run, reference=reference) == [("schedule", 6, None, "warning")]
    for record in run.records:
        record.scaler = None  # the program has no scaler
    assert setting_findings(run, reference=reference) == []


def test_a_rate_that_never_changes_again():
    assert scheduled([0.01] * 20) == [("stale-scheduler", 2, "first.weight", "failure")]
    assert scheduled([0.01] * 20, intended=["schedule"]) == [("schedule", 2, "first.weight", "failure")]


def test_it_takes_three_equal_rates_to_be_stuck():
    assert scheduled(FALLING[:19] + FALLING[18:19]) == [("schedule", 20, "first.weight", "failure")]
    assert scheduled(FALLING[:18] + FALLING[17:18] * 2) == [("stale-scheduler", 19, "first.weight", "failure")]


def test_another_constant_rate_is_not_stuck():
    run = with_setting("lr", [0.02] * 20)
    assert setting_findings(run) == [("schedule", 1, "first.weight", "failure")]
    assert the_finding(check_settings(evidence(run))).expected == "0.01"


@pytest.mark.parametrize(("key", "value"), [("weight_decay", 0.0), ("betas", [0.9, 0.99]), ("betas", 0.9)])
def test_another_setting(key, value):
    assert setting_findings(with_setting(key, [value])) == [("settings", 1, "first.weight", "failure")]


def test_a_setting_that_only_one_side_has_is_no_difference():
    assert setting_findings(with_setting("fused", [True] * 20)) == []


@pytest.mark.parametrize(("rate", "expected"), [(0.01, []), (0.02, [("schedule", 1, "head.bias", "failure")])])
def test_groups_are_paired_through_their_tensors(rate, expected):
    run = healthy()
    run.tensor("head.bias").group = 1
    for record in run.records:
        record.groups.append(record.groups[0] | {"lr": rate})
    assert setting_findings(run) == expected


def test_another_optimizer_class_is_a_suspect():
    run = healthy()
    run.models[0].optimizer_class = "Adam"
    assert setting_findings(run) == [("settings", 1, None, "suspect")]


def with_option(value):
    run = healthy()
    for record in run.records:
        record.groups[0]["rule"] = value
    return run


@pytest.mark.parametrize(("ours", "theirs"), [("rms", None), (None, "rms"), ("rms", "original"), (None, 1.0)])
def test_a_string_or_none_is_a_suspect(ours, theirs):
    verdicts = list(check_settings(evidence(with_option(ours), reference=with_option(theirs))))
    assert summary(verdicts) == [("settings", 1, "first.weight", "suspect")]
    assert the_finding(verdicts).expected == (f"{theirs:g}" if isinstance(theirs, float) else repr(theirs))


@pytest.mark.parametrize(("ours", "theirs"), [("rms", "rms"), (None, None), (None, False)])
def test_the_same_choice_is_no_finding(ours, theirs):
    assert list(check_settings(evidence(with_option(ours), reference=with_option(theirs)))) == []


def step_findings(run, **options):
    return summary(check_optimizer_steps(evidence(run, **options)))


def reset_at(step, run=None):
    run = run or healthy()
    for count, record in enumerate(run.since(step)):
        record.state = OptimizerState(tensors=4, sizes={"step": count, "exp_avg": 0.1})
    run.at(step).state = OptimizerState(tensors=0)
    return run


def from_a_checkpoint():
    run = healthy()
    for record in run.records:
        record.state = OptimizerState(tensors=4, sizes={"step": 500 + record.step, "exp_avg": 0.1})
    return run


def test_state_that_is_kept_passes():
    assert step_findings(healthy()) == step_findings(healthy("fp16", skipped=(1, 2, 9))) == []


@pytest.mark.parametrize("step", [2, 12])
def test_state_that_is_lost_in_mid_run(step):
    assert step_findings(reset_at(step)) == [("resume", step, None, "failure")]
    assert "has lost its state (step, exp_avg)" in the_finding(check_optimizer_steps(evidence(reset_at(step)))).seen


def test_state_that_a_checkpoint_did_not_bring():
    finding = the_finding(check_optimizer_steps(evidence(healthy(), reference=from_a_checkpoint())))
    assert (finding.cause, finding.step) == ("resume", 1)
    assert "no state (step, exp_avg)" in finding.seen


def test_state_that_only_some_tensors_lose():
    run = healthy()
    run.at(7).state.tensors = 3
    assert step_findings(run) == [("resume", 7, None, "failure")]


def test_a_reset_within_a_step_shows_in_the_next_steps_count():
    run = reset_at(12)
    run.at(12).state = healthy().at(12).state
    assert step_findings(run) == [("resume", 12, None, "failure")]


def test_state_that_is_zeroed_in_place_is_a_suspect():
    run = healthy()
    run.at(7).state.sizes["exp_avg"] = 0.0
    assert step_findings(run) == [("resume", 7, None, "silent suspect")]


def test_a_reset_that_the_reference_has_too_is_meant():
    assert step_findings(reset_at(12), reference=reset_at(12)) == []
    assert step_findings(reset_at(12, healthy("fp16", skipped=(1, 2))), reference=reset_at(12)) == []
    assert step_findings(reset_at(14, healthy("fp16", skipped=(1, 2))), reference=reset_at(12)) == []


def test_another_class_may_keep_its_state_elsewhere():
    run = reset_at(12)
    run.models[0].optimizer_class = "Wrapper"
    assert step_findings(run) == []


def with_backwards(*pattern):
    run = healthy()
    for record in run.records:
        record.backwards = pattern[(record.step - 1) % len(pattern)]
    return run


def test_two_steps_for_one_backward():
    assert step_findings(with_backwards(1, 0)) == [("update-scale", 2, None, "failure")]
    assert step_findings(with_backwards(1, 0), reference=with_backwards(1, 0)) == []
    assert step_findings(with_backwards(0)) == []


def test_a_new_optimizer_that_lacks_the_state_is_named_by_its_line():
    run = reset_at(12)
    run.models.append(replace(run.models[0], step=12, rebuilt=True, built=Call(source="train.py:30")))
    assert [x.source for x in check_optimizer_steps(evidence(run))] == ["train.py:30"]
