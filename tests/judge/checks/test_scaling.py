from dataclasses import replace

import pytest
from made_up import evidence, headroom, healthy, origin, rerun, summary, the_finding

from convcheck.judge.checks.nonfinite import check_skipped_steps
from convcheck.judge.checks.scaling import check_scale_rule
from convcheck.judge.evidence import Purpose

RULE_AT_6 = [("scale-rule", 6, None, "failure")]


def checked(run, *probes):
    seen = evidence(run, reruns=[rerun(Purpose.PROBES, healthy().with_probes(*probes))])
    return [*check_skipped_steps(seen), *check_scale_rule(seen)]


def said(run, *probes):
    return summary(checked(run, *probes))


def skipping(skipped, steps=20):
    return healthy("fp16", steps, skipped)


def rescaled(run, factor, since=6):
    for record in run.since(since):
        record.scale *= factor
    return run


def hand_written(run, scale=None):
    for record in run.records:
        record.scale, record.scaler = scale or record.scale, None
    return run


@pytest.mark.parametrize("run", [healthy(), healthy("bf16"), healthy("fp16"), skipping([1, 2, 9])])
def test_healthy(run):
    assert said(run) == []


def test_a_quarter_of_the_steps_must_be_left_once_the_scale_has_settled():
    assert said(skipping(range(1, 16))) == []
    assert said(skipping(range(1, 17))) == [("scale-collapse", 1, None, "failure")]


def test_eight_skips_in_a_row_are_a_collapse():
    assert said(skipping(range(5, 12), steps=50)) == []
    assert said(skipping(range(5, 13), steps=50)) == [("scale-collapse", 5, None, "failure")]


@pytest.mark.parametrize(("steps", "spare"), [(15, 4), (50, 10)])
def test_odd_batches_explain_four_later_skips_or_a_fifth_of_the_steps(steps, spare):
    odd = range(3, steps, 2)
    assert said(skipping(odd[:spare], steps)) == []
    assert said(skipping(odd[: spare + 1], steps)) == [("scale-collapse", 3, None, "failure")]


def test_each_growth_of_the_scale_excuses_a_skip():
    run = hand_written(skipping([3, 5, 7, 9, 11]))
    assert said(run) == [("scale-collapse", 3, None, "failure")]
    assert said(rescaled(run, 2, since=15)) == []


@pytest.mark.parametrize(("phase", "cause"), [("forward", "non-finite"), ("backward", "scale-collapse")])
def test_a_collapse_names_its_origin(phase, cause):
    probes = origin(7, phase=phase), headroom(7, overflows=True, highest=None)
    assert said(skipping(range(7, 21)), *probes) == [(cause, 7, "head", "failure")]
    assert the_finding(checked(skipping(range(7, 21)), *probes)).source == "train.py:12"


def test_a_scale_that_starts_far_too_high():
    run, probe = skipping(range(1, 18)), headroom(1, overflows=True, lowest=-21, highest=-17)
    assert said(run, probe) == [("skipped-steps", 1, None, "failure")]
    remedy = the_finding(checked(run, probe)).remedy
    assert remedy == "Scales from 2^-11 to 2^-7 are safe here. Use a loss scale of 2^-9 to start from."


def test_a_scale_that_never_falls():
    run, probe = hand_written(skipping(range(1, 21)), 1024.0), headroom(1, overflows=True, lowest=None, highest=-2)
    assert said(run) == [("skipped-steps", 1, None, "failure")]
    assert said(run, probe) == [("scale-overflow", 1, None, "failure")]
    assert (
        the_finding(checked(run, probe)).remedy == "Scales up to 256 are safe here. Use a loss scale of 64, or dynamic."
    )


@pytest.mark.parametrize(("factor", "expected"), [(1 + 0.9e-5, []), (1 + 1.1e-5, RULE_AT_6), (0.5, RULE_AT_6)])
def test_the_scale_stays_after_a_clean_step(factor, expected):
    assert said(rescaled(healthy("fp16"), factor)) == expected


def test_the_scale_backs_off_after_a_skip():
    run = rescaled(skipping([5]), 2)
    assert said(run) == RULE_AT_6
    assert the_finding(checked(run)).expected == "512"


def test_the_scale_grows_after_its_interval():
    run = healthy("fp16", steps=8)
    for record in run.records:
        record.scaler = replace(record.scaler, interval=5, clean_steps=(record.step - 1) % 5)
    assert said(run) == RULE_AT_6
    assert said(rescaled(run, 2)) == []


@pytest.mark.parametrize(("scale", "expected"), [(1.9e-37, []), (2.1e-37, RULE_AT_6)])
def test_a_scale_at_the_end_of_fp32_cannot_back_off(scale, expected):
    run = skipping([5])
    for record in run.records:
        record.scale = scale
    assert said(run) == expected


def test_a_program_may_hold_the_scale():
    run = skipping([5])
    for record in run.records:
        record.scale, record.scaler.clean_steps = 1024.0, 0
    assert said(run) == []


def test_a_scaler_that_forgets_its_count():
    run = healthy("fp16")
    run.at(6).scaler.clean_steps = 0
    assert said(run) == RULE_AT_6
    assert the_finding(checked(run)).expected == "5"


@pytest.mark.parametrize(
    ("skipped", "factor", "expected"), [([], 2, []), ([], 0.5, RULE_AT_6), ([5], 2, []), ([5], 4, RULE_AT_6)]
)
def test_a_hand_written_scale_falls_only_on_a_skip_and_never_grows_on_one(skipped, factor, expected):
    assert said(rescaled(hand_written(skipping(skipped)), factor)) == expected


def test_fp16_with_no_scale_in_sight():
    assert summary(check_scale_rule(evidence(healthy(), precision="fp16"))) == [("scale-rule", "not checked")]


def with_second_optimizer(run):
    run.records = [x for first in run.records for x in (first, replace(first, optimizer=1, backwards=0))]
    return run


def test_either_optimizers_overflow_lowers_a_shared_scale():
    run = with_second_optimizer(skipping([5]))
    run.at(5).skipped = False
    assert said(run) == []


def test_optimizers_with_scalers_of_their_own_are_not_checked():
    run = with_second_optimizer(healthy("fp16"))
    run.records[1].scale = 8.0
    assert said(run) == [("scale-rule", "not checked")]
