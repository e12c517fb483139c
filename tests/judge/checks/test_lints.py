import math
from dataclasses import replace

import pytest
from made_up import INPUTS, away, baseline, evidence, healthy, healthy_ranks, rerun, summary, the_finding

from convcheck.baseline import store
from convcheck.judge.checks import lints
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.evidence import Purpose
from convcheck.trace import events
from convcheck.trace.events import DoubleSoftmax, Draw, Draws, Flaws, Inputs, RepeatedShuffle, Uncleared, Unprobed

UNCLEARED = Uncleared(step=2, tensors=["first.weight", "first.bias"], left_by="last step", source="train.py:9")
DOUBLED = DoubleSoftmax(step=1, function="softmax")
UNKNOWN = ("uncleared-gradients in the reference", "not checked")


def old_baseline(reference=None):
    """A baseline without the `Flaws` event, as format 1 stored it."""
    return store.loads(store.dumps(baseline(reference)))


def reference(*causes):
    return healthy().with_probes(Flaws(causes=list(causes)))


def findings(*ranks, **keys):
    return summary(lints.check_lints(evidence(*ranks, **{"reference": reference()} | keys)))


def test_a_healthy_run_has_nothing_to_say_with_any_baseline():
    assert findings(healthy()) == findings(healthy(), baseline=old_baseline()) == []


def test_it_fails_a_case_that_alone_has_it_and_warns_where_the_reference_does():
    run = healthy().with_probes(UNCLEARED)
    assert findings(run, reference=reference("double-softmax")) == [
        ("uncleared-gradients", 2, "first.weight", "failure")
    ]
    (shared,) = diagnose(evidence(run, reference=reference("uncleared-gradients"))).findings
    assert (shared.severity, shared.source) == ("warning", "train.py:9")


def test_uncleared_gradients_of_other_tensors_are_another_fault_and_those_of_the_same_are_an_echo():
    echo = replace(UNCLEARED, step=3, source="train.py:15")
    other = replace(UNCLEARED, step=3, tensors=["head.bias"], source="train.py:20")
    given = evidence(healthy().with_probes(UNCLEARED, echo, other), reference=reference())
    assert [x.source for x in diagnose(given).failures] == ["train.py:9", "train.py:20"]


def test_a_double_softmax_is_reported_once_for_each_line():
    events = [DOUBLED, *(replace(DOUBLED, step=2, source=f"train.py:{line}") for line in (4, 4, 8))]
    given = evidence(healthy().with_probes(*events), reference=reference())
    assert [x.source for x in diagnose(given).failures] == ["train.py:4", "train.py:8"]


@pytest.mark.parametrize("in_reference", [[], ["uncleared-gradients"]])
def test_it_can_be_intended(in_reference):
    given = evidence(
        healthy().with_probes(UNCLEARED), reference=reference(*in_reference), intended=["uncleared-gradients"]
    )
    assert diagnose(given).findings == []


@pytest.mark.parametrize(
    ("part", "since", "severity"),
    [("gradients", 2, "suspect"), ("gradients", 1, "warning"), ("gradients", 3, "warning"), ("loss", 2, "warning")],
)
def test_with_a_baseline_that_does_not_say_it_is_blamed_only_at_the_first_divergence(part, since, severity):
    run = healthy().with_probes(UNCLEARED).multiply(part, away(100), since)
    assert findings(run, baseline=old_baseline()) == [("uncleared-gradients", 2, "first.weight", severity), UNKNOWN]


def test_with_a_baseline_that_does_not_say_a_case_inside_its_bands_is_warned():
    run = healthy().with_probes(UNCLEARED)
    assert findings(run, baseline=old_baseline()) == [("uncleared-gradients", 2, "first.weight", "warning"), UNKNOWN]


def test_a_compiled_double_softmax_is_seen_in_the_eager_rerun_with_its_line():
    eager = healthy().with_probes(DOUBLED, replace(DOUBLED, step=2, source="lib.py:3", caller="train.py:7"))
    given = evidence(healthy(), reference=reference(), reruns=[rerun(Purpose.PROBES, eager)])
    finding = the_finding(lints.check_lints(given))
    assert (finding.cause, finding.step, finding.source) == ("double-softmax", 1, "lib.py:3")
    assert "called from train.py:7" in finding.message


def test_a_probe_that_broke_is_due():
    run = healthy().with_probes(Unprobed(probe="double softmax", step=1, reason="it broke", rerun=False))
    assert findings(run) == [("double-softmax", "due")]


def with_batches(run, number_of):
    for record in run.records:
        record.data = {INPUTS: Inputs(rows=64, sketch=[1024.0, 5.0 * number_of(record.step)])}
    return run


def in_epochs(steps):
    return with_batches(healthy(), lambda step: (step - 1) % steps)


def shuffle(steps, size, **fields):
    return RepeatedShuffle(first_step=1, step=1 + steps, size=size, **fields)


def is_repeated(run, *events):
    other = with_batches(reference(), lambda step: -step)
    return [row[0] for row in findings(run.with_probes(*events), reference=other)] == ["repeated-epochs"]


