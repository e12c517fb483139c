from dataclasses import replace

import pytest
from chosen_experiments import only_experiments
from made_up import evidence, healthy, summary, the_finding

from convcheck.core.findings import NotChecked
from convcheck.judge.coverage import checks_that_ran, warn_if_inconclusive
from convcheck.judge.record import record

WARNING = [("inconclusive", None, None, "warning")]
FURTHER = "a further model, Sequential (1,348 parameters)"


def test_a_check_that_does_not_apply_is_not_listed():
    bf16, fp16 = (set(checks_that_ran(evidence(healthy(x)), [])) for x in ("bf16", "fp16"))
    assert {"input data", "the loss curve"} <= bf16
    assert "loss scaling" in fp16 - bf16
    assert not {"agreement between ranks", "fp8 scales", "gradient clipping"} & fp16


def test_a_check_is_not_listed_if_it_could_not_run_or_its_difference_is_intended():
    run = evidence(healthy("bf16"))
    assert "input data" not in checks_that_ran(run, [NotChecked("data", "it was not seen")])
    assert "learning rates" not in checks_that_ran(replace(run, intended=frozenset({"schedule"})), [])
    assert "the loss curve" not in checks_that_ran(
        replace(run, baseline=replace(run.baseline, spreads={}, early={})), []
    )


def flat(change=0.1):
    """Return a run whose loss stays at 2, and in which each tensor's 20 updates add up to `change` of its norm."""
    run = healthy().multiply("updates", change / 0.1)
    for step in run.records:
        step.loss = 2.0
    return run


def warnings_on(run, **options):
    return summary(warn_if_inconclusive(evidence(run, reference=run, **options)))


def test_a_run_that_learns_is_a_plain_pass_however_short_or_gentle():
    assert warnings_on(healthy(steps=3)) == warnings_on(healthy().multiply("updates", 1e-6)) == []


@pytest.mark.parametrize(("steps", "expected"), [(9, WARNING), (10, [])])
def test_a_short_stage_before_further_training_is_inconclusive(steps, expected):
    run = healthy(steps=steps)
    run.unjudged = [FURTHER]
    assert warnings_on(run) == expected


@pytest.mark.parametrize(("later_steps", "expected"), [(20, []), (21, WARNING)])
def test_a_stage_of_any_length_before_a_longer_one_is_inconclusive(later_steps, expected):
    assert summary(warn_if_inconclusive(evidence(healthy()), later_steps)) == expected


@pytest.mark.parametrize(("change", "expected"), [(4.8e-4, WARNING), (5e-4, [])])
def test_a_flat_loss_is_inconclusive_only_if_the_weights_hardly_change(change, expected):
    assert warnings_on(flat(change)) == expected


def test_biases_that_start_near_zero_do_not_inflate_the_relative_weight_change():
    run = flat(1e-5)
    run.tensor("first.bias").start, run.tensor("head.bias").start = [0.0, 0.0], [1e-10, 0.0]
    assert "0.001%" in the_finding(warn_if_inconclusive(evidence(run, reference=run))).seen


def test_weight_decay_alone_does_not_count_as_learning():
    run = flat().multiply("gradients", 0)
    assert "every gradient is zero" in the_finding(warn_if_inconclusive(evidence(run, reference=run))).seen


def test_a_suite_may_say_that_its_loss_need_not_fall():
    assert warnings_on(flat(1e-5), must_learn=False) == []


@only_experiments()
def test_a_real_run_whose_rate_is_too_small_to_learn_is_inconclusive(lab):
    command = "python mlp.py lr=1e-7"
    baseline = record(lab.jobs(steps=6, reference={"command": command}), [], must_learn=False)
    result = lab.judge(command, command, {"steps": 6}, baseline)
    assert (result.outcome, summary(result.findings)) == ("passed", WARNING)


@only_experiments()
def test_a_real_first_stage_warns_and_is_an_error_under_strict(lab, fewer_twins):
    loose, strict = (lab.judge(*["python stages.py"] * 2, suite={"steps": 3}, strict=x) for x in (False, True))
    assert (loose.outcome, summary(loose.findings)) == ("passed", WARNING)
    assert (strict.outcome, "first stage of 3 steps" in strict.reason) == ("error", True)
