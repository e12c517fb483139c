"""Which experiments a case needs, given its evidence."""

import math
from dataclasses import replace

import pytest
from made_up import INPUTS, away, evidence, healthy, rerun
from made_up_investigations import investigation

from convcheck.judge.evidence import Purpose
from convcheck.judge.experiments import EXPERIMENTS
from convcheck.judge.experiments.reruns import ProbeRerun
from convcheck.judge.experiments.twins import MissingTwins
from convcheck.judge.investigation import Experiment


def needed(run, case=None, **options):
    """Name the needed experiments, except the probe rerun, which a made-up trace needs (see test_probe_rerun.py)."""
    subject = investigation(evidence(run, **options), **case or {})
    return [type(x).__name__ for x in EXPERIMENTS if not isinstance(x, ProbeRerun) and x.is_needed(subject)]


def departing(deviations=20):
    return healthy().multiply("loss", away(deviations), since=8, until=8)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_healthy_run_needs_no_experiment(precision):
    assert needed(healthy(precision)) == []


def test_skips_and_intended_differences_need_a_replay():
    assert needed(healthy("fp16", skipped=[4])) == ["Replay"]
    slower = healthy()
    slower.at(3).groups[0]["lr"] /= 2
    assert needed(slower, intended=["schedule"]) == ["Replay"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"resume_at": 9}, "WithoutResume"),
        ({"repeat": True}, "RequestedRepeat"),
        ({"same_as": "x"}, "SameAs"),
        ({"seeds": 2}, "OtherSeeds"),
    ],
)
def test_a_case_can_ask_for_a_rerun(case, expected):
    assert needed(healthy(), case) == [expected]


def test_a_nan_in_training_is_traced_and_tried_in_fp32():
    assert needed(healthy().multiply("loss", math.nan, since=20)) == ["NonFiniteOrigin", "InFp32"]


def test_steps_skipped_until_the_end_are_replayed_traced_and_tried_in_fp32():
    assert needed(healthy("fp16", skipped=range(7, 21))) == ["Replay", "NonFiniteOrigin", "InFp32"]


def test_a_forward_overflow_on_a_skipped_step_is_only_traced():
    run = healthy("fp16", skipped=[7]).multiply("loss", math.inf, since=7, until=7)
    assert needed(run) == ["Replay", "NonFiniteOrigin"]


def test_skipped_steps_that_fail_the_case_are_tried_in_fp32_too():
    run = healthy("fp16", skipped=[7, 11, 15])
    for step in (7, 11, 15):
        run.at(step).loss = math.nan
    assert needed(run) == ["Replay", "NonFiniteOrigin", "InFp32"]


def test_a_nan_in_a_metric_is_traced_too():
    run = healthy()
    run.metrics["held_out_loss"][10] = math.nan
    assert needed(run) == ["NonFiniteOrigin", "InFp32"]


def test_an_exploding_loss_is_tried_in_fp32():
    assert needed(healthy().multiply("loss", 100, since=8)) == [
        "InFp32",
        "ConfirmDeparture",
        "RepeatAfterFailure",
        "FirstDivergence",
        "TodaysReference",
    ]


def test_a_departure_is_repeated_and_confirmed():
    assert needed(departing(11.8)) == []
    assert needed(departing(12.2)) == ["ConfirmDeparture", "RepeatAfterFailure", "FirstDivergence", "TodaysReference"]


def test_a_run_is_not_repeated_twice():
    assert needed(departing(), reruns=[rerun(Purpose.NOISE, departing())]) == [
        "ConfirmDeparture",
        "FirstDivergence",
        "TodaysReference",
    ]


def test_a_resumed_case_is_repeated_only_if_it_differs_from_the_unbroken_run():
    assert needed(healthy(), reruns=[rerun(Purpose.UNINTERRUPTED, healthy())]) == []
    assert "RepeatBeforeComparingBits" in needed(healthy(), reruns=[rerun(Purpose.UNINTERRUPTED, departing(1))])


@pytest.mark.parametrize(("setting", "expected"), [("lr", ["RepeatAfterFailure"]), ("weight_decay", [])])
def test_an_exact_failure_is_not_confirmed_and_is_repeated_only_if_it_may_be_chance(setting, expected):
    run = departing()
    run.at(1).groups[0][setting] = 0.5
    assert needed(run) == expected


@pytest.mark.parametrize(("deviations", "graphs", "eager"), [(20, 1, True), (20, 0, False), (0, 1, False)])
def test_only_a_compiled_run_that_fails_is_run_in_eager_mode(deviations, graphs, eager):
    run = departing(deviations)
    run.at(20).notes = {"graphs": graphs}
    assert ("EagerMode" in needed(run)) == eager


def test_different_data_are_first_tested_for_a_dependence_on_the_weights():
    run = healthy()
    run.at(4).data[INPUTS].rows = 32
    assert needed(run)[0] == "WeightDependentInputs"


@pytest.mark.parametrize(("rate", "expected"), [(None, True), (0.5, False)])
def test_missing_twins_are_made_only_if_they_can_change_the_verdict(rate, expected):
    run = healthy()
    if rate:
        run.at(1).groups[0]["lr"] = rate
    known = evidence(run)
    without_twins = replace(known, baseline=replace(known.baseline, spreads={}, early={}))
    assert MissingTwins().is_needed(investigation(without_twins)) == expected


class Excusing(Experiment):
    def is_needed(self, subject):
        return bool(subject.diagnosis.failures)

    def run(self, subject):
        subject.add(rerun(Purpose.CONFIRMING, healthy()))


def test_each_experiment_sees_what_the_earlier_ones_found():
    subject = investigation(evidence(departing()))
    subject.run_experiments([Excusing(), Excusing()])
    assert (len(subject.evidence.reruns), subject.diagnosis.failures) == (1, [])


def test_a_new_baseline_starts_the_other_experiments_again():
    class NewBaseline(Experiment):
        def is_needed(self, subject):
            return True

        def run(self, subject):
            subject.use_baseline(replace(subject.baseline))
            after_change.append(bool(subject.diagnosis.failures))

    after_change, subject = [], investigation(evidence(departing()))
    subject.evidence_for = lambda ranks: evidence(*ranks)
    subject.run_experiments([Excusing(), NewBaseline()])
    assert (after_change, subject.diagnosis.failures) == ([True], [])
