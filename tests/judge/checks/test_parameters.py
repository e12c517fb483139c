import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.model import check_parameters, check_stale_optimizer
from convcheck.trace.events import Tensor


def said(run, **options):
    return summary(check_parameters(evidence(run, **options)))


def without_gradient(name, steps=range(1, 21), **options):
    run = healthy(**options)
    for step in steps:
        del run.at(step).gradients[name], run.at(step).updates[name]
    return run


def without(name):
    run = without_gradient(name)
    del run.models[0].tensors[name]
    return run


def test_healthy():
    assert said(healthy("fp16", skipped=[1, 9])) == []
    assert summary(check_stale_optimizer(evidence(healthy()))) == []


def test_another_shape():
    run = healthy()
    run.tensor("head.bias").shape = [10]
    assert said(run) == [("parameters", 1, "head.bias", "failure")]
    assert the_finding(check_parameters(evidence(run))).expected == "[256]"


def test_ties_must_be_the_references():
    tied = without("head.weight")
    tied.tensor("first.weight").tied = ["head.weight"]
    assert said(tied, reference=tied) == []
    assert said(tied)[0] == said(healthy(), reference=tied)[0] == ("parameters", 1, "first.weight", "failure")
    assert "in the reference, but not here" in next(check_parameters(evidence(healthy(), reference=tied))).seen
    assert "but not in the reference" in next(check_parameters(evidence(tied))).seen


@pytest.mark.parametrize("since", [1, 8])
def test_a_missing_gradient_is_dated(since):
    assert said(without_gradient("head.bias", range(since, 21))) == [
        ("missing-gradient", since, "head.bias", "failure")
    ]


def test_a_gradient_may_be_missing_where_the_references_is_missing_or_zero():
    run = without_gradient("head.bias", [4])
    assert said(run, reference=run) == []
    assert said(run, reference=healthy().multiply("gradients", 0, since=4, until=4)) == []


def test_a_skipped_step_needs_no_gradient():
    assert said(without_gradient("head.bias", [4], skipped=[4])) == []


def test_only_a_tensor_that_is_frozen_throughout_can_be_intended():
    assert said(without_gradient("head.bias"), intended=["parameters"]) == []
    late = without_gradient("head.bias", range(8, 21))
    assert said(late, intended=["parameters"]) == [("missing-gradient", 8, "head.bias", "failure")]


def test_a_tensor_that_is_absent():
    assert said(without("head.bias")) == [("parameters", 1, "head.bias", "failure")]


def test_a_further_tensor_is_dated_by_its_first_gradient():
    thawed = without_gradient("head.bias", range(1, 8))
    assert said(thawed, reference=without_gradient("head.bias")) == [("parameters", 8, "head.bias", "failure")]


def unheld(**orphan):
    run = without_gradient("head.bias")
    run.tensor("head.bias").group = None
    if orphan:
        run.models[0].tensors["old"] = Tensor(shape=[256], dtype="float32", group=0, **orphan)
    return run


def test_a_tensor_that_no_optimizer_holds():
    assert said(unheld()) == [("parameters", 1, "head.bias", "failure")]
    assert summary(check_stale_optimizer(evidence(unheld()))) == []


def test_an_optimizer_that_holds_replaced_tensors():
    assert summary(check_stale_optimizer(evidence(unheld(in_model=False)))) == [
        ("stale-optimizer", 1, "head.bias", "failure")
    ]


def test_tensors_outside_the_model_that_get_gradients_are_not_stale():
    assert summary(check_stale_optimizer(evidence(unheld(in_model=False, held_gradient=True)))) == []


def test_a_tensor_that_the_reference_does_not_train_either_is_not_missed():
    run = unheld(in_model=False)
    assert summary(check_stale_optimizer(evidence(run, reference=run))) == []


EXPERTS = [f"experts.{index}.weight" for index in range(3)]


def with_experts(sporadic=(), **idle):
    """`first=[3]` gives the first expert no token at step 3. The twins disagree on the last at the `sporadic` steps."""
    run = healthy()
    for name, nth in zip(EXPERTS, ("first", "second", "last"), strict=True):
        run.models[0].tensors[name] = Tensor(shape=[4, 4], dtype="float32", group=0)
        for record in (x for x in run.records if x.step not in idle.get(nth, ())):
            record.gradients[name] = 1e-3
    for step in sporadic:
        run.at(step).sporadic = EXPERTS[-1:]
    return run


def missing(step, name=EXPERTS[0]):
    return [("missing-gradient", step, name, "failure")]


@pytest.mark.parametrize("shown", [{"sporadic": [15]}, {"last": [15]}], ids=["by a twin", "by the reference"])
def test_an_expert_may_go_without_a_token_once_its_like_has(shown):
    reference = with_experts(**shown)
    assert said(with_experts(first=[3, 4, 5, 9]), reference=reference) == []
    assert said(with_experts(first=[3, 4, 5, 6]), reference=reference) == missing(3)
    assert said(with_experts(first=[3], second=[3], last=[3]), reference=reference) == missing(3)


@pytest.mark.parametrize("idle", [{}, {"last": range(1, 9)}, {"first": [9], "second": [9], "last": [9]}])
def test_tensors_that_are_steady_or_thawed_or_rest_together_are_no_experts(idle):
    run = with_experts(**idle | {"first": [3, *idle.get("first", [])]})
    assert said(run, reference=with_experts(**idle)) == missing(3)


def test_steps_at_which_the_twins_disagree_do_not_count():
    assert said(with_experts(last=range(3, 9)), reference=with_experts(sporadic=[4, 5, 6])) == []


def test_an_expert_that_the_reference_never_uses_may_get_a_token():
    assert said(with_experts(), reference=with_experts(first=range(1, 21), sporadic=[15])) == []


def test_experts_excuse_no_other_tensor():
    run = with_experts()
    del run.at(3).gradients["head.bias"]
    assert said(run, reference=with_experts(sporadic=[15])) == missing(3, "head.bias")


def test_a_run_that_has_already_departed_routes_in_its_own_way():
    run = with_experts(first=range(9, 21)).multiply("loss", 2, since=3)
    assert said(run, reference=with_experts(sporadic=[15])) == []
