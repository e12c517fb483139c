import math

import pytest
from made_up import RUNNING_MEAN, evidence, headroom, healthy, healthy_ranks, origin, rerun, summary, the_finding

from convcheck.judge.checks.nonfinite import check_non_finite
from convcheck.judge.evidence import Purpose
from convcheck.trace.events import Unprobed


def checked(run, *probes, reruns=(), **options):
    traced = rerun(Purpose.PROBES, healthy().with_probes(*probes))
    return list(check_non_finite(evidence(run, reruns=[traced, *reruns], **options)))


def with_inf(part, run=None, only=None):
    return (run or healthy("fp16")).multiply(part, math.inf, since=7, until=7, only=only)


def forward_overflows(*steps):
    run = healthy("fp16", skipped=steps)
    for step in steps:
        run.at(step).loss = math.inf
    return run


def test_overflows_that_the_scaler_absorbs_pass():
    assert summary(checked(healthy("fp16", skipped=[1, 2, 9]))) == []


@pytest.mark.parametrize(("part", "where"), [("loss", None), ("gradients", "head.bias"), ("updates", "first.weight")])
def test_an_applied_step_must_be_finite(part, where):
    assert summary(checked(with_inf(part, healthy()))) == [("non-finite", 7, where, "failure")]


def test_any_rank_counts():
    ranks = healthy_ranks()
    ranks[1].at(7).loss = math.nan
    assert summary(check_non_finite(evidence(*ranks))) == [("non-finite", 7, None, "failure")]


def test_the_traced_operator_gives_the_place_and_the_line():
    finding = the_finding(checked(with_inf("loss"), origin(7)))
    assert (finding.where, finding.source) == ("head", "train.py:12")
    assert "aten.exp in head first made inf (float16) from finite inputs, in the forward of step 7" in finding.seen


def test_the_rank_that_made_the_value_goes_before_one_that_inherited_it():
    ranks = healthy_ranks()
    ranks[0].with_probes(origin(7, module="first", from_finite=False))
    ranks[1].with_probes(origin(7))
    finding = the_finding(check_non_finite(evidence(with_inf("loss"), reruns=[rerun(Purpose.PROBES, *ranks)])))
    assert (finding.where, "on rank 1" in finding.seen) == ("head", True)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({}, "beyond the format's range"),
        ({"overflow": False}, "outside its domain"),
        ({"from_finite": False}, "inputs and constants"),
        ({"phase": "optimizer"}, "master weights"),
        ({"phase": "optimizer", "dtype": "float32"}, "optimizer's state"),
        ({"phase": "optimizer", "from_finite": False}, "optimizer's state"),
    ],
)
def test_the_remedy_follows_the_origin(fields, remedy):
    assert remedy in the_finding(checked(with_inf("loss"), origin(7, **fields))).remedy


@pytest.mark.parametrize(
    ("in_fp32", "words"), [(healthy(), "stays finite."), (with_inf("loss", healthy()), "fails in fp32 too.")]
)
def test_it_says_what_fp32_does(in_fp32, words):
    assert the_finding(checked(with_inf("loss"), reruns=[rerun(Purpose.FP32, in_fp32)])).seen.endswith(words)


@pytest.mark.parametrize(("steps", "severity"), [((4, 9), "warning"), ((4, 9, 15), "failure")])
def test_two_forward_overflows_on_skipped_steps_are_only_a_warning(steps, severity):
    assert summary(checked(forward_overflows(*steps), origin(4))) == [("non-finite", 4, "head", severity)]


def test_one_skipped_nan_fails_if_it_was_no_overflow():
    assert summary(checked(forward_overflows(4), origin(4, overflow=False))) == [("non-finite", 4, "head", "failure")]


@pytest.mark.parametrize(
    ("probes", "cause", "where"),
    [
        ([headroom(7, overflows=True, highest=-1)], "scale-overflow", "head.bias"),
        ([headroom(7, overflows=True, highest=None), origin(7, phase="backward")], "non-finite", "head"),
        ([origin(7, phase="backward")], "scale-overflow", "head.bias"),
        ([origin(7, phase="backward", overflow=False)], "non-finite", "head"),
    ],
)
def test_the_scale_is_to_blame_only_if_a_lower_one_cures_it(probes, cause, where):
    assert summary(checked(with_inf("gradients"), *probes)) == [(cause, 7, where, "failure")]


@pytest.mark.parametrize(("scale", "cause"), [(1.0, "non-finite"), (2.0, "scale-overflow")])
def test_a_scale_of_one_is_never_to_blame(scale, cause):
    run = with_inf("gradients")
    run.at(7).scale = scale
    assert the_finding(checked(run, origin(7, phase="backward"))).cause == cause


def test_a_skipped_step_that_poisons_running_statistics():
    said = checked(with_inf("buffers", healthy("fp16", skipped=[7], batch_norm=True)))
    assert summary(said) == [("buffers", 7, RUNNING_MEAN, "failure")]
    assert "its forward had already written there" in the_finding(said).seen


def test_a_buffer_that_is_inf_in_the_reference_too_passes():
    run = with_inf("buffers", healthy(batch_norm=True))
    assert summary(checked(run, reference=run)) == []


@pytest.mark.parametrize(("logged", "step"), [(10, 10), (0, None)])
def test_a_metric_that_is_not_finite(logged, step):
    run = healthy()
    run.metrics["held_out_loss"][logged] = math.nan
    assert summary(checked(run)) == [("non-finite", step, "held_out_loss", "failure")]


def test_a_tracer_that_could_not_run_is_due():
    broken = Unprobed(probe="origin", step=7, reason="it raised", rerun=False)
    assert summary(checked(with_inf("loss"), broken))[0] == ("origin of the inf or NaN", "due")
