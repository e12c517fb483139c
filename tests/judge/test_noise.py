"""A program that does not repeat gets a verdict, with bands that include its noise."""

import itertools
import random
from dataclasses import replace

import pytest
from chosen_experiments import only_experiments
from made_up import INPUTS, TENSORS, away, baseline, evidence, healthy, summary
from made_up_verdicts import judge_made_up

from convcheck.baseline import store
from convcheck.baseline.change import facts
from convcheck.baseline.model import Noise
from convcheck.judge.checks.bands import check_progress
from convcheck.judge.checks.data import check_data
from convcheck.judge.checks.gradient_scale import check_common_factor
from convcheck.judge.checks.model import check_starting_weights
from convcheck.judge.experiments.reference import RepeatReference, RepeatReferenceAfterTwins
from convcheck.judge.experiments.reruns import ProbeRerun, RepeatAfterFailure
from convcheck.judge.experiments.twins import ConfirmDeparture, MissingTwins
from convcheck.judge.noise import measure_noise, notes_on_noise, with_noise
from convcheck.judge.record import record
from convcheck.judge.verdict import judge


def on_other_batches(shift=100.0):
    run = healthy()
    for step in run.records:
        step.data[INPUTS].sketch[1] += shift
    return run


def from_other_weights(shift=5.0):
    run = healthy()
    run.tensor("head.weight").start[1] += shift
    return run.multiply("loss", 1.01)


def beside(run, repeat):
    """Return the evidence for a run, where `repeat` was the second run of the healthy reference."""
    return evidence(run, baseline=with_noise(baseline(), [healthy()], [repeat]))


def test_identical_runs_have_no_noise_and_no_note():
    assert measure_noise([healthy()], [healthy()]) is None
    assert list(notes_on_noise(beside(healthy(), healthy()))) == []


def test_noise_has_a_first_step_a_place_and_a_size():
    other = healthy().multiply("gradients", 1.02, since=16)
    assert measure_noise([healthy()], [other]) == Noise(16, f"the gradient of {TENSORS[0]}", 0.0, 0.0099, False)
    assert measure_noise([healthy()], [on_other_batches()]).batches
    assert measure_noise([healthy()], [from_other_weights()]).what == "the starting weights"


def test_a_baseline_stores_and_shows_its_noise():
    noisy = with_noise(baseline(), [healthy()], [healthy().multiply("loss", 1.03)])
    assert store.loads(store.dumps(noisy)).noise == noisy.noise
    assert "3% in the loss" in facts(noisy)["two identical runs differ"]
    assert '"noise"' not in store.dumps(baseline())


@pytest.mark.parametrize(("deviations", "share"), [(0.001, "less than 1%"), (0.71, "about 50%"), (3, "about 100%")])
def test_the_note_gives_the_share_of_the_bands_and_the_errors_that_they_still_show(deviations, share):
    *_, cost = notes_on_noise(beside(healthy(), healthy().multiply("loss", away(deviations))))
    assert share in cost.text
    assert "loss that is 6.2% too large" in cost.text  # twelve standard deviations of 0.5%


@pytest.mark.parametrize(
    ("check", "other", "cause"),
    [(check_data, on_other_batches, "data"), (check_starting_weights, from_other_weights, "starting-weights")],
)
def test_only_what_the_reference_does_not_repeat_goes_unchecked(check, other, cause):
    assert summary(check(beside(other(-50.0), other()))) == [(cause, "not checked")]
    with_atomics = beside(other(), healthy().multiply("gradients", 1 + 2**-23))
    assert [(x[0], x[-1]) for x in summary(check(with_atomics))] == [(cause, "failure")]


@pytest.mark.parametrize(("noise", "fails"), [(0.01, True), (0.2, False)])
def test_a_flat_loss_fails_only_if_noise_cannot_explain_the_references_fall(noise, fails):
    run = healthy()
    for step in run.records:
        step.loss = 2.0
    assert bool(summary(check_progress(beside(run, healthy().multiply("loss", 1 + noise))))) == fails


@pytest.mark.parametrize(("noise", "causes"), [(0.001, []), (0.05, ["update-scale"])])
def test_gradients_that_noise_has_raised_do_not_hide_a_wrong_learning_rate(noise, causes):
    run = healthy().multiply("updates", away(14)).multiply("gradients", away(9))
    found = summary(check_common_factor(beside(run, healthy().multiply("gradients", 1 + noise))))
    assert [x[0] for x in found] == causes


