from dataclasses import replace

import pytest
from made_up import RUNNING_MEAN, evidence, healthy, summary, the_finding

from convcheck.judge.checks.model import (
    check_buffers,
    check_parameters,
    check_stale_optimizer,
    check_starting_weights,
    check_train_mode,
)
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case
from convcheck.trace.events import Call, Masters, Tensor

OTHER_START = [("starting-weights", 1, "head.bias", "failure")]


def starting_from(sketch):
    run = healthy()
    run.tensor("head.bias").start = sketch
    return run


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([100.0, 0.29], [100.0, 0.0], []),  # a projection may move by 3% of the norm
        ([100.0, 0.31], [100.0, 0.0], OTHER_START),
        ([9.71**2, 0.0], [100.0, 0.0], []),  # and so may the norm
        ([9.69**2, 0.0], [100.0, 0.0], OTHER_START),
        ([0.0, 0.9e-6], [0.0, 0.0], []),
        ([0.0, 1.1e-6], [0.0, 0.0], OTHER_START),
        ([], [100.0, 0.0], []),  # a tensor on the meta device has no values
    ],
)
def test_starting_weights_may_differ_by_their_rounding(ours, theirs, expected):
    assert summary(check_starting_weights(evidence(starting_from(ours), reference=starting_from(theirs)))) == expected


def test_a_tensor_that_only_one_side_has_is_left_to_another_check():
    run = healthy()
    del run.models[0].tensors["head.bias"]
    assert (
        summary(check_starting_weights(evidence(run)))
        == summary(check_starting_weights(evidence(healthy(), reference=run)))
        == []
    )


@pytest.mark.parametrize(("step", "of_masters"), [(1, True), (20, False)])
def test_masters_that_were_copied_before_the_weights_were_loaded(step, of_masters):
    run = starting_from([100.0, 9.0]).with_probes(Masters(step=step, apart={"head.bias": 1.4}))
    findings = diagnose(evidence(run, reference=starting_from([100.0, 0.0]))).findings
    assert ("Copy the model into its master" in findings[0].message) == of_masters
    assert ("stale-weights" in [x.cause for x in findings]) != of_masters


@pytest.mark.parametrize(
    ("theirs", "words"),
    [(None, "not quantised"), ("NF4Tensor", "different values")],
)
def test_a_quantised_base_is_part_of_the_model(theirs, words):
    run, reference = starting_from([100.0, 1.0]), starting_from([100.0, 0.0])
    run.tensor("head.bias").quantised, reference.tensor("head.bias").quantised = "NF4Tensor", theirs
    (finding,) = check_starting_weights(evidence(run, reference=reference))
    assert (finding.where, "NF4Tensor" in finding.seen, words in finding.seen) == ("head.bias", True, True)


def parameter_findings(run, **options):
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


def test_the_references_parameters_pass():
    assert parameter_findings(healthy("fp16", skipped=[1, 9])) == []
    assert summary(check_stale_optimizer(evidence(healthy()))) == []


def test_another_shape():
    run = healthy()
    run.tensor("head.bias").shape = [10]
    assert parameter_findings(run) == [("parameters", 1, "head.bias", "failure")]
    assert the_finding(check_parameters(evidence(run))).expected == "[256]"


def test_ties_must_be_the_references():
    tied = without("head.weight")
    tied.tensor("first.weight").tied = ["head.weight"]
    assert parameter_findings(tied, reference=tied) == []
    assert (
        parameter_findings(tied)[0]
        == parameter_findings(healthy(), reference=tied)[0]
        == ("parameters", 1, "first.weight", "failure")
    )
    assert "not in this run" in next(check_parameters(evidence(healthy(), reference=tied))).seen
    assert "but not in the reference" in next(check_parameters(evidence(tied))).seen


@pytest.mark.parametrize("since", [1, 8])
def test_a_missing_gradient_is_dated(since):
    assert parameter_findings(without_gradient("head.bias", range(since, 21))) == [
        ("missing-gradient", since, "head.bias", "failure")
    ]


def test_a_gradient_may_be_missing_where_the_references_is_missing_or_zero():
    run = without_gradient("head.bias", [4])
    assert parameter_findings(run, reference=run) == []
    assert parameter_findings(run, reference=healthy().multiply("gradients", 0, since=4, until=4)) == []


def test_a_skipped_step_needs_no_gradient():
    assert parameter_findings(without_gradient("head.bias", [4], skipped=[4])) == []


def test_only_a_tensor_that_is_frozen_throughout_can_be_intended():
    assert parameter_findings(without_gradient("head.bias"), intended=["parameters"]) == []
    late = without_gradient("head.bias", range(8, 21))
    assert parameter_findings(late, intended=["parameters"]) == [("missing-gradient", 8, "head.bias", "failure")]


def test_a_tensor_that_is_absent():
    assert parameter_findings(without("head.bias")) == [("parameters", 1, "head.bias", "failure")]


