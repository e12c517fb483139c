import math
from copy import deepcopy
from dataclasses import replace

import pytest
from made_up import INPUTS, away, baseline, evidence, healthy, healthy_ranks, rerun, summary, the_finding

from convcheck.baseline.model import Noise
from convcheck.judge.checks.reproducibility import check_reproducibility
from convcheck.judge.evidence import Purpose

ONE_BIT = 1 + 2**-52


def against(purpose, other, run=None, **options):
    return list(
        check_reproducibility(evidence(run or healthy("fp16"), reruns=[rerun(purpose, other, case="other")], **options))
    )


def with_other_final_weights(run):
    run.at(20).digests = {"weights": "other"}
    return run


@pytest.mark.parametrize("purpose", [Purpose.REPEAT, Purpose.UNINTERRUPTED, Purpose.PARTNER])
@pytest.mark.parametrize("deterministic", [True, False])
def test_equal_runs_pass(purpose, deterministic):
    assert summary(against(purpose, healthy("fp16"), deterministic=deterministic)) == []


@pytest.mark.parametrize(
    ("purpose", "cause"),
    [(Purpose.REPEAT, "nondeterministic"), (Purpose.UNINTERRUPTED, "resume"), (Purpose.PARTNER, "weights-differ")],
)
def test_one_bit_is_a_difference(purpose, cause):
    verdicts = against(
        purpose, with_other_final_weights(healthy("fp16").multiply("gradients", ONE_BIT, since=6, only=["head.bias"]))
    )
    assert summary(verdicts) == [(cause, 6, None, "failure")]
    assert "the gradient of head.bias" in the_finding(verdicts).seen


def test_the_order_in_which_tensors_were_updated_is_no_difference():
    other = healthy("fp16")
    other.at(3).gradients = dict(reversed(other.at(3).gradients.items()))
    assert summary(against(Purpose.REPEAT, other)) == []


def test_nan_equals_nan():
    run = healthy().multiply("loss", math.nan, since=6)
    assert summary(against(Purpose.REPEAT, deepcopy(run), run)) == []


def test_a_shorter_repeat_is_compared_as_far_as_it_goes():
    assert summary(against(Purpose.REPEAT, healthy("fp16", steps=5))) == []


def test_any_rank_counts():
    again = healthy_ranks()
    again[1].multiply("loss", 2, since=6)
    verdicts = check_reproducibility(evidence(*healthy_ranks(), reruns=[rerun(Purpose.REPEAT, *again)]))
    assert summary(verdicts) == [("nondeterministic", 6, None, "failure")]


@pytest.mark.parametrize(("logged", "step"), [(10, 10), (0, None)])
def test_metrics_must_repeat_too(logged, step):
    run, again = healthy(), healthy()
    run.metrics["accuracy"], again.metrics["accuracy"] = {logged: 0.5}, {logged: 0.6}
    assert summary(against(Purpose.REPEAT, again, run)) == [("nondeterministic", step, None, "failure")]


@pytest.mark.parametrize(("deviations", "expected"), [(16.5, []), (17.5, [("nondeterministic", 6, None, "failure")])])
def test_without_determinism_two_runs_may_differ_by_the_rounding_of_both(deviations, expected):
    again = healthy("fp16").multiply("loss", away(deviations), since=6, until=6)
    assert summary(against(Purpose.REPEAT, again, deterministic=False)) == expected


def test_without_determinism_the_scale_must_still_be_equal():
    unbroken = healthy("fp16")
    unbroken.at(6).scale = 2048.0
    assert summary(against(Purpose.UNINTERRUPTED, unbroken, deterministic=False)) == [("resume", 6, None, "failure")]


def test_without_determinism_runs_may_diverge_at_an_overflow():
    again = healthy("fp16", skipped=[6]).multiply("loss", 2, since=7)
    assert summary(against(Purpose.REPEAT, again, deterministic=False)) == []


def test_a_partner_is_held_only_to_its_final_weights():
    assert summary(against(Purpose.PARTNER, healthy("fp16").multiply("loss", 2))) == []
    other = with_other_final_weights(healthy("fp16"))
    assert summary(against(Purpose.PARTNER, other)) == [("weights-differ", 20, None, "failure")]
    assert summary(against(Purpose.PARTNER, other, deterministic=False)) == []


def with_atomics(run=None):
    return with_other_final_weights((run or healthy("fp16")).multiply("gradients", ONE_BIT, since=2))


@pytest.mark.parametrize(("purpose", "cause"), [(Purpose.UNINTERRUPTED, "resume"), (Purpose.PARTNER, "weights-differ")])
@pytest.mark.parametrize("noisy", ["reference", "case"])
def test_a_program_that_does_not_repeat_is_compared_within_the_bands_and_says_so(purpose, cause, noisy):
    def compare(other):
        reruns, stored = [rerun(purpose, other, case="other")], baseline()
        if noisy == "case":
            reruns.append(rerun(Purpose.NOISE, with_atomics()))
        else:
            stored = replace(stored, noise=Noise(2, "the loss", 1e-7, 1e-7, False))
        return summary(check_reproducibility(evidence(healthy("fp16"), reruns=reruns, baseline=stored)))

    assert compare(with_atomics()) == [(f"{cause}, bit for bit", "not checked")]
    assert compare(with_atomics().multiply("loss", 2, since=6)) == [(cause, 6, None, "failure")]


def test_a_rate_that_differs_between_identical_runs_is_not_held_against_a_resume():
    unbroken, second = with_atomics(), with_atomics()
    unbroken.at(6).groups[0]["lr"] = 0.005
    reruns = [rerun(Purpose.UNINTERRUPTED, unbroken), rerun(Purpose.NOISE, second)]
    assert summary(check_reproducibility(evidence(healthy("fp16"), reruns=reruns))) == [("resume", 6, None, "failure")]
    second.at(9).groups[0]["lr"] = 0.005
    assert summary(check_reproducibility(evidence(healthy("fp16"), reruns=reruns)))[0][1] == "not checked"


@pytest.mark.parametrize(("second", "expected"), [(84.5, []), (85.5, [("nondeterministic", 1, None, "failure")])])
def test_noise_explains_a_failure_only_if_it_is_too_large_for_the_bands_to_hold(second, expected):
    run, again = (healthy().multiply("loss", away(x)) for x in (70, second))
    assert summary(against(Purpose.NOISE, with_atomics(again), run)) == expected


def test_data_that_differ_in_each_run_explain_a_failure_unless_the_references_do_too():
    again, reference = healthy("fp16"), healthy()
    again.at(3).data[INPUTS].sketch[1] += 100
    assert summary(against(Purpose.NOISE, again)) == [("nondeterministic", 3, None, "failure")]
    reference.at(3).data[INPUTS].exact = False
    assert summary(against(Purpose.NOISE, again, reference=reference)) == []


def test_a_partner_that_did_not_finish_is_due():
    other = healthy("fp16")
    other.records.pop()
    assert summary(against(Purpose.PARTNER, other)) == [("weights-differ", "due")]


@pytest.mark.parametrize(
    ("step", "rounded", "expected"), [(11, 4, [("resume", 11, "first.weight", "failure")]), (11, 3, []), (1, 4, [])]
)
def test_master_weights_that_all_lack_their_low_bits_after_training(step, rounded, expected):
    run = healthy("fp16")
    tensors = {
        name: replace(tensor, master=True, master_is_rounded=index < rounded)
        for index, (name, tensor) in enumerate(run.models[0].tensors.items())
    }
    run.models.append(replace(run.models[0], step=step, tensors=tensors))
    assert summary(check_reproducibility(evidence(run))) == expected
