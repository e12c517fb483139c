import math

import pytest
from made_up import evidence, healthy, rerun, summary, the_finding
from made_up_shadows import deviation

from convcheck.judge.checks.nonfinite import check_blow_up, check_fp32_stability
from convcheck.judge.evidence import Purpose
from convcheck.trace.events import Clip

UNSTABLE = [("recipe-unstable", 6, None, "failure")]


def climbing(peak, end):
    """Its loss is `peak` times its first at step 6, and `end` times it at the last step."""
    run = healthy()
    run.at(6).loss, run.at(20).loss = peak * run.at(1).loss, end * run.at(1).loss
    return run


def checked(run, in_fp32):
    return list(check_fp32_stability(evidence(run, reruns=[rerun(Purpose.FP32, in_fp32)])))


def test_healthy():
    assert summary(check_fp32_stability(evidence(healthy()))) == summary(check_blow_up(evidence(healthy()))) == []


def test_a_case_that_is_stable_in_fp32_has_a_sound_recipe():
    assert summary(checked(climbing(20, 20), healthy())) == []


@pytest.mark.parametrize(
    ("peak", "end", "diverges"), [(9.9, 5, False), (10.1, 5, True), (20, 1.9, False), (20, 2.1, True)]
)
def test_a_loss_diverges_if_it_climbs_tenfold_and_does_not_come_back(peak, end, diverges):
    run = climbing(peak, end)
    assert summary(checked(run, run)) == (UNSTABLE if diverges else [])
    assert summary(check_blow_up(evidence(run))) == ([("curve", 6, None, "failure")] if diverges else [])


@pytest.mark.parametrize(("error", "step", "expected"), [(0.11, 6, []), (0.09, 6, UNSTABLE), (0.11, 7, UNSTABLE)])
def test_precision_is_not_cleared_where_a_line_lost_it_before(error, step, expected):
    run = climbing(20, 20)
    run.probes.append(deviation(error, step=step))
    assert summary(checked(run, run)) == expected


def test_a_loss_may_climb_where_the_references_does():
    assert summary(check_blow_up(evidence(climbing(20, 20), reference=climbing(20, 20)))) == []


def with_nan():
    return healthy().multiply("loss", math.nan, since=6)


def test_a_nan_under_the_references_recipe_is_an_operators_fault():
    assert summary(checked(with_nan(), with_nan())) == []


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("groups", [{"lr": 3.0}], "is 3, and 0.01 in the reference"), ("clips", [Clip(kind="value", limit=9)], "clipped")],
)
def test_a_nan_under_another_recipe_names_the_difference(field, value, words):
    run = with_nan()
    setattr(run.at(1), field, value)
    assert summary(checked(run, run)) == UNSTABLE
    assert words in the_finding(checked(run, run)).seen