def test_a_further_tensor_is_dated_by_its_first_gradient():
    thawed = without_gradient("head.bias", range(1, 8))
    assert parameter_findings(thawed, reference=without_gradient("head.bias")) == [
        ("parameters", 8, "head.bias", "failure")
    ]


def unheld(**orphan):
    run = without_gradient("head.bias")
    run.tensor("head.bias").group = None
    if orphan:
        run.models[0].tensors["old"] = Tensor(shape=[256], dtype="float32", group=0, **orphan)
    return run


def test_a_tensor_that_no_optimizer_holds():
    assert parameter_findings(unheld()) == [("parameters", 1, "head.bias", "failure")]
    assert summary(check_stale_optimizer(evidence(unheld()))) == []


def test_an_optimizer_that_holds_replaced_tensors():
    assert summary(check_stale_optimizer(evidence(unheld(in_model=False)))) == [
        ("stale-optimizer", 1, "head.bias", "failure")
    ]


def test_two_stale_optimizers_are_each_reported_with_their_line():
    run = unheld(in_model=False)
    run.models = [replace(run.models[0], optimizer=x, built=Call(source=f"train.py:{x + 7}")) for x in (0, 1)]
    assert [x.source for x in check_stale_optimizer(evidence(run))] == ["train.py:7", "train.py:8"]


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
def test_an_expert_may_go_without_a_token_once_a_peer_has(shown):
    reference = with_experts(**shown)
    assert parameter_findings(with_experts(first=[3, 4, 5, 9]), reference=reference) == []
    assert parameter_findings(with_experts(first=[3, 4, 5, 6]), reference=reference) == missing(3)
    assert parameter_findings(with_experts(first=[3], second=[3], last=[3]), reference=reference) == missing(3)


@pytest.mark.parametrize("idle", [{}, {"last": range(1, 9)}, {"first": [9], "second": [9], "last": [9]}])
def test_tensors_that_are_steady_or_thawed_or_rest_together_are_no_experts(idle):
    run = with_experts(**idle | {"first": [3, *idle.get("first", [])]})
    assert parameter_findings(run, reference=with_experts(**idle)) == missing(3)


def test_steps_at_which_the_twins_disagree_do_not_count():
    assert parameter_findings(with_experts(last=range(3, 9)), reference=with_experts(sporadic=[4, 5, 6])) == []


def test_an_expert_that_the_reference_never_uses_may_get_a_token():
    assert parameter_findings(with_experts(), reference=with_experts(first=range(1, 21), sporadic=[15])) == []


def test_experts_excuse_no_other_tensor():
    run = with_experts()
    del run.at(3).gradients["head.bias"]
    assert parameter_findings(run, reference=with_experts(sporadic=[15])) == missing(3, "head.bias")


def test_a_run_that_has_already_departed_routes_in_its_own_way():
    run = with_experts(first=range(9, 21)).multiply("loss", 2, since=3)
    assert parameter_findings(run, reference=with_experts(sporadic=[15])) == []


def in_eval(*names, since=1, **options):
    run = healthy(**options)
    for record in run.since(since):
        record.eval_modules = list(names)
    return run


def test_the_references_modes_pass():
    assert summary(check_train_mode(evidence(healthy()))) == []


def test_a_module_that_is_left_in_eval_mode():
    verdicts = list(check_train_mode(evidence(in_eval("norm", "drop", since=6))))
    assert summary(verdicts) == [("mode", 6, "norm", "failure")]
    assert the_finding(verdicts).expected == "train"


def test_a_module_that_the_reference_keeps_in_eval_mode():
    verdicts = list(check_train_mode(evidence(in_eval("norm"), reference=in_eval("norm", "drop"))))
    assert summary(verdicts) == [("mode", 1, "drop", "failure")]
    assert the_finding(verdicts).expected == "eval"


def test_a_wrapper_may_change_the_names():
    assert summary(check_train_mode(evidence(in_eval("net.norm"), reference=in_eval("norm")))) == []


def test_two_models_may_give_a_module_the_same_name():
    assert summary(check_train_mode(evidence(in_eval("norm", "norm"), reference=in_eval("norm")))) == [
        ("mode", 1, "norm", "failure")
    ]


def own_in_eval(*names, since=1):
    run = healthy()
    for record in run.since(since):
        record.other_eval_modules = list(names)
    return run


@pytest.mark.parametrize(
    ("since", "signal", "leaves_at", "is_cause"),
    [
        (6, "gradients", 6, True),
        (1, "loss", 1, True),
        (6, "loss", 21, False),
        (6, "loss", 12, False),
        (1, "gradients", 1, False),
    ],
)
def test_a_module_that_may_ignore_its_mode_is_the_cause_only_if_it_has_an_effect(since, signal, leaves_at, is_cause):
    run = own_in_eval("block", since=since).multiply(signal, 1.5, since=leaves_at)
    assert summary(check_train_mode(evidence(run))) == [("mode", since, "block", "failure")] * is_cause