@pytest.mark.parametrize(
    ("forked", "explained"), [({"loss": 0.05}, True), ({"loss": 0.07}, False), ({"batches": True}, False)]
)
def test_noise_explains_another_difference_of_its_own_size_and_kind(forked, explained):
    noise = Noise(1, "the loss", 0.01, 0.01, False)
    assert noise.explains(replace(noise, **forked)) == explained


def with_own_noise(deviations, seed, rate=1.0):
    """Return a program in which each norm of each run has this noise, in the twins' standard deviations."""
    draws = random.Random(seed)

    def program(run_plan):
        run = healthy("fp16").multiply("updates", rate)
        for step, part, name in itertools.product(range(1, 21), ("gradients", "updates"), TENSORS):
            run.multiply(part, away(draws.gauss(0, deviations)), step, step, [name])
        return run

    return program


@only_experiments(RepeatAfterFailure)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("deviations", "rate", "cause"), [(6, 1, None), (6, 1.5, "update-scale"), (99, 1, "nondeterministic")]
)
def test_noise_that_only_the_case_has_widens_its_bands_but_hides_no_large_fault(lab, seed, deviations, rate, cause):
    result = judge_made_up(lab, with_own_noise(deviations, seed, rate))
    assert (result.cause, len(result.noise_folders)) == (cause, 4)
    assert "Identical runs of this case differ from step 1" in result.notes_of("noise")[0]


@only_experiments(RepeatAfterFailure)
def test_slight_noise_costs_no_sensitivity(lab):
    result = judge_made_up(lab, with_own_noise(0.1, seed=0, rate=away(13)))
    assert (result.cause, result.noise_folders, result.notes_of("noise")) == ("update-scale", [], [])


UNSEEDED = "python noisy.py"


@only_experiments(ConfirmDeparture)
@pytest.mark.usefixtures("fewer_twins")
@pytest.mark.parametrize(
    ("words", "case", "cause"),
    [
        ("fp16", {}, None),
        ("fp16 clip_scaled", {}, "clip-before-unscale"),
        ("fp16 scale=0.0001220703125", {}, "gradient-underflow"),
        ("fp16", {"plant": {"learning_rate": 1.5}}, "update-scale"),
    ],
)
def test_faults_are_caught_though_every_run_has_other_data_and_weights(lab, words, case, cause):
    result = lab.judge(f"{UNSEEDED} {words}", UNSEEDED, **case)
    assert (result.cause, result.reason) == (cause, None)
    assert "first in the starting weights" in result.notes_of("noise")[0]
    assert {"data", "starting-weights"} <= {x.check for x in result.not_checked}
    assert not {"input data", "starting weights"} & set(result.checks)
    assert cause or not result.warnings


@only_experiments(RepeatReference, MissingTwins, RepeatReferenceAfterTwins)
@pytest.mark.parametrize(("program", "is_noisy"), [("python mlp.py", False), (UNSEEDED, True)])
def test_a_check_with_few_twins_tells_of_noise_that_widens_its_bands(lab, program, is_noisy):
    result = lab.judge(f"{program} bf16", program, baseline=lab.baseline(program, formats=[]))
    assert (result.outcome, bool(result.notes_of("noise"))) == ("passed", is_noisy)
    assert is_noisy or len(result.twin_folders) < 1 + 4


@only_experiments(RepeatReference, ProbeRerun)
@pytest.mark.parametrize(("words", "cause"), [("bf16", None), ("bf16 coarse_angles", "precision-loss")])
def test_the_line_that_loses_precision_is_found_in_such_a_program_without_twins(lab, words, cause):
    case = {"name": "case", "command": f"{UNSEEDED} {words}", "precision": "bf16"}
    jobs = lab.jobs(steps=6, reference={"command": UNSEEDED}, cases=[case])
    result = judge(jobs, record(jobs, [], must_learn=False), jobs.suite.cases[0])
    assert (result.cause, result.reason) == (cause, None)
    assert result.notes_of("noise")
    assert not cause or "angles.bfloat16()" in result.findings[0].source_text
