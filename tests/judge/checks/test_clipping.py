import math
from dataclasses import replace

import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.clipping import check_clipping
from convcheck.trace.events import Call, Clip

DIFFERS = [("clipping", 1, None, "failure")]
SCALED = [("clip-before-unscale", 1, None, "failure")]


def clipped(run, since=1, **fields):
    for record in run.since(since):
        record.clips = [Clip(**{"kind": "2-norm", "limit": 2.0, "norm": 1.0, **fields})]
    return run


def checked(run):
    return list(check_clipping(evidence(run, reference=clipped(healthy()))))


def hand_scaled(scale, norm):
    run = clipped(healthy("fp16"), norm=norm)
    for record in run.records:
        record.scale, record.scaler = scale, None
    return run


@pytest.mark.parametrize(("limit", "verdicts"), [(2.0, []), (2.00004, []), (2.0001, DIFFERS)])
def test_limits_are_compared_to_five_digits(limit, verdicts):
    assert summary(checked(clipped(healthy("fp16"), limit=limit))) == verdicts


def test_another_kind_of_clipping():
    assert summary(checked(clipped(healthy(), kind="value"))) == DIFFERS


def test_no_clipping_where_the_reference_has_it():
    finding = the_finding(checked(healthy()))
    assert (finding.cause, finding.expected) == ("clipping", "to a 2-norm of 2")


@pytest.mark.parametrize(("largest", "verdicts"), [(1.97, DIFFERS), (1.99, []), (2.01, []), (2.03, DIFFERS)])
def test_clipping_by_hand_shows_in_a_norm_that_stops_at_the_limit(largest, verdicts):
    by_hand = healthy().multiply("gradients", largest, since=4, until=6)
    assert summary(checked(by_hand)) == verdicts
    assert summary(check_clipping(evidence(clipped(healthy()), reference=by_hand))) == verdicts


def test_the_first_step_that_differs_is_named():
    assert summary(checked(clipped(clipped(healthy()), since=6, limit=1.0))) == [("clipping", 6, None, "failure")]


def test_steps_that_overflow_say_nothing():
    run = clipped(healthy("fp16", skipped=[1]))
    run.at(1).clips = []
    run.at(2).clips = [Clip(kind="2-norm", limit=9.0, norm=math.inf)]
    assert summary(checked(run)) == []


def test_clipping_before_unscale():
    verdicts = checked(clipped(healthy("fp16"), scaled=True, norm=1024.0))
    assert summary(verdicts) == SCALED
    assert "1024 times too large" in the_finding(verdicts).seen


@pytest.mark.parametrize(("norm", "verdicts"), [(31, []), (33, SCALED), (None, SCALED)])
def test_gradients_that_were_unscaled_without_the_scaler_show_it_in_their_norm(norm, verdicts):
    assert summary(checked(clipped(healthy("fp16"), scaled=True, norm=norm))) == verdicts


@pytest.mark.parametrize("fault", [{"scaled": True, "norm": 1024.0}, {"limit": 9.0}])
def test_of_several_calls_the_faulty_one_is_named_with_its_caller(fault):
    run = clipped(healthy("fp16"), call=Call(source="train.py:5"))
    call = Call(source="site-packages/lib.py:7", caller="train.py:6")
    run.at(1).clips.append(replace(run.at(1).clips[0], call=call, **fault))
    finding = the_finding(checked(run))
    assert finding.source == call.source and call.caller in finding.seen
    assert finding.message == f"{finding.seen}\n{finding.remedy}"


def test_two_faulty_calls_are_each_reported_once():
    run = clipped(healthy(), limit=9.0, call=Call(source="train.py:5"))
    clipped(run, since=6, limit=7.0, call=Call(source="train.py:8"))
    assert [(x.step, x.source) for x in checked(run)] == [(1, "train.py:5"), (6, "train.py:8")]


def test_a_limit_that_is_scaled_with_the_gradients_passes():
    assert summary(checked(clipped(healthy("fp16"), scaled=True, limit=2.0 * 1024))) == []


@pytest.mark.parametrize(("norm", "verdicts"), [(1, []), (63, []), (65, SCALED), (4090, SCALED), (4100, [])])
def test_a_hand_written_scale_shows_in_a_norm_near_it(norm, verdicts):
    assert summary(checked(hand_scaled(512.0, norm))) == verdicts


@pytest.mark.parametrize(("scale", "verdicts"), [(7.9, []), (8.0, SCALED)])
def test_a_small_hand_written_scale_cannot_be_told(scale, verdicts):
    assert summary(checked(hand_scaled(scale, scale))) == verdicts


@pytest.mark.parametrize(("factor", "verdicts"), [(31, SCALED), (33, [])])
def test_tensors_that_were_never_unscaled_are_not_clippings_fault(factor, verdicts):
    run = hand_scaled(1024.0, 1024).multiply("gradients", factor, only=["head.weight", "head.bias"])
    assert summary(checked(run)) == verdicts


@pytest.mark.parametrize(("factor", "verdicts"), [(57, SCALED), (58, [])])
def test_a_tensor_at_the_far_end_counts_for_less(factor, verdicts):
    assert summary(checked(hand_scaled(1024.0, 1024).multiply("gradients", factor, only=["head.bias"]))) == verdicts
