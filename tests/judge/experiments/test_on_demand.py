"""Under `check`, twins and a second run of the reference are made only while the verdict depends on them."""

import itertools
import math
from dataclasses import replace
from unittest.mock import MagicMock, call

import pytest
from chosen_experiments import only_experiments
from made_up import INPUTS, away, baseline, healthy
from made_up_verdicts import healthy_reference, judge_made_up

from convcheck.judge.experiments.reference import RepeatReference, RepeatReferenceAfterTwins, Replay
from convcheck.judge.experiments.twins import MissingTwins

pytestmark = pytest.mark.usefixtures("chosen")


@pytest.fixture
def chosen():
    with only_experiments(RepeatReference, Replay, MissingTwins, RepeatReferenceAfterTwins):
        yield


def on_demand():
    stored = baseline()
    return replace(stored, twins=0, spreads={}, early={k: replace(x, spreads={}) for k, x in stored.early.items()})


class Reference:
    """Counts its launches. From step `since`, its twins' losses lie `deviations` above and below its own in turn."""

    def __init__(self, deviations=1, since=2, change=lambda run: run):
        self.twins, self.plain_runs = set(), 0
        self._deviations, self._since, self._change = deviations, since, change

    def __call__(self, run_plan):
        run = healthy_reference(run_plan)
        if twin := run_plan.numerics.twin:
            self.twins.add(twin.index)
            run.multiply("loss", away(self._deviations * (-1) ** twin.index), self._since)
        elif not run_plan.interventions.replay:
            self.plain_runs += 1
        return self._change(run)


def off_by(deviations):
    return healthy("fp16").multiply("loss", away(deviations), since=10, until=10)


@pytest.mark.parametrize(("deviations", "twins"), [(0, 2), (4, 2), (5, 3), (6.8, 4), (8, 6), (11, 8), (-11, 8)])
def test_twins_are_added_as_a_case_nears_the_edge_of_its_band(lab, deviations, twins):
    reference = Reference()
    result = judge_made_up(lab, lambda _: off_by(deviations), reference, on_demand())
    assert (result.outcome, reference.twins, reference.plain_runs) == ("passed", set(range(twins)), 1)
    assert len(result.twin_folders) == 1 + twins
    assert f"from {twins} twins" in result.notes_of("twins")[0]
    assert result.band_used == pytest.approx(abs(deviations) / 12, abs=0.03)


def test_a_failure_has_all_the_twins_and_a_second_run_of_the_reference(lab):
    reference = Reference()
    result = judge_made_up(lab, lambda _: off_by(13), reference, on_demand())
    assert (result.cause, len(reference.twins), reference.plain_runs) == ("curve", 8, 2)


@pytest.mark.parametrize(("slots", "deviations", "forks"), [(6, 11, 8), (6, 13, 2), (5, 13, 8)])
def test_only_a_failing_case_with_cores_to_spare_gives_up_its_forks(lab, monkeypatch, slots, deviations, forks):
    made = MagicMock()
    made.__exit__.return_value = False
    monkeypatch.setattr("convcheck.judge.experiments.twins.TwinForks", lambda *_: made)
    monkeypatch.setattr(lab.machine, "slots", slots)
    judge_made_up(lab, lambda _: off_by(deviations), Reference(), on_demand())
    calls = itertools.takewhile(lambda x: x != call.stop(), made.method_calls)
    assert list(calls)[-1] == call.make(forks)


def test_skipped_steps_add_only_the_replay(lab):
    reference = Reference()
    result = judge_made_up(lab, lambda _: healthy("fp16", skipped=[1, 2]), reference, on_demand())
    assert (result.outcome, len(reference.twins)) == ("passed", 2)
    assert result.replay_folder and not result.notes_of("noise")


def test_a_loss_that_ends_above_the_references_has_all_the_twins(lab):
    """Its bands are wide, but the twins' mean decides whether the format is to blame."""
    reference = Reference(deviations=20, since=12)
    judge_made_up(lab, lambda _: healthy("fp16").multiply("loss", 1.12, since=16), reference, on_demand())
    assert len(reference.twins) == 8


def test_a_baseline_that_was_stored_with_other_twins_gets_all_of_them(lab):
    reference, stored = Reference(), replace(on_demand(), twins=8)
    with pytest.warns(UserWarning, match="no fp16 twins.*refresh"):
        judge_made_up(lab, lambda _: healthy("fp16"), reference, stored)
    assert len(reference.twins) == 8


def test_noise_in_the_data_is_measured_before_it_can_fail_a_case(lab):
    shifts = itertools.count(100, 100)

    def on_other_batches(run):
        shift = next(shifts)
        for step in run.records:
            step.data[INPUTS].sketch[1] += shift
        return run

    reference = Reference(change=on_other_batches)
    result = judge_made_up(lab, lambda _: on_other_batches(healthy("fp16")), reference, on_demand())
    assert (result.outcome, reference.plain_runs) == ("passed", 2)
    assert "Two identical fp32 runs differ" in result.notes_of("noise")[0]


def test_noise_is_measured_if_the_twins_differ_in_their_first_loss(lab):
    reference = Reference(since=1)
    assert judge_made_up(lab, lambda _: healthy("fp16"), reference, on_demand()).outcome == "passed"
    assert (len(reference.twins), reference.plain_runs) == (2, 2)


def test_an_fp8_case_that_is_nan_gets_no_twins_and_is_not_held_to_those_of_bf16(lab):
    reference = Reference()
    result = judge_made_up(lab, lambda _: healthy("fp8").multiply("loss", math.nan), reference, precision="fp8")
    assert (result.cause, reference.twins, result.band_used) == ("non-finite", set(), None)
