"""Runs each sharded layout with real ranks over gloo, and judges it against one process in fp32."""

import pytest
from chosen_experiments import only_experiments

from convcheck.runner.run_errors import find_run_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fewer_twins")]
PROGRAM = "python sharded.py"
SUITE = {"steps": 6, "must_learn": False}
DEEPSPEED = ["deepspeed", "torch._inductor.compile_fx", "torch._dynamo.backends.debugging"]
"""`deepspeed.initialize` imports the compiler, which would take each rank longer than its training."""


@pytest.mark.parametrize(
    "words", ["ranks=2 fsdp bf16 parts=2 offload", "ranks=4 fsdp tp sequence bf16", "ranks=2 redundancy bf16"]
)
def test_a_healthy_layout_passes(lab, words):
    result = lab.judge(f"{PROGRAM} {words}", PROGRAM, SUITE, strict=True)
    assert (result.outcome, result.reason, result.findings) == ("passed", None, [])


@only_experiments()
def test_healthy_hybrid_sharding_passes(lab):
    """Four ranks form two replicas of two shards."""
    result = lab.judge(f"{PROGRAM} ranks=4 fsdp bf16", PROGRAM, SUITE)
    assert (result.outcome, result.failures) == ("passed", [])


@pytest.mark.parametrize(("words", "steps"), [("zero=2 fp16 power=20", 12), ("zero=3 bf16 parts=2", 6)])
def test_healthy_deepspeed_training_passes(lab, words, steps):
    suite = SUITE | {"steps": steps, "preload": DEEPSPEED}
    result = lab.judge(f"{PROGRAM} ranks=2 {words}", PROGRAM, suite, strict=True)
    assert (result.outcome, result.reason, result.findings) == ("passed", None, [])
    assert bool(result.skipped_steps) == ("fp16" in words)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fsdp clip_own_shards", "clipping"),
        ("fsdp averaged_twice", "gradient-scale"),
        ("fsdp same_batch", "duplicate-data"),
        ("tp drift", "rank-divergence"),
    ],
)
@only_experiments()
def test_a_fault_of_sharding(lab, words, cause):
    assert lab.judge(f"{PROGRAM} ranks=2 {words}", PROGRAM, SUITE).cause == cause


def test_fsdp1_cannot_be_judged(lab):
    assert "it is sharded with" in find_run_error(lab.watch(f"{PROGRAM} ranks=2 fsdp1"))