def test_epochs_that_repeat_are_a_fault_only_under_a_shuffle():
    assert is_repeated(in_epochs(4), shuffle(4, 256))
    assert not is_repeated(in_epochs(4))
    assert not is_repeated(healthy(), shuffle(4, 256))
    assert not is_repeated(replace(healthy(), resumed_after=[4]), shuffle(4, 256, sampler="RandomSampler"))


def test_an_epoch_needs_two_batches():
    assert is_repeated(in_epochs(2), shuffle(2, 128, sampler="RandomSampler"))
    assert not is_repeated(in_epochs(1), shuffle(1, 64, sampler="RandomSampler"))
    assert not is_repeated(in_epochs(1), shuffle(4, 256))


def test_a_shuffle_of_fewer_samples_than_the_epoch_has_is_not_its_order():
    assert not is_repeated(in_epochs(4), shuffle(4, 255))
    assert is_repeated(in_epochs(4), shuffle(4, 5000))  # an epoch that is cut short


@pytest.mark.parametrize(("size", "expected"), [(255, False), (256, True), (319, True), (320, False)])
def test_augmented_batches_repeat_if_one_sampler_orders_as_many_samples_as_the_epoch_has(size, expected):
    assert is_repeated(healthy(), shuffle(4, size, sampler="DistributedSampler")) is expected


@pytest.mark.parametrize(("gap", "expected"), [(0.9e-5, True), (1.1e-5, False)])
def test_batches_repeat_up_to_the_order_of_their_sums(gap, expected):
    run = in_epochs(4)
    run.at(6).data[INPUTS].sketch[1] += gap * math.sqrt(1024)
    assert is_repeated(run, shuffle(4, 256)) is expected


def test_any_shuffler_is_caught_where_the_reference_goes_on_to_other_batches():
    going_on = with_batches(healthy(), lambda step: step - 1)
    assert findings(in_epochs(4), reference=going_on) == [("repeated-epochs", 5, None, "failure")]
    assert findings(in_epochs(4), reference=in_epochs(4)) == []
    assert findings(replace(in_epochs(4), resumed_after=[4]), reference=going_on) == []


def test_a_reference_with_the_same_batches_shares_it_whatever_its_baseline_says():
    run = in_epochs(4).with_probes(shuffle(4, 256))
    assert findings(run, reference=in_epochs(4).with_probes(Flaws(causes=[]))) == [
        ("repeated-epochs", 5, None, "shared")
    ]


def draw(**fields):
    return Draw(**{"distribution": "normal", "shape": [32, 16], "count": 1, "state": "a", "source": "x.py:4"} | fields)


def drawing(*draws, steps=(2, 3), inputs=((32, 16),)):
    events = [Draws(step=step, draws=list(draws), inputs=list(map(list, inputs))) for step in steps]
    return [run.with_probes(*events) for run in healthy_ranks()]


@pytest.mark.parametrize(
    "drawn",
    [draw(), draw(distribution="integer", shape=[32], is_input=True), draw(shape=[16], count=32, in_dataset=True)],
)
def test_the_same_draw_for_each_ranks_own_batch_fails(drawn):
    assert findings(*drawing(drawn)) == [("duplicate-noise", 2, "rank 1", "failure")]


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(drawing(draw(shape=[64, 16])), id="for the global batch"),
        pytest.param(drawing(draw(shape=[32, 16, 8]), inputs=[(32, 8, 8)]), id="for a global batch that comes second"),
        pytest.param(drawing(draw(shape=[16], count=64, in_dataset=True)), id="for every rank's samples"),
        pytest.param(drawing(draw(distribution="integer", shape=[32])), id="indices"),
        pytest.param(drawing(draw(), draw(shape=[256])), id="for weights"),
        pytest.param(drawing(draw(), steps=[2]), id="once"),
        pytest.param([drawing(draw())[0], drawing(draw(state="b"))[1]], id="from other seeds"),
        pytest.param([replace(x, data_group=0) for x in drawing(draw())], id="in one data-parallel group"),
        pytest.param([replace(x, records=healthy().records) for x in drawing(draw())], id="for the same samples"),
    ],
)
def test_draws_that_ranks_may_share(ranks):
    assert findings(*ranks) == []


def test_noise_is_drawn_for_each_micro_batch():
    ranks = drawing(draw(shape=[16, 16], count=2))
    for record in (x for run in ranks for x in run.records):
        record.backwards = 2
    assert [row[0] for row in findings(*ranks)] == ["duplicate-noise"]


def test_a_reference_of_one_rank_cannot_share_duplicate_noise():
    assert findings(*drawing(draw()), baseline=old_baseline())[0][-1] == "failure"
    assert findings(*drawing(draw()), baseline=old_baseline(replace(healthy(), world=2)))[0][-1] == "warning"


def test_a_program_with_no_optimizer_is_not_told_to_call_zero_grad():
    run = healthy().with_probes(UNCLEARED)
    run.models[0].optimizer_class = events.BY_HAND
    assert "`p.grad = None`" in lints.collect_lints([run])[0].remedy
