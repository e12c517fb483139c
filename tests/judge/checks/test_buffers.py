import pytest
from made_up import RUNNING_MEAN, evidence, healthy, summary, the_finding

from convcheck.judge.checks.model import check_buffers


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
    assert the_finding(check_buffers(evidence(recomputing(1.9)))).seen.startswith(
        "norm updates its running statistics a second"
    )


def test_a_reference_that_does_the_same_is_silent_whether_or_not_its_baseline_says_so():
    assert summary(check_buffers(evidence(recomputing(1.9), reference=recomputing()))) == []
    assert summary(check_buffers(evidence(recomputing()))) == []
    assert (
        summary(check_buffers(evidence(recomputing().multiply("loss", 2, since=3).multiply("buffers", 2, since=5))))
        == []
    )


def test_only_the_reference_may_do_it():
    finding = the_finding(check_buffers(evidence(healthy(batch_norm=True), reference=recomputing(1.9))))
    assert finding.seen.startswith("In the reference norm updates")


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
