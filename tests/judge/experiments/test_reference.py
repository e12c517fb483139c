"""Inputs that depend on the weights, faults in the data, and dropout masks that cannot be compared."""

from dataclasses import replace

import pytest
from chosen_experiments import only_experiments

from convcheck.baseline.model import Baseline
from convcheck.baseline.store import dumps, loads
from convcheck.judge.evidence import Evidence
from convcheck.judge.experiments.feedback import WeightDependentInputs
from convcheck.judge.experiments.reference import (
    Replay,
    ReplayWithOverflows,
    explain_different_dropout_masks,
    find_kernel_with_own_dropout,
)
from convcheck.judge.jobs import Variation
from convcheck.trace.events import Headroom, Opaque, Step
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import UNDERFLOW_LIMIT

SHORT = {"steps": 12, "must_learn": False}


def judged(lab, kind, words, **options):
    return lab.judge(f"python feedback.py {kind} {words}", f"python feedback.py {kind}", SHORT, **options)


def uncalibrated(baseline):
    old = loads(dumps(baseline))
    for record in old.reference.records:
        record.data = {key: replace(x, exact=True) for key, x in record.data.items()}
        record.targets, record.sporadic = {}, []
    return old


@pytest.mark.slow
def test_a_carried_state_is_left_out_and_the_samples_are_still_compared(lab, fewer_twins):
    old = uncalibrated(lab.baseline("python feedback.py carried", **SHORT))
    for baseline in (None, old):
        healthy = judged(lab, "carried", "fp16 skips", baseline=baseline)
        assert healthy.outcome == "passed"
        assert [x.check for x in healthy.not_checked if "data" in x.check] == ["some of the data"]
        assert judged(lab, "carried", "other_data", baseline=baseline).cause == "data"


@pytest.mark.slow
def test_labels_that_a_matmul_made_before_training_are_compared_unless_the_case_rounds_them(lab, fewer_twins):
    assert judged(lab, "taught", "bf16 other_labels").cause == "data"
    assert judged(lab, "taught", "bf16 half_labels").outcome == "passed"


@pytest.mark.slow
def test_skipped_steps_are_replayed_on_an_optimizer_that_needs_every_gradient(lab, fewer_twins):
    result = judged(lab, "plain signs", "fp16 skips")
    assert result.skipped_steps and result.replay_folder
    assert (result.outcome, result.findings) == ("passed", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "outcome"), [("guarded", "passed"), ("unguarded", "failed"), ("asserting", "failed")]
)
@only_experiments(Replay, ReplayWithOverflows)
def test_only_a_harmless_reaction_to_an_overflow_is_replayed(lab, fewer_twins, words, outcome):
    """The reference shares the case's code. With `asserting`, it crashes on a gradient that is not finite."""
    result = lab.judge(f"python own_state.py fp16 {words}", f"python own_state.py {words}", SHORT)
    assert (result.outcome, result.skipped_steps) == (outcome, [2])
    assert (result.band_used < 1) == (outcome == "passed")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sampled", "experts"])
@pytest.mark.parametrize("words", ["bf16", "fp16 skips"])
def test_sampled_actions_and_idle_experts_pass(lab, fewer_twins, kind, words):
    for baseline in (None, uncalibrated(lab.baseline(f"python feedback.py {kind}", words.split()[:1], **SHORT))):
        assert judged(lab, kind, words, baseline=baseline).failures == []


@pytest.mark.slow
@only_experiments()
def test_frozen_experts_fail(lab, fewer_twins):
    assert judged(lab, "experts", "bf16 frozen_experts").cause == "missing-gradient"


def test_a_side_loss_neither_looks_like_underflow_nor_hides_it(lab):
    def most_lost(words):
        jobs = lab.jobs(steps=2, reference={"command": f"python feedback.py side_loss fp16 {words}"})
        (trace,) = jobs.rerun("probe", jobs.suite.reference, Variation(eager=True)).ranks
        return max(lost for lost, _ in trace.probed(Headroom)[0].tensors.values())

    assert most_lost("") < UNDERFLOW_LIMIT < most_lost("no_scale")


