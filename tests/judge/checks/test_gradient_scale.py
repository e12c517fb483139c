import math
from dataclasses import replace

import pytest
from made_up import TENSORS, away, baseline, evidence, healthy, healthy_ranks, summary, the_finding

from convcheck.judge.checks.gradient_scale import check_accumulation, check_common_factor
from convcheck.judge.diagnosis import diagnose
from convcheck.trace.events import BY_HAND, Call, Clip
from convcheck.trace.signals import GRADIENT


def causes(run, **options):
    return [row[0] for row in summary(check_common_factor(evidence(run, **options)))]


def remedy(*ranks):
    return the_finding(check_common_factor(evidence(*ranks))).remedy


def with_factors(*factors):
    run = healthy()
    for name, factor in zip(TENSORS, factors, strict=True):
        run.multiply("gradients", factor, only=[name])
    return run


@pytest.mark.parametrize(("part", "cause"), [("gradients", "gradient-scale"), ("updates", "update-scale")])
def test_a_factor_counts_once_it_leaves_the_bands(part, cause):
    assert causes(healthy().multiply(part, away(11.8), since=4)) == []
    run = healthy().multiply(part, away(12.2), since=4)
    assert summary(check_common_factor(evidence(run))) == [(cause, 4, "first.weight", "failure")]


def test_it_says_whether_all_tensors_have_the_factor():
    every = the_finding(check_common_factor(evidence(with_factors(3, 3, 3, 3))))
    assert ("Every gradient is 3 times" in every.seen, every.expected) == (True, "0.5")
    some = the_finding(check_common_factor(evidence(with_factors(1, 3, 3, 3))))
    assert (some.where, "3 times" in some.seen, "3 of 4" in some.seen) == ("first.bias", True, True)


def test_half_of_the_tensors_make_no_common_factor():
    assert causes(with_factors(1, 1, 3, 3)) == []
    assert causes(healthy().multiply("updates", 3, only=TENSORS[2:])) == []


@pytest.mark.parametrize(
    ("factor", "expected"), [(1024, ["gradient-scale"]), (1 / 1024, ["gradient-scale"]), (900, [])]
)
def test_a_few_tensors_may_be_off_by_exactly_the_loss_scale(factor, expected):
    assert causes(healthy("fp16").multiply("gradients", factor, only=["head.bias"])) == expected


def test_a_whole_group_may_have_another_rate():
    run = healthy().multiply("updates", 3, only=TENSORS[2:])
    for name in TENSORS[2:]:
        run.tensor(name).group = 1
    assert causes(run) == ["update-scale"]


def test_a_tensor_that_is_too_noisy_to_tell_does_not_count_against_a_factor():
    narrow, wide = baseline(), baseline(spread=0.5).spreads["fp16"]
    spreads = narrow.spreads["fp16"] | {name: x for name, x in wide.items() if name.subject == "first.weight"}
    assert causes(with_factors(1, 1, 3, 3), baseline=replace(narrow, spreads={"fp16": spreads})) == ["gradient-scale"]


@pytest.mark.parametrize(
    ("factor", "distance", "common"), [(1.2, 0.08, True), (1.2, 0.1, False), (100, 0.49, True), (100, 0.51, False)]
)
def test_gradients_that_also_change_direction_are_not_merely_scaled(factor, distance, common):
    run = healthy().multiply("gradients", factor).turn("gradient", distance)
    assert causes(run) == (["gradient-scale"] if common else [])


def test_where_the_loss_has_the_factor_every_gradient_must():
    assert causes(with_factors(3, 3, 3, 1).multiply("loss", 3)) == []


@pytest.mark.parametrize(
    ("factors", "common"),
    [
        ((2, 2, 2, 50), True),  # three quarters agree
        ((1, 2, 2, 50), False),  # two of the three that depart
        ((1.5**0.76, 1.5, 1.5, 1.5**1.24), True),  # within a quarter of the logarithm
        ((1.5**0.74, 1.5, 1.5, 1.5**1.26), False),
        ((100 / 1.21, 100, 100, 100 * 1.21), True),  # and within 0.2 of it
        ((100 / 1.23, 100, 100, 100 * 1.23), False),
    ],
)
def test_most_tensors_must_agree_on_the_factor(factors, common):
    assert causes(with_factors(*factors)) == (["gradient-scale"] if common else [])


@pytest.mark.parametrize(("loss", "expected"), [(3.0, ["gradient-scale"]), (3.15, ["gradient-scale"]), (3.17, [])])
def test_a_loss_that_is_off_by_another_factor_means_another_forward(loss, expected):
    assert causes(with_factors(3, 3, 3, 3).multiply("loss", loss)) == expected


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (1024, "is the loss scale, 1024"),
        (1024 * 0.96, "is the loss scale, 1024"),
        (1024 * 0.94, "Look for a factor"),
        (1 / 1024, "one over the loss scale"),
        (2, "is the number of ranks, 2"),
        (1 / 2, "one over the number of ranks"),
        (3, "is the number of micro-batches, 3"),
        (1 / 3, "one over the number of micro-batches"),
    ],
)
def test_the_factor_is_named(factor, words):
    ranks = [run.multiply("gradients", factor) for run in healthy_ranks(precision="fp16")]
    ranks[0].at(1).backwards = 3
    assert words in remedy(*ranks)


