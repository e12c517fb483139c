import pytest
from made_up import evidence, healthy, summary

from convcheck.judge.checks.gradient_scale import check_accumulation
from convcheck.judge.diagnosis import diagnose
from convcheck.trace.events import Call


def cleared(count, step=1):
    run = healthy()
    for record in run.records:
        record.backwards, record.cleared_backwards = 4, count if record.step == step else 0
    return run


def said(run, reference):
    return summary(check_accumulation(evidence(run, reference=reference)))


def test_gradients_that_are_cleared_too_early_lead_over_a_guess_at_their_factor():
    seen = evidence(cleared(3).multiply("gradients", 1 / 4), reference=cleared(0))
    assert summary(check_accumulation(seen)) == [("gradient-scale", 1, None, "failure")]
    assert "zero_grad is called after 3 of this step's 4" in diagnose(seen).findings[0].message


@pytest.mark.parametrize("in_reference", [3, None], ids=["as in a GAN", "an older baseline"])
def test_the_reference_must_be_known_to_clear_none(in_reference):
    assert said(cleared(3).multiply("gradients", 1 / 4), cleared(in_reference)) == []


def test_it_counts_only_where_the_gradients_first_part():
    assert said(cleared(3), cleared(0)) == []
    assert said(cleared(3).multiply("loss", 2), cleared(0)) == []
    assert said(cleared(3, step=2).multiply("gradients", 1 / 4), cleared(0)) == []


@pytest.mark.parametrize(
    ("clear", "count"),
    [("pass", 0), ("optimizer.zero_grad()", 1), ("net.zero_grad()", 1), ("nn.Linear(1, 1).zero_grad()", 0)],
)
def test_a_real_program_is_counted(lab, clear, count):
    backward = f"backward=loss.backward(); {clear}; criterion(model(-x), y).backward()"
    trace = lab.watch(f"python flawed.py '{backward}'", steps=2).ranks[0]
    assert [(x.backwards, x.cleared_backwards) for x in trace.records] == [(2, count)] * 2
    assert ["zero_grad" in x.calls for x in trace.records] == [bool(count)] * 2


def test_the_call_of_zero_grad_is_named():
    run = cleared(3).multiply("gradients", 1 / 4)
    run.at(1).calls = {"zero_grad": Call(source="train.py:9")}
    (finding,) = check_accumulation(evidence(run, reference=cleared(0)))
    assert finding.source == "train.py:9"