def test_an_older_baseline_lists_the_programs_own_modules_with_torchs():
    old = in_eval("block")
    assert summary(check_train_mode(evidence(own_in_eval("net", "net.block"), reference=old))) == []
    assert summary(check_train_mode(evidence(own_in_eval("net"), reference=old))) == [("mode", 1, "block", "failure")]


def test_a_skipped_step_says_nothing():
    assert summary(check_train_mode(evidence(in_eval("norm", since=6, skipped=[6])))) == [
        ("mode", 7, "norm", "failure")
    ]


def kept_in(dtype):
    run = healthy(batch_norm=True)
    run.models[0].buffers[RUNNING_MEAN] = dtype
    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_statistics_in_fp32_or_finer_pass(dtype):
    assert summary(check_buffers(evidence(kept_in(dtype)))) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_statistics_in_half_precision_fail(dtype):
    assert summary(check_buffers(evidence(kept_in(dtype)))) == [("buffers", 1, RUNNING_MEAN, "failure")]
    assert the_finding(check_buffers(evidence(kept_in(dtype)))).expected == "fp32"


def test_a_constant_may_be_in_half_precision():
    reference = healthy(batch_norm=True)
    for record in reference.records:
        record.buffers[RUNNING_MEAN] = 1.0
    assert summary(check_buffers(evidence(kept_in("float16"), reference=reference))) == []


def test_what_the_reference_keeps_in_half_precision_passes():
    assert summary(check_buffers(evidence(kept_in("float16"), reference=kept_in("float16")))) == []


def recomputing(buffers=1.0):
    run = healthy(batch_norm=True).multiply("buffers", buffers)
    run.at(1).recomputed = ["norm"]
    return run


def test_a_second_update_by_recomputation_is_named():
    assert summary(check_buffers(evidence(recomputing(1.9)))) == [("buffers", 1, "norm", "failure")]


def test_a_reference_that_does_the_same_is_silent_whether_or_not_its_baseline_says_so():
    assert summary(check_buffers(evidence(recomputing(1.9), reference=recomputing()))) == []
    assert summary(check_buffers(evidence(recomputing()))) == []
    assert (
        summary(check_buffers(evidence(recomputing().multiply("loss", 2, since=3).multiply("buffers", 2, since=5))))
        == []
    )


def test_only_the_reference_may_do_it():
    finding = the_finding(check_buffers(evidence(healthy(batch_norm=True), reference=recomputing(1.9))))
    assert finding.seen.startswith("In the reference")


def test_where_statistics_have_no_bands_it_warns():
    run = recomputing()
    run.at(1).backwards = 2
    assert summary(check_buffers(evidence(run))) == [("buffers", 1, "norm", "warning")]


@pytest.mark.parametrize(
    ("middle", "recomputed"),
    [
        ("checkpoint(bare.norm, x, use_reentrant=False)", ["norm"]),
        ("checkpoint(bare.norm, x, use_reentrant=True)", ["norm"]),
        ("checkpoint(bare.norm, x, use_reentrant=False, context_fn=lambda: (nullcontext(), still))", []),
    ],
)
def test_the_second_update_is_measured(lab, middle, recomputed):
    code = (
        "from contextlib import nullcontext; from unittest.mock import patch; "
        f"still = patch.object(bare.norm, 'momentum', 0.0); bare.middle = lambda x: {middle}"
    )
    (trace,) = lab.watch(["python", "mlp.py", "bn", "at=2", f"do={code}"]).ranks
    assert [x.recomputed for x in trace.steps] == [[], recomputed, []]


def with_fused_biases(size=512, squares=200.0):
    """Return a healthy run that keeps its two biases in one tensor."""
    run = healthy()
    tensors = run.models[0].tensors
    del tensors["first.bias"]
    tensors["biases"] = replace(tensors.pop("head.bias"), shape=[size], start=[squares, 1.0])
    for record in run.records:
        for norms in (record.gradients, record.updates):
            norms["biases"] = (norms.pop("first.bias") ** 2 + norms.pop("head.bias") ** 2) ** 0.5
    return run


def test_fused_parameters_are_named_and_pass_by_the_totals():
    fused = evidence(with_fused_biases())
    diagnosis, (note,) = diagnose(fused), [x for x in notes_on(Case(name="case"), fused) if x.kind == "unmatched"]
    assert diagnosis.findings == [] and "biases" in diagnosis.not_checked[0].check
    assert all(x in note.text for x in ("biases", "first.bias", "head.bias", "512 values"))


@pytest.mark.parametrize(
    ("changes", "cause"), [({}, "curve"), ({"squares": 203.0}, "starting-weights"), ({"size": 520}, "parameters")]
)
def test_unmatched_parameters_explain_another_loss_only_if_they_differ(changes, cause):
    assert not diagnose(evidence(with_fused_biases(**changes))).failures
    assert diagnose(evidence(with_fused_biases(**changes).multiply("loss", 1.2))).failures[0].cause == cause