@pytest.mark.parametrize(
    ("factor", "words"),
    [(2, "Look for a factor"), (1 / 2, "Look for a factor"), (1024, "the loss scale"), (1 / 1024, "the loss scale")],
)
def test_a_factor_that_comes_late_is_not_read_as_the_number_of_ranks(factor, words):
    assert words in remedy(*(run.multiply("gradients", factor, since=2) for run in healthy_ranks(precision="fp16")))


def test_a_factor_before_clipping_is_not_said_to_reach_the_optimizer():
    reference, run = healthy(), healthy().multiply("gradients", 0.8)
    for ours, theirs in zip(run.records, reference.records, strict=True):
        ours.clips, theirs.clips = [Clip(kind="2-norm", limit=1, norm=3)], [Clip(kind="2-norm", limit=1, norm=2)]
    seen = the_finding(check_common_factor(evidence(run, reference=reference))).seen
    assert "optimizer is 0.8 times" in seen and "measured is 1.5 times" in seen


def test_clipping_does_not_hide_which_tensor_is_off():
    reference, run = healthy(), healthy("fp16").multiply("gradients", 1024, only=["head.bias"])
    norm = (3 * 0.5**2 + 512**2) ** 0.5
    run.multiply("gradients", 2 / norm)
    for ours, theirs in zip(run.records, reference.records, strict=True):
        ours.clips, theirs.clips = [Clip(kind="2-norm", limit=2, norm=norm)], [Clip(kind="2-norm", limit=2, norm=1)]
    finding = the_finding(check_common_factor(evidence(run, reference=reference)))
    assert (finding.cause, finding.where) == ("gradient-scale", "head.bias")
    assert "is the loss scale" in finding.remedy


def test_an_update_of_zero():
    finding = the_finding(check_common_factor(evidence(healthy().multiply("updates", 0, only=["head.bias"]))))
    assert (finding.cause, finding.where, "is zero" in finding.seen) == ("update-scale", "head.bias", True)


def test_updates_are_no_cause_after_the_loss_has_departed():
    assert causes(healthy().multiply("updates", 2, since=4).multiply("loss", 2, since=4)) == []
    assert causes(healthy().multiply("updates", 2, since=4).multiply("loss", 2, since=5)) == ["update-scale"]


@pytest.mark.parametrize(("share", "expected"), [(0.49, ["update-scale"]), (0.51, [])])
def test_updates_are_no_cause_if_gradients_within_wide_bands_carry_half_the_factor(share, expected):
    narrow, wide = baseline(), baseline(spread=0.1).spreads["fp16"]
    spreads = narrow.spreads["fp16"] | {name: x for name, x in wide.items() if name.family == GRADIENT}
    run = healthy().multiply("updates", 2).multiply("gradients", 2**share)
    assert causes(run, baseline=replace(narrow, spreads={"fp16": spreads})) == expected


def cleared(count, step=1):
    run = healthy()
    for record in run.records:
        record.backwards, record.cleared_backwards = 4, count if record.step == step else 0
    return run


def accumulation_findings(run, reference):
    return summary(check_accumulation(evidence(run, reference=reference)))


def test_gradients_that_are_cleared_too_early_lead_over_a_guess_at_their_factor():
    seen = evidence(cleared(3).multiply("gradients", 1 / 4), reference=cleared(0))
    assert summary(check_accumulation(seen)) == [("gradient-scale", 1, None, "failure")]
    assert "3 of this step's 4" in diagnose(seen).findings[0].message


@pytest.mark.parametrize("in_reference", [3, None], ids=["as in a GAN", "an older baseline"])
def test_the_reference_must_be_known_to_clear_none(in_reference):
    assert accumulation_findings(cleared(3).multiply("gradients", 1 / 4), cleared(in_reference)) == []


def test_it_counts_only_where_the_gradients_first_diverge():
    assert accumulation_findings(cleared(3), cleared(0)) == []
    assert accumulation_findings(cleared(3).multiply("loss", 2), cleared(0)) == []
    assert accumulation_findings(cleared(3, step=2).multiply("gradients", 1 / 4), cleared(0)) == []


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


@pytest.mark.parametrize(("optimizer", "advice"), [(BY_HAND, "p.grad /="), ("SGD", "every parameter group")])
@pytest.mark.parametrize(("factor", "cause"), [(1024, "gradient-scale"), (1, "non-finite")])
def test_a_run_that_blows_up_is_told_first_if_its_gradients_were_still_scaled(optimizer, advice, factor, cause):
    run, reference = healthy("fp16").multiply("gradients", factor), healthy()
    run.models[0].optimizer_class = reference.models[0].optimizer_class = optimizer
    run.at(2).loss = math.inf
    lead = diagnose(evidence(run, baseline=replace(baseline(reference), spreads={}, twins=0))).failures[0]
    assert (lead.cause, advice in lead.remedy) == (cause, factor > 1)
