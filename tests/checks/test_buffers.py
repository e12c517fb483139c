import pytest
from made_up import RUNNING_MEAN, evidence, healthy, summary, the_finding

from convcheck.checks.buffers import check


def kept_in(dtype):
    run = healthy(batch_norm=True)
    run.models[0].buffers[RUNNING_MEAN] = dtype
    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_statistics_in_fp32_or_finer_pass(dtype):
    assert summary(check(evidence(kept_in(dtype)))) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_statistics_in_half_precision_fail(dtype):
    assert summary(check(evidence(kept_in(dtype)))) == [("buffers", 1, RUNNING_MEAN, "failure")]
    assert the_finding(check(evidence(kept_in(dtype)))).expected == "fp32"


def test_a_constant_may_be_in_half_precision():
    reference = healthy(batch_norm=True)
    for record in reference.records:
        record.buffers[RUNNING_MEAN] = 1.0
    assert summary(check(evidence(kept_in("float16"), reference=reference))) == []


def test_what_the_reference_keeps_in_half_precision_passes():
    assert summary(check(evidence(kept_in("float16"), reference=kept_in("float16")))) == []
