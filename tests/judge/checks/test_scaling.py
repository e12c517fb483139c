from dataclasses import replace

import pytest
from made_up import evidence, headroom, healthy, healthy_ranks, summary, the_finding

from convcheck.judge.checks.scaling import check_scale_rule, check_underflow
from convcheck.trace.events import BY_HAND, Unprobed


def judge_underflow(run):
    return summary(check_underflow(evidence(run)))


def losing(lost, rounding=0.001, step=1, **fields):
    return headroom(step, {"first.weight": (0.0, 0.001), "head.bias": (lost, rounding)}, **fields)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_healthy_gradients_do_not_underflow(precision):
    assert judge_underflow(healthy(precision)) == []


@pytest.mark.parametrize(("rounding", "inside", "outside"), [(0.001, 0.0099, 0.0101), (0.02, 0.079, 0.081)])
def test_a_gradient_may_lose_one_percent_or_four_times_its_rounding(rounding, inside, outside):
    assert judge_underflow(healthy("fp16").with_probes(losing(inside, rounding))) == []
    assert judge_underflow(healthy("fp16").with_probes(losing(outside, rounding))) == [
        ("gradient-underflow", 1, "head.bias", "failure")
    ]


def test_the_finding_names_the_worst_tensor_and_the_safe_scales():
    probe = headroom(1, {"first.bias": (0.02, 0.002), "head.bias": (0.029, 0.002)}, lowest=2, highest=6)
    finding = the_finding(check_underflow(evidence(healthy("fp16").with_probes(probe))))
    assert finding.where == "head.bias"
    assert all(x in finding.seen for x in ("2.9%", "scale 1024", "1 more tensor"))
    assert all(x in finding.remedy for x in ("2^12 to 2^16", "2^14"))
    assert finding.expected == "0.2%"


@pytest.mark.parametrize(("lost", "severity"), [(0.049, "suspect"), (0.051, "failure")])
def test_at_a_later_step_it_takes_five_percent(lost, severity):
    run = healthy("fp16").with_probes(headroom(1), losing(lost, step=20))
    assert judge_underflow(run) == [("gradient-underflow", 20, "head.bias", severity)]


@pytest.mark.parametrize(("share", "severity"), [(0.099, "suspect"), (0.101, "failure")])
def test_a_run_that_has_converged_may_lose_more(share, severity):
    run = healthy("fp16").with_probes(headroom(1), losing(0.5, step=20))
    run.at(20).loss = share * run.at(1).loss
    assert judge_underflow(run) == [("gradient-underflow", 20, "head.bias", severity)]


def test_the_first_probe_that_does_not_overflow_is_the_strict_one():
    run = healthy("fp16", skipped=[1]).with_probes(losing(0.5, overflows=True), losing(0.02, step=2))
    assert judge_underflow(run) == [("gradient-underflow", 2, "head.bias", "failure")]


def test_any_rank_counts():
    ranks = healthy_ranks(precision="fp16")
    ranks[1].with_probes(losing(0.02))
    assert summary(check_underflow(evidence(*ranks))) == [("gradient-underflow", 1, "head.bias", "failure")]


def test_a_probe_is_due_only_where_fp16_ran():
    assert judge_underflow(healthy("fp16").with_probes(headroom(overflows=True))) == [("gradient-underflow", "due")]
    assert summary(check_underflow(evidence(healthy(), precision="fp16"))) == [("gradient-underflow", "not checked")]


@pytest.mark.parametrize(("rerun", "expected"), [(False, [("gradient-underflow", "due")]), (True, [])])
def test_a_probe_that_broke_is_due_unless_a_rerun_takes_it_over(rerun, expected):
    assert (
        judge_underflow(healthy("fp16").with_probes(Unprobed(probe="headroom", step=20, reason="why", rerun=rerun)))
        == expected
    )


RULE_AT_6 = [("scale-rule", 6, None, "failure")]


