"""A case with no reference gets every check that needs none, and its verdict says what was left out."""

import math
from dataclasses import replace

import pytest
from made_up import RUNNING_MEAN, evidence, headroom, healthy, healthy_ranks, summary

from convcheck.baseline.model import NoBaseline
from convcheck.judge.coverage import checks_that_ran
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.verdict import judge
from convcheck.report import text
from convcheck.trace.events import Clip, DoubleSoftmax


def findings(*ranks):
    return summary(diagnose(evidence(*ranks, baseline=None)).findings)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_run_has_no_finding(precision):
    assert findings(healthy(precision, batch_norm=True)) == findings(*healthy_ranks(precision=precision)) == []


def test_no_comparison_is_listed_as_checked():
    checks = checks_that_ran(evidence(healthy("fp16"), baseline=None), [])
    assert {"gradient underflow", "matmul dtypes"} <= set(checks)
    assert not {"starting weights", "input data", "learning rates", "the loss curve"} & set(checks)


def test_invariants_and_probes_still_fail_a_case():
    assert findings(healthy("bf16").multiply("loss", math.nan, since=7)) == [("non-finite", 7, None, "failure")]
    assert findings(healthy("bf16").multiply("loss", 100, since=7)) == [("curve", 7, None, "failure")]
    assert findings(healthy("bf16").multiply("updates", 0)) == [("no-progress", None, None, "failure")]
    assert findings(replace(healthy(), precision="bf16")) == [("precision-not-applied", 1, None, "failure")]
    underflows = healthy("fp16").with_probes(headroom(tensors={"head.bias": (0.5, 0.001)}))
    assert findings(underflows) == [("gradient-underflow", 1, "head.bias", "failure")]


@pytest.mark.parametrize(("since", "expected"), [(1, []), (5, [("buffers", 5, RUNNING_MEAN, "failure")])])
def test_a_buffer_that_starts_infinite_is_taken_for_a_mask(since, expected):
    assert findings(healthy("bf16", batch_norm=True).multiply("buffers", math.inf, since=since)) == expected


def test_a_lint_only_warns_because_it_may_be_deliberate():
    run = healthy("bf16").with_probes(DoubleSoftmax(step=1, function="softmax"))
    assert findings(run) == [("double-softmax", 1, None, "warning")]


@pytest.mark.parametrize(
    ("limit", "skipped", "fails"),
    [
        (lambda scale: 1.0, (), True),
        (lambda scale: 5.0, (), False),  # this could be 0.005 times the scale
        (lambda scale: 5.0, (9,), True),
        (lambda scale: 0.1 * scale, (9,), False),
    ],
)
def test_scaled_gradients_may_be_clipped_only_by_a_limit_that_includes_the_scale(limit, skipped, fails):
    run = healthy("fp16", skipped=skipped)
    for record in run.records:
        record.clips = [Clip(kind="2-norm", limit=limit(record.scale), norm=record.scale, scaled=True)]
    assert findings(run) == [("clip-before-unscale", 1, None, "failure")] * fails


def test_a_real_pass_has_a_loss_gap_and_does_not_claim_to_track_fp32(lab):
    cases = [{"name": "bf16", "command": "python mlp.py bf16", "precision": "bf16"}]
    jobs = lab.jobs(steps=8, reference={"command": "x"}, cases=cases)
    result = judge(jobs, NoBaseline("there is none"), jobs.suite.cases[0])
    assert (result.outcome, result.findings, result.band_used) == ("passed", [], None)
    assert abs(result.loss_gap_share) < 0.01 and "operators against fp32" in result.checks
    assert "no fp32 reference" in text.conclude(result) and "tracked" not in text.conclude(result)
    strict = judge(jobs, NoBaseline("it crashed", due=True), jobs.suite.cases[0], strict=True)
    assert (strict.outcome, "it crashed" in strict.reason) == ("error", True)
