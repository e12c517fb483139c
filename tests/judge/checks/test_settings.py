import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.optimizer import check_settings

FALLING = [0.01 * (1 - done / 100) for done in range(20)]


def with_setting(key, values, **options):
    run = healthy(**options)
    for record, value in zip(run.records, values, strict=False):
        record.groups[0][key] = value
    return run


def said(run, **options):
    return summary(check_settings(evidence(run, **options)))


def scheduled(rates, skipped=(), **options):
    return said(with_setting("lr", rates, skipped=skipped), reference=with_setting("lr", FALLING), **options)


def test_healthy():
    assert scheduled(FALLING) == []


@pytest.mark.parametrize(
    ("factor", "expected"), [(1 + 0.9e-5, []), (1 + 1.1e-5, [("schedule", 1, "first.weight", "failure")])]
)
def test_a_rate_may_be_rounded_to_fp32(factor, expected):
    assert scheduled([rate * factor for rate in FALLING]) == expected


@pytest.mark.parametrize(("rate", "expected"), [(0.9e-15, []), (1.1e-15, [("schedule", 1, "first.weight", "failure")])])
def test_a_rate_may_be_a_rounding_error_away_from_zero(rate, expected):
    assert said(with_setting("lr", [rate]), reference=with_setting("lr", [0.0])) == expected


def test_a_schedule_may_wait_on_a_skipped_step():
    assert scheduled(FALLING[:5] + FALLING[4:], skipped=[5]) == []


def test_a_schedule_that_advances_on_a_skipped_step_is_a_warning():
    assert scheduled(FALLING, skipped=[5]) == [("schedule", 6, None, "warning")]


def test_a_rate_that_never_changes_again():
    assert scheduled([0.01] * 20) == [("stale-scheduler", 2, "first.weight", "failure")]
    assert scheduled([0.01] * 20, intended=["schedule"]) == [("schedule", 2, "first.weight", "failure")]


def test_it_takes_three_equal_rates_to_be_stuck():
    assert scheduled(FALLING[:19] + FALLING[18:19]) == [("schedule", 20, "first.weight", "failure")]
    assert scheduled(FALLING[:18] + FALLING[17:18] * 2) == [("stale-scheduler", 19, "first.weight", "failure")]


def test_another_constant_rate_is_not_stuck():
    run = with_setting("lr", [0.02] * 20)
    assert said(run) == [("schedule", 1, "first.weight", "failure")]
    assert the_finding(check_settings(evidence(run))).expected == "0.01"


@pytest.mark.parametrize(("key", "value"), [("weight_decay", 0.0), ("betas", [0.9, 0.99]), ("betas", 0.9)])
def test_another_setting(key, value):
    assert said(with_setting(key, [value])) == [("settings", 1, "first.weight", "failure")]


def test_a_setting_that_only_one_side_has_is_no_difference():
    assert said(with_setting("fused", [True] * 20)) == []


@pytest.mark.parametrize(("rate", "expected"), [(0.01, []), (0.02, [("schedule", 1, "head.bias", "failure")])])
def test_groups_are_paired_through_their_tensors(rate, expected):
    run = healthy()
    run.tensor("head.bias").group = 1
    for record in run.records:
        record.groups.append(record.groups[0] | {"lr": rate})
    assert said(run) == expected


def test_another_optimizer_class_is_a_suspect():
    run = healthy()
    run.models[0].optimizer_class = "Adam"
    assert said(run) == [("settings", 1, None, "suspect")]


def with_option(value):
    run = healthy()
    for record in run.records:
        record.groups[0]["rule"] = value
    return run


@pytest.mark.parametrize(("ours", "theirs"), [("rms", None), (None, "rms"), ("rms", "original"), (None, 1.0)])
def test_a_string_or_none_is_a_suspect(ours, theirs):
    verdicts = list(check_settings(evidence(with_option(ours), reference=with_option(theirs))))
    assert summary(verdicts) == [("settings", 1, "first.weight", "suspect")]
    assert the_finding(verdicts).seen.startswith(f"rule is {ours!r} for first.weight")


@pytest.mark.parametrize(("ours", "theirs"), [("rms", "rms"), (None, None), (None, False)])
def test_the_same_choice_is_no_finding(ours, theirs):
    assert list(check_settings(evidence(with_option(ours), reference=with_option(theirs)))) == []
