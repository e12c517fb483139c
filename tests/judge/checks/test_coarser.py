import pytest
from made_up import RUNNING_MEAN, evidence, healthy, summary, the_finding

from convcheck.judge.checks.rounding import check_stored_dtypes
from convcheck.trace.shadow_events import Kept, Lasting

FP32, BF16 = Kept(dtype="float32", holds="float32"), Kept(dtype="bfloat16", holds="bfloat16")
ROUNDED = Kept(dtype="float32", holds="bfloat16")


def run(state=None, constants=None):
    probe = Lasting(step=20, optimizer=0, state=state or {}, constants=constants or {}, half_copies=False)
    return healthy(batch_norm=True).with_probes(probe)


@pytest.mark.parametrize(("kept", "words"), [(BF16, "is kept in bf16"), (ROUNDED, "holds only bf16 values")])
def test_coarser_state_and_constants_warn(kept, words):
    state = evidence(run(state={"v": kept}), reference=run(state={"v": FP32}))
    assert summary(check_stored_dtypes(state)) == [("lost-updates", 20, "v", "suspect")]
    constant = evidence(run(constants={"inv_freq": kept}), reference=run(constants={"inv_freq": FP32}))
    assert summary(check_stored_dtypes(constant)) == [("precision-loss", 20, "inv_freq", "suspect")]
    assert words in the_finding(check_stored_dtypes(constant)).seen


def test_what_half_precision_holds_exactly_or_the_reference_lacks_is_no_hazard():
    ours = run(state={"remainder": BF16, "v": FP32}, constants={"mask": BF16, RUNNING_MEAN: BF16})
    theirs = run(state={"v": FP32}, constants={"mask": ROUNDED, RUNNING_MEAN: FP32})
    assert summary(check_stored_dtypes(evidence(ours, reference=theirs))) == []


def test_a_baseline_that_lacks_them():
    assert summary(check_stored_dtypes(evidence(run(state={"v": BF16})))) == [
        ("dtypes of state and constants", "not checked")
    ]
