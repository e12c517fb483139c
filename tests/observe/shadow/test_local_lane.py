"""One run has several faults, and the events of each source line are judged alone."""

import math

import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.rounding import check_precision_loss
from convcheck.trace.shadow_events import Deviation, Shadowed

BF16_FAULTS, OTHER_BF16_FAULTS = "bf16 angles indices state average", "bf16 outer average in_two_parts"


def verdicts(events):
    return list(check_precision_loss(evidence(healthy().with_probes(*events))))


@pytest.mark.parametrize(
    ("words", "code", "cause", "step", "sink", "magnified_by"),
    [
        (BF16_FAULTS, "angles = ", "precision-loss", 1, "operand", "aten.sin"),
        (BF16_FAULTS, 'positions.to(kind("indices"))', "precision-loss", 1, "integer", None),
        (OTHER_BF16_FAULTS, " @ ", "precision-loss", 1, "operand", "aten.sin"),
        ("bf16 stall nearest", "total += ", "precision-loss", 1, "operand", None),
        ("fp16 squares", "rsqrt", "precision-loss", 1, "operand", "aten.rsqrt"),
        ("fp16 clipped overflow", "total = sum", "precision-loss", 1, "gradient", None),
        ("fp16 clipped overflow", '"total"', "non-finite", 5, "read", None),
    ],
)
def test_the_line_that_rounds_is_blamed(shadow_run, source_of, words, code, cause, step, sink, magnified_by):
    deviations = [x for x in shadow_run(words).probed(Deviation) if x.rounded.source == source_of(code)]
    found = verdicts(deviations)
    assert [(x[0], x[1], x[3]) for x in summary(found)] == [(cause, step, "failure")]
    assert the_finding(found).source == source_of(code)
    worst = max((x for x in deviations if x.sink == sink), key=lambda x: x.error)
    assert worst.error > max(0.02, 4 * worst.explained)
    assert magnified_by is None or worst.magnified.operator == magnified_by


def test_an_overflow_that_a_later_operator_hides_is_called_an_overflow(shadow_run):
    assert "inf or NaN in fp16" in the_finding(verdicts(shadow_run("fp16 squares").probes)).message
    assert all("inf or NaN" not in x.message for x in verdicts(shadow_run(BF16_FAULTS).probes))


@pytest.mark.parametrize("words", ["fp16 masked", "bf16 unseen kahan", "bf16 dither", "bf16 masters"])
def test_healthy_arithmetic_is_measured_and_passes(shadow_run, words):
    trace = shadow_run(words)
    assert verdicts(trace.probes) == []
    assert trace.probed(Shadowed)[0].operators > 20
    assert {x.phase for x in trace.probed(Deviation) if 0 < x.error < math.inf} >= {"forward", "backward", "evaluation"}


def test_a_sample_that_is_rounded_once_and_an_ordinary_router_pass(shadow_run):
    trace = shadow_run("", "policy.py")
    assert verdicts(trace.probes) == []
    assert any(x.is_sample and not x.unrounded_use and x.error > 0.04 for x in trace.probed(Deviation))


def test_each_line_that_flips_choices_is_a_finding(shadow_run, source_of):
    found = {x.source: x for x in verdicts(shadow_run("scored router", "policy.py").probes)}
    sample, router = (found.pop(source_of(code, "policy.py")) for code in ("action = drawn", "balanced = "))
    assert (sample.severity, router.severity, router.where, found) == ("failure", "failure", "Policy", {})
    assert source_of("action.float() - mean", "policy.py") in sample.seen and "round it first" in sample.remedy
    assert "`topk`" in router.remedy and "integer" not in sample.message + router.message


def test_advantages_that_are_computed_before_the_first_step_count(shadow_run, source_of):
    finding = the_finding(verdicts(shadow_run("rewards", "policy.py").probes))
    assert (finding.source, finding.severity) == (source_of("reward = ", "policy.py"), "failure")


def test_a_buffer_that_matmuls_add_to_is_followed_to_its_gradient(shadow_run, source_of):
    (worst, *_) = (x for x in shadow_run("buffer", "policy.py").probed(Deviation) if x.subject == "head")
    assert worst.rounded.source == source_of("addmm_", "policy.py")
    assert worst.error > max(0.01, 4 * worst.explained)