def judge_scaler(run):
    return summary(check_scale_rule(evidence(run)))


def skipping(skipped, steps=20):
    return healthy("fp16", steps, skipped)


def rescaled(run, factor, since=6):
    for record in run.since(since):
        record.scale *= factor
    return run


def hand_written(run):
    for record in run.records:
        record.scaler = None
    return run


@pytest.mark.parametrize("run", [healthy(), healthy("bf16"), healthy("fp16"), skipping([1, 2, 9])])
def test_a_healthy_scaler_follows_its_rule(run):
    assert judge_scaler(run) == []


@pytest.mark.parametrize(("factor", "expected"), [(1 + 0.9e-5, []), (1 + 1.1e-5, RULE_AT_6), (0.5, RULE_AT_6)])
def test_the_scale_stays_after_a_clean_step(factor, expected):
    assert judge_scaler(rescaled(healthy("fp16"), factor)) == expected


def test_the_scale_backs_off_after_a_skip():
    run = rescaled(skipping([5]), 2)
    assert judge_scaler(run) == RULE_AT_6
    assert the_finding(check_scale_rule(evidence(run))).expected == "512"


def test_the_scale_grows_after_its_interval():
    run = healthy("fp16", steps=8)
    for record in run.records:
        record.scaler = replace(record.scaler, interval=5, clean_steps=(record.step - 1) % 5)
    assert judge_scaler(run) == RULE_AT_6
    assert judge_scaler(rescaled(run, 2)) == []


@pytest.mark.parametrize(("scale", "expected"), [(1.9e-37, []), (2.1e-37, RULE_AT_6)])
def test_a_scale_at_the_end_of_fp32_cannot_back_off(scale, expected):
    run = skipping([5])
    for record in run.records:
        record.scale = scale
    assert judge_scaler(run) == expected


def test_a_program_may_hold_the_scale():
    run = skipping([5])
    for record in run.records:
        record.scale, record.scaler.clean_steps = 1024.0, 0
    assert judge_scaler(run) == []


def test_a_scaler_that_forgets_its_count():
    run = healthy("fp16")
    run.at(6).scaler.clean_steps = 0
    assert judge_scaler(run) == RULE_AT_6
    assert the_finding(check_scale_rule(evidence(run))).expected == "5"


@pytest.mark.parametrize(
    ("skipped", "factor", "expected"), [([], 2, []), ([], 0.5, RULE_AT_6), ([5], 2, []), ([5], 4, RULE_AT_6)]
)
def test_a_hand_written_scale_falls_only_on_a_skip_and_never_grows_on_one(skipped, factor, expected):
    assert judge_scaler(rescaled(hand_written(skipping(skipped)), factor)) == expected


def test_fp16_with_no_scale_in_sight():
    assert summary(check_scale_rule(evidence(healthy(), precision="fp16"))) == [("scale-rule", "not checked")]


def with_second_optimizer(run):
    run.records = [x for first in run.records for x in (first, replace(first, optimizer=1, backwards=0))]
    return run


def test_either_optimizers_overflow_lowers_a_shared_scale():
    run = with_second_optimizer(skipping([5]))
    run.at(5).skipped = False
    assert judge_scaler(run) == []


def test_optimizers_with_scalers_of_their_own_are_not_checked():
    run = with_second_optimizer(healthy("fp16"))
    run.records[1].scale = 8.0
    assert judge_scaler(run) == [("scale-rule", "not checked")]


@pytest.mark.parametrize(("optimizer", "failures"), [(BY_HAND, 0), ("SGD", 1)])
def test_a_program_with_no_optimizer_may_grow_a_gradscalers_scale_itself(optimizer, failures):
    run = healthy("fp16")
    run.models[0].optimizer_class = optimizer
    for record in run.since(5):
        record.scale *= 2
    assert len(summary(check_scale_rule(evidence(run)))) == failures