@pytest.mark.slow
def test_a_side_loss_at_the_wrong_scale_fails(lab, fewer_twins):
    assert judged(lab, "side_loss", "fp16").findings == []
    with only_experiments():
        assert judged(lab, "side_loss", "fp16 unscaled_side_loss").failures[0].where.startswith("gate.")


@only_experiments(WeightDependentInputs)
def test_labels_of_other_samples_fail(lab):
    result = lab.mlp("at=3 'do=y = y.roll(1)'")
    assert (result.cause, result.failures[0].step) == ("data", 3)


@only_experiments()
def test_intended_data_do_not_excuse_label_smoothing(lab):
    code = "plain = functional.cross_entropy; functional.cross_entropy = lambda *x: plain(*x, label_smoothing=0.2)"
    result = lab.mlp(f"at=3 'do={code}'", intended=["data"])
    assert (result.outcome, result.intended, result.not_checked) == ("failed", [], [])


@only_experiments()
def test_targets_of_a_hand_written_loss_are_listed_as_not_checked_only_with_intended_data(lab):
    words = "at=1 'do=functional.cross_entropy = lambda x, y: -x.log_softmax(1).gather(1, y[:, None]).mean()'"
    for intended, listed in (([], []), (["data"], ["targets"])):
        result = lab.mlp(words, intended=intended)
        assert (result.outcome, [x.check for x in result.not_checked]) == ("passed", listed)


@pytest.mark.parametrize("mode", ["eval", "train"])
@only_experiments()
def test_an_evaluation_without_no_grad_is_not_reported_as_different_data(lab, mode):
    result = lab.mlp(f"at=3 'do=bare.{mode}(); loss_of(inputs[:9], targets[:9]); bare.train()'")
    assert (result.outcome, result.findings) == ("passed", [])


def test_inputs_that_depend_on_the_weights_are_detected_even_if_all_twins_agree(lab, fewer_twins):
    """The inputs depend on whether the first bias has changed. It has in every twin, but not after skipped steps."""
    code = "'do=start = bare.first.bias.detach().clone(); plain = loss_of; "
    code += "loss_of = lambda x, y: plain(x + (bare.first.bias != start).any(), y)'"
    result = lab.judge(
        f"python mlp.py fp16 scale=1048576 at=1 {code}", f"python mlp.py at=1 {code}", suite={"steps": 12}
    )
    assert (result.failures, [x.check for x in result.not_checked]) == ([], ["data"])


def trace(kernel=None, **more):
    return Trace(records=[Step(step=1, notes={"attention_dropout": kernel} if kernel else {})], **more)


def evidence(case, reference, *intended):
    return Evidence([case], Baseline("suite", {}, {}, reference, {}, {}, 0), "bf16", frozenset(intended))


@pytest.mark.parametrize(
    ("ours", "theirs", "intended", "comparable"),
    [
        ("flash", "math", [], False),
        ("math", "math", [], True),
        (None, "math", [], True),  # if only one run has dropout, the checks report that
        ("flash", None, [], True),
        ("flash", "math", ["data"], True),  # this case has no bands anyway
    ],
)
def test_runs_are_not_comparable_only_if_different_kernels_apply_their_dropout(ours, theirs, intended, comparable):
    assert (explain_different_dropout_masks(evidence(trace(ours), trace(theirs), *intended)) is None) == comparable


@pytest.mark.parametrize(
    ("reshapes", "drew", "named"), [(False, True, True), (True, True, False), (False, False, False)]
)
def test_an_extensions_attention_is_suspected_if_the_forward_draws_random_numbers(reshapes, drew, named):
    case = trace(probes=[Opaque(name="FlashAttnFunc", dtypes=["bfloat16"], reshapes=reshapes)], drew_random=drew)
    assert ("FlashAttnFunc" in (find_kernel_with_own_dropout(evidence(case, trace())) or "")) == named
