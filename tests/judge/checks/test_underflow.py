import pytest
from made_up import evidence, headroom, healthy, healthy_ranks, summary, the_finding

from convcheck.judge.checks.scaling import check_underflow
from convcheck.trace.events import Unprobed


def said(run):
    return summary(check_underflow(evidence(run)))


def losing(lost, rounding=0.001, step=1, **fields):
    return headroom(step, {"first.weight": (0.0, 0.001), "head.bias": (lost, rounding)}, **fields)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_healthy(precision):
    assert said(healthy(precision)) == []


@pytest.mark.parametrize(("rounding", "inside", "outside"), [(0.001, 0.0099, 0.0101), (0.02, 0.079, 0.081)])
def test_a_gradient_may_lose_one_percent_or_four_times_its_rounding(rounding, inside, outside):
    assert said(healthy("fp16").with_probes(losing(inside, rounding))) == []
    assert said(healthy("fp16").with_probes(losing(outside, rounding))) == [
        ("gradient-underflow", 1, "head.bias", "failure")
    ]


def test_the_finding_names_the_worst_tensor_and_the_safe_scales():
    probe = headroom(1, {"first.bias": (0.02, 0.002), "head.bias": (0.029, 0.002)}, lowest=2, highest=6)
    finding = the_finding(check_underflow(evidence(healthy("fp16").with_probes(probe))))
    assert finding.message == (
        "head.bias loses 2.9% of its gradient at loss scale 1024; rounding explains 0.2%. 1 more tensor is hit.\n"
        "Scales from 2^12 to 2^16 are safe here. Use a loss scale of 2^14, or dynamic."
    )
    assert finding.expected == "0.2%"


@pytest.mark.parametrize(("lost", "severity"), [(0.049, "suspect"), (0.051, "failure")])
def test_at_a_later_step_it_takes_five_percent(lost, severity):
    run = healthy("fp16").with_probes(headroom(1), losing(lost, step=20))
    assert said(run) == [("gradient-underflow", 20, "head.bias", severity)]


@pytest.mark.parametrize(("share", "severity"), [(0.099, "suspect"), (0.101, "failure")])
def test_a_run_that_has_converged_may_lose_more(share, severity):
    run = healthy("fp16").with_probes(headroom(1), losing(0.5, step=20))
    run.at(20).loss = share * run.at(1).loss
    assert said(run) == [("gradient-underflow", 20, "head.bias", severity)]


def test_the_first_probe_that_does_not_overflow_is_the_strict_one():
    run = healthy("fp16", skipped=[1]).with_probes(losing(0.5, overflows=True), losing(0.02, step=2))
    assert said(run) == [("gradient-underflow", 2, "head.bias", "failure")]


def test_any_rank_counts():
    ranks = healthy_ranks(precision="fp16")
    ranks[1].with_probes(losing(0.02))
    assert summary(check_underflow(evidence(*ranks))) == [("gradient-underflow", 1, "head.bias", "failure")]


def test_a_probe_is_due_only_where_fp16_ran():
    assert said(healthy("fp16").with_probes(headroom(overflows=True))) == [("gradient-underflow", "due")]
    assert summary(check_underflow(evidence(healthy(), precision="fp16"))) == [("gradient-underflow", "not checked")]


@pytest.mark.parametrize(("rerun", "expected"), [(False, [("gradient-underflow", "due")]), (True, [])])
def test_a_probe_that_broke_is_due_unless_a_rerun_takes_it_over(rerun, expected):
    assert said(healthy("fp16").with_probes(Unprobed(probe="headroom", step=20, reason="why", rerun=rerun))) == expected
