import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.inconclusive import check
from convcheck.judge.record import record

WARNING = [("inconclusive", None, None, "warning")]
FURTHER = "a further model, Sequential (1,348 parameters)"


def flat(travel=0.1):
    """Its loss stays at 2, and each tensor's 20 updates add up to `travel` of its norm."""
    run = healthy().multiply("updates", travel / 0.1)
    for step in run.records:
        step.loss = 2.0
    return run


def said(run, **options):
    return summary(check(evidence(run, reference=run, **options)))


def test_a_run_that_learns_is_a_plain_pass_however_short_or_gentle():
    assert said(healthy(steps=3)) == said(healthy().multiply("updates", 1e-6)) == []


@pytest.mark.parametrize(("steps", "expected"), [(9, WARNING), (10, [])])
def test_a_short_stage_before_further_training(steps, expected):
    run = healthy(steps=steps)
    run.unjudged = [FURTHER]
    assert said(run) == expected


@pytest.mark.parametrize(("later_steps", "expected"), [(20, []), (21, WARNING)])
def test_a_stage_of_any_length_before_a_longer_one(later_steps, expected):
    assert summary(check(evidence(healthy()), later_steps)) == expected


@pytest.mark.parametrize(("travel", "expected"), [(4.8e-4, WARNING), (5e-4, [])])
def test_a_flat_loss_proves_little_only_if_the_weights_hardly_move(travel, expected):
    assert said(flat(travel)) == expected


def test_biases_that_start_at_or_near_zero_do_not_speak_for_the_model():
    run = flat(1e-5)
    run.tensor("first.bias").start, run.tensor("head.bias").start = [0.0, 0.0], [1e-10, 0.0]
    assert "0.001%" in the_finding(check(evidence(run, reference=run))).seen


def test_weight_decay_alone_is_no_learning():
    run = flat().multiply("gradients", 0)
    assert "every gradient is zero" in the_finding(check(evidence(run, reference=run))).seen


def test_a_suite_may_say_that_its_loss_need_not_fall():
    assert said(flat(1e-5), must_learn=False) == []


def test_a_real_run_whose_rate_is_too_small_to_learn(lab, fewer_twins):
    command = "python mlp.py lr=1e-7"
    baseline = record(lab.jobs(reference={"command": command}), ["fp16"], must_learn=False)
    result = lab.judge(command, command, baseline=baseline)
    assert (result.outcome, summary(result.findings)) == ("passed", WARNING)


STAGES = """
import torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(32, 4)
for width, steps in ((8, 3), (16, 50)):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(steps):
        optimizer.zero_grad(); (model(x) - x).square().mean().backward(); optimizer.step()
    kept = optimizer if width == 8 else kept
"""


def test_a_real_first_stage_warns_and_is_an_error_under_strict(lab, fewer_twins):
    (lab.programs / "stages.py").write_text(STAGES)
    loose, strict = (lab.judge(*["python stages.py"] * 2, suite={"steps": 3}, strict=x) for x in (False, True))
    assert (loose.outcome, summary(loose.findings)) == ("passed", WARNING)
    assert (strict.outcome, "first stage of 3 steps" in strict.reason) == ("error", True)


@pytest.mark.slow
def test_check_counts_the_steps_that_follow_a_first_stage(cli, tmp_path):
    (tmp_path / "stages.py").write_text(STAGES)
    done = cli("check", "--quick", "--precision", "bf16", "--", "python", "stages.py")
    assert (done.returncode, "ends by itself" in done.stdout) == (0, False), done.stdout
    (warning,) = cli.results()["bf16"]["findings"]
    assert (warning["cause"], "50 steps" in warning["seen"]) == ("inconclusive", True)
