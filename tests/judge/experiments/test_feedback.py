"""Data and settings that follow from the model's own outputs are excused, and their neighbouring faults are not."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from chosen_experiments import only_experiments
from made_up import INPUTS, evidence, healthy, summary
from made_up_investigations import investigation

from convcheck.judge.checks.data import check_data
from convcheck.judge.checks.optimizer import check_settings
from convcheck.judge.evidence import Purpose, Rerun
from convcheck.judge.experiments import feedback
from convcheck.judge.experiments.feedback import AdaptiveSettings, ResampledTwins, WeightDependentInputs
from convcheck.judge.replay_plan import replay_plan


@pytest.fixture
def conclude(monkeypatch):
    """Run an experiment on made-up runs. Each rerun is the reference itself, unless another run is given for it."""

    def run_experiment(experiment, run, reference, in_fp32=None, **reruns):
        def made_up_run(name, variation, case):
            kind = "other_weights" if variation.twin and variation.twin.other_weights else name
            return SimpleNamespace(ranks=[reruns.get(kind, reference)])

        subject = investigation(evidence(run, reference=reference), command=["train"], precision="bf16")
        subject.jobs.suite, subject.run = SimpleNamespace(reference=None), made_up_run
        subject.evidence_for = lambda ranks: evidence(*ranks, baseline=subject.baseline)
        monkeypatch.setattr(feedback, "rerun_in_fp32", lambda _: Rerun(Purpose.FP32, [in_fp32 or reference]))
        monkeypatch.setattr(feedback, "use_own_twins", lambda subject, first: setattr(subject, "own_twin", first))
        subject.run_experiments([experiment])
        return subject

    return run_experiment


def sampled(shift, since=1):
    """A run whose batches have a norm of 32, with their projections moved by `shift`."""
    run = healthy("bf16")
    for record in run.since(since):
        record.data[INPUTS].sketch[1] += shift
    return run


@pytest.mark.parametrize(
    ("reruns", "expected"),
    [
        ({"other_weights": sampled(20)}, [("data", "not checked")]),
        ({}, [("data", 1, None, "failure")]),  # token ids that were cast to bf16, say
        ({"other_weights": sampled(20), "in_fp32": sampled(10)}, [("data", 1, None, "failure")]),  # another seed
    ],
)
def test_other_samples_are_excused_if_the_model_drew_them_and_fp32_draws_the_references(conclude, reruns, expected):
    subject = conclude(WeightDependentInputs(), sampled(10), sampled(0), **reruns)
    assert summary(check_data(subject.evidence)) == expected


@pytest.mark.parametrize(
    ("shift", "reruns", "resamples"),
    [
        (0.1, {}, True),
        (0.0, {}, False),  # the samples are the reference's
        (0.01, {}, False),  # they are only rounded, as the targets of distillation are
        (0.1, {"twin": sampled(0.05)}, False),  # the twins differ about as much, as with a frozen encoder's outputs
        (0.1, {"other_weights": sampled(0)}, False),  # the model did not draw them
        (0.1, {"in_fp32": healthy().multiply("loss", 1.5)}, False),  # the fault remains with the reference's samples
    ],
)
def test_twins_draw_other_samples_only_if_that_can_explain_a_departure(conclude, shift, reruns, resamples):
    run = sampled(shift).multiply("loss", 1.5)
    subject = conclude(ResampledTwins(), run, sampled(0), **{"other_weights": sampled(20)} | reruns)
    assert subject.twin.other_draws == resamples


@pytest.mark.parametrize(("reruns", "resamples"), [({}, True), ({"untrained": sampled(20, since=2)}, False)])
def test_samples_that_differ_after_the_departure_count_only_if_training_cannot_change_them(conclude, reruns, resamples):
    run = sampled(1, since=2).multiply("loss", 1.5)
    subject = conclude(ResampledTwins(), run, sampled(0), other_weights=sampled(20), **reruns)
    assert subject.twin.other_draws == resamples


def with_rates(rate_at):
    run = healthy("bf16")
    for record in run.records:
        record.groups[0]["lr"] = rate_at(record.step)
    return run


def cut_at(*steps, start=0.01):
    return with_rates(lambda step: start * 0.1 ** sum(step >= x for x in steps))


def polyak(factor=1.0, fall=0.9):
    return with_rates(lambda step: factor * fall**step / (100 + step))


EXCUSED = [("schedule", "not checked")]


@pytest.mark.parametrize("step", [8, 12])
def test_a_rate_that_is_cut_at_another_step_is_replayed_at_every_step(conclude, step):
    subject = conclude(AdaptiveSettings(), cut_at(step), cut_at(10), untrained=cut_at(9, 15))
    assert summary(check_settings(subject.evidence)) == EXCUSED
    assert [x.groups for x in replay_plan(subject.evidence)] == [
        [{"lr": x.groups[0]["lr"]}] for x in cut_at(step).records
    ]


@pytest.mark.parametrize(
    ("run", "reruns", "failure"),
    [
        (cut_at(12), {}, ("schedule", 10)),  # the reference's cut does not depend on the loss
        (cut_at(), {"untrained": cut_at(5, 15), "in_fp32": cut_at()}, ("stale-scheduler", 10)),
        (cut_at(10, start=0.02), {"untrained": cut_at(5, 15)}, ("schedule", 1)),
    ],
)
def test_a_wrong_schedule_still_fails(conclude, run, reruns, failure):
    subject = conclude(AdaptiveSettings(), run, cut_at(10), **reruns)
    assert summary(check_settings(subject.evidence)) == [(*failure, "first.weight", "failure")]


def test_a_rate_that_follows_the_loss_smoothly_is_left_to_the_bands_and_never_replayed(conclude):
    run = polyak(2)
    run.at(3).skipped = True
    subject = conclude(AdaptiveSettings(), run, polyak(), untrained=polyak(fall=1))
    assert summary(check_settings(subject.evidence)) == EXCUSED
    assert [(x.step, x.groups) for x in replay_plan(subject.evidence)] == [(3, [])]


@pytest.mark.parametrize(
    ("factor", "expected"), [(1.015, EXCUSED), (1.025, [("schedule", 1, "first.weight", "failure")])]
)
def test_a_rate_may_differ_only_slightly_before_the_loss_is_seen_to_move_it(conclude, factor, expected):
    untrained = polyak().records[:1] + polyak(fall=1).records[1:]
    subject = conclude(AdaptiveSettings(), polyak(factor), polyak(), untrained=replace(healthy(), records=untrained))
    assert summary(check_settings(subject.evidence)) == expected


@pytest.mark.parametrize(("estimates", "expected"), [(["d"], []), ([], [("settings", 1, "first.weight", "failure")])])
def test_an_entry_that_the_optimizer_writes_is_not_a_setting(estimates, expected):
    run, reference = healthy(), healthy()
    run.at(1).groups[0]["d"], reference.at(1).groups[0]["d"] = 1.0, 1.1
    run.at(7).estimates = estimates
    assert summary(check_settings(evidence(run, reference=reference))) == expected


def judge_unusual(lab, kind, words, **options):
    reference, suite = f"python unusual.py {kind}", {"steps": 6, "must_learn": False}
    return lab.judge(f"{reference} {words}", reference, suite, **options)


@only_experiments(WeightDependentInputs, AdaptiveSettings)
def test_a_real_optimizers_estimates_and_a_real_adaptive_rate_pass_and_a_faster_rate_fails(lab, fewer_twins):
    assert judge_unusual(lab, "estimates polyak", "bf16").findings == []
    assert judge_unusual(lab, "estimates polyak", "bf16 fast").cause == "schedule"


@pytest.mark.slow
@only_experiments(WeightDependentInputs, ResampledTwins)
def test_a_real_rollout_passes_and_one_from_another_seed_fails(lab, fewer_twins):
    result = judge_unusual(lab, "objects rollout", "bf16")
    assert (result.outcome, result.findings) == ("passed", [])
    assert any("draw other samples" in note for note in result.notes)
    assert judge_unusual(lab, "objects rollout", "bf16 other_data").cause == "data"
