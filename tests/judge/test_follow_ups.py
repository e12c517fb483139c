import math
from types import SimpleNamespace

import pytest
from made_up import away, evidence, healthy, rerun

from convcheck.judge import follow_ups
from convcheck.judge.evidence import Purpose
from convcheck.judge.follow_ups import FOLLOW_UPS, FollowUp, Standing, followed_up
from convcheck.suite.schema import Case
from convcheck.trace.events import Unprobed


def needed(run, case=None, **options):
    """The follow-ups that ask to be run on this evidence."""
    reruns = SimpleNamespace(case=Case(name="case", **case or {}))
    standing = Standing(reruns, evidence(run, **options))
    return [type(x).__name__ for x in FOLLOW_UPS if x.is_needed(standing)]


def departing(deviations=20):
    return healthy().multiply("loss", away(deviations), since=8, until=8)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_healthy_run_needs_none(precision):
    assert needed(healthy(precision)) == []


def test_skips_and_intended_differences_need_a_replay():
    assert needed(healthy("fp16", skipped=[4])) == needed(healthy(), intended=["schedule"]) == ["Replay"]


@pytest.mark.parametrize(("deferred", "expected"), [(True, ["DeferredProbes"]), (False, [])])
def test_a_probe_is_rerun_if_it_was_put_off_and_not_if_it_broke(deferred, expected):
    assert needed(healthy().with_probes(Unprobed(probe="modules", step=1, reason="why", rerun=deferred))) == expected


@pytest.mark.parametrize(
    ("case", "expected"),
    [({"resume_at": 9}, "Unbroken"), ({"repeat": True}, "RequestedRepeat"), ({"same_as": "x"}, "Partner")],
)
def test_a_case_can_ask_for_a_rerun(case, expected):
    assert needed(healthy(), case) == [expected]


def test_a_nan_in_training_is_traced_and_tried_in_fp32():
    assert needed(healthy().multiply("loss", math.nan, since=20)) == ["NonFiniteOrigin", "InFp32"]


def test_hopeless_skips_are_too():
    assert needed(healthy("fp16", skipped=range(7, 21))) == ["Replay", "NonFiniteOrigin", "InFp32"]


def test_a_forward_overflow_on_a_skipped_step_is_only_traced():
    run = healthy("fp16", skipped=[7]).multiply("loss", math.inf, since=7, until=7)
    assert needed(run) == ["Replay", "NonFiniteOrigin"]


def test_a_nan_in_a_metric_has_no_operator_to_trace():
    run = healthy()
    run.metrics["held_out_loss"][10] = math.nan
    assert needed(run) == ["InFp32"]


def test_an_exploding_loss_is_tried_in_fp32():
    assert needed(healthy().multiply("loss", 100, since=8)) == ["InFp32", "RepeatAfterFailure", "Confirming"]


def test_a_departure_is_repeated_and_confirmed():
    assert needed(departing(11.8)) == []
    assert needed(departing(12.2)) == ["RepeatAfterFailure", "Confirming"]


def test_no_repeat_is_needed_twice_or_without_determinism():
    assert needed(departing(), reruns=[rerun(Purpose.REPEAT, departing())]) == ["Confirming"]
    assert needed(departing(), deterministic=False) == ["Confirming"]


@pytest.mark.parametrize(("setting", "expected"), [("lr", ["RepeatAfterFailure"]), ("weight_decay", [])])
def test_an_exact_failure_needs_no_confirming_and_a_repeat_only_if_it_may_be_chance(setting, expected):
    run = departing()
    run.at(1).groups[0][setting] = 0.5
    assert needed(run) == expected


@pytest.mark.parametrize(("deviations", "graphs", "eager"), [(20, 1, True), (20, 0, False), (0, 1, False)])
def test_only_a_compiled_run_that_fails_is_run_in_eager_mode(deviations, graphs, eager):
    run = departing(deviations)
    run.at(20).notes = {"graphs": graphs}
    assert ("Eager" in needed(run)) == eager


def test_every_follow_up_is_listed_once():
    defined = [x for x in vars(follow_ups).values() if isinstance(x, type) and FollowUp in x.__mro__[1:]]
    assert [type(x) for x in FOLLOW_UPS] == defined


def test_each_follow_up_sees_what_the_earlier_ones_found():
    class Excusing(FollowUp):
        def is_needed(self, standing):
            return bool(standing.diagnosis.failures)

        def run(self, standing):
            return [rerun(Purpose.CONFIRMING, healthy())]

    standing = followed_up(None, evidence(departing()), [Excusing(), Excusing()])
    assert (len(standing.evidence.reruns), standing.diagnosis.failures) == (1, [])
