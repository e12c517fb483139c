"""One real run for each cause, which shows that the observer records what its check needs.

Thresholds and wording are tested on made-up runs, in each check's own file.
"""

import re
from dataclasses import dataclass, field

import pytest

from convcheck.core.causes import CAUSES
from convcheck.judge.verdict import judge


@dataclass
class Fault:
    cause: str
    step: int | None
    where: str | None
    """A pattern."""
    message: str
    """A pattern."""
    words: str
    """For tests/programs/mlp.py."""
    case: dict = field(default_factory=dict)


TENSOR = r"\w+\.(weight|bias)"
FAULTS = [
    Fault("nondeterministic", 1, None, "Two identical runs", "fp16 jitter=0.3"),
    Fault("recipe-unstable", 2, None, "precision is not to blame", "fp16 lr=3"),
    Fault("stale-optimizer", 1, "first.weight", "never updated", "fp16 reloaded"),
    Fault("precision-not-applied", 1, None, "ran as 100% fp32", "fp16 autocast_off"),
    Fault("compile-not-applied", 1, None, "no graph was compiled", "compile=eager compiled_unused"),
    Fault("duplicate-data", 1, "rank 1", "same samples", "fp16 forked_ranks same_batch"),
    Fault("rank-divergence", 1, "first.weight", "Call the DDP wrapper", "fp16 forked_ranks bypass"),
    Fault("scale-overflow", 1, None, "never falls", "fp16 scale=4194304 at=1 'do=scaler.set_backoff_factor(1.0)'"),
    Fault("non-finite", 7, "gate", r"aten.log in gate first made inf.*forward.*mlp.py:\d+.*In fp32", "fp16 bad_log"),
    Fault("scale-collapse", 7, "gate", "aten.div in gate first made .* in the backward", "fp16 bad_sqrt"),
    Fault("missing-gradient", 1, "first.bias", "gets no gradient", "fp16 frozen"),
    Fault("parameters", 1, "second.weight", "is tied to third.weight in the reference", "fp16 untied"),
    Fault("starting-weights", 1, "first.weight", "starts from other values", "fp16 seed=1"),
    Fault("data", 1, None, "other samples", "fp16 data_seed=1"),
    Fault("mode", 6, "norm", "trains in eval mode", "bn fp16 stay_in_eval"),
    Fault("clip-before-unscale", 1, None, "1024 times too large", "fp16 clip_scaled"),
    Fault("stale-scheduler", 2, "first.weight", "never changes again", "fp16 flat"),
    Fault("schedule", 1, "first.weight", "is 0.0101, and 0.01 in the reference", "fp16 lr=0.0101"),
    Fault("settings", 1, "first.weight", "weight_decay is 0", "fp16 decay=0"),
    Fault("gradient-underflow", 1, TENSOR, "are safe here", "fp16 scale=0.001953125"),
    Fault("lost-updates", 1, TENSOR, "too small to move", "lr=0.0003 bf16 half_weights", {"intended": ["schedule"]}),
    Fault("kernel-mismatch", 1, "gate", "finite differences", "fp16 wrong_backward"),
    Fault("clipping", 1, None, "at a 2-norm of 0.1", "fp16 clip=0.1"),
    Fault("gradient-scale", 1, TENSOR, "the number of micro-batches, 4", "bf16 parts=4 summed"),
    Fault("buffers", 1, r"norm\.running_\w+", "Training itself is still in its bands", "bn fp16 momentum=0.3"),
    Fault("scale-rule", 6, None, "from 1024 to 2.11", "fp16 doubling"),
    Fault("skipped-steps", 1, None, "to start from", f"fp16 scale={2**36}"),
    Fault("update-scale", 1, TENSOR, "1.05 times the reference's", "fp16", {"plant": {"learning_rate": 1.05}}),
    Fault("held-out", 5, "held_out_loss", "Training itself is still in its bands", "fp16 held_out=1.2"),
    Fault("curve", 12, None, "first part in the forward", "fp16 at=12 do=bare.head.weight.data.mul_(-1)"),
    Fault("resume", 12, None, "has lost its state", "fp16 at=12 do=optimizer.state.clear()"),
    # These reach a cause above by another way through the observer.
    Fault("non-finite", 1, TENSOR, "in the optimizer of step 1.*\n.*master weights", "fp16 unscaled half_weights"),
    Fault("gradient-underflow", 1, TENSOR, "are safe here", "fp16 scale=0.001953125 checkpoint=reentrant"),
    Fault("gradient-underflow", 1, TENSOR, "are safe here", "fp16 scale=0.001953125 compile=aot_eager"),
]
CALLS = {
    "stale-optimizer": "torch.optim.AdamW(",
    "clip-before-unscale": "clip_grad_norm_(",
    "clipping": "clip_grad_norm_(",
    "scale-rule": "scaler.update(",
}
"""For the findings that are about one call, what stands on the line that they name."""
OUTSIDE_THE_TABLE = {
    "init-order": "suites/init_order.yaml",
    "stale-weights": "tests/checks/test_causes.py",
    "repeated-epochs": "tests/observe/test_flaws.py",
    "duplicate-noise": "tests/observe/test_flaws.py",
    "uncleared-gradients": "tests/observe/test_flaws.py",
    "double-softmax": "tests/observe/test_flaws.py",
    "precision-loss": "tests/observe/test_shadow.py",
    "gradient-direction": "tests/checks/test_directions.py",
    "update-direction": "tests/checks/test_directions.py",
    "no-progress": "tests/judge/test_proven.py",
    "weights-differ": "tests/checks/test_causes.py",
    "unexpected-pass": "tests/judge/test_verdict.py",
    "ended-early": "tests/judge/test_proven.py",
    "inconclusive": "tests/judge/test_inconclusive.py",
    "no-bands": "tests/checks/test_healthy.py",
    "not-checked": "tests/judge/test_proven.py",
    "files": "tests/judge/test_files.py",
}


def test_every_cause_has_a_real_run(repository):
    assert {fault.cause for fault in FAULTS} | OUTSIDE_THE_TABLE.keys() == set(CAUSES)
    for cause, file in OUTSIDE_THE_TABLE.items():
        assert re.search(rf'[" ]{cause}["\n,}}]', (repository / file).read_text()), f"{file} lacks {cause}"


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.cause}: {fault.words}")
def test_the_cause_leads(lab, repository, fault):
    result = lab.mlp(fault.words, **fault.case)
    assert result.outcome == "failed", result.reason
    lead = result.findings[0]
    assert (lead.cause, lead.step) == (fault.cause, fault.step), result.findings
    assert re.fullmatch(fault.where or "", lead.where or ""), lead.where
    assert re.search(fault.message, lead.message), repr(lead.message)
    assert lead.remedy
    if call := CALLS.get(fault.cause):
        file, _, line = lead.source.rpartition(":")
        assert (file, lead.source in lead.seen) == ("mlp.py", True)
        assert call in (repository / "tests" / "programs" / file).read_text().splitlines()[int(line) - 1]


def test_master_weights_that_never_reach_the_model(lab, fewer_twins):
    assert lab.judge("python master_weights.py fp16 no_copy", "python master_weights.py").cause == "stale-weights"


def test_a_case_that_does_not_equal_its_partner(lab):
    cases = [
        {"name": "whole", "command": "python mlp.py"},
        {"name": "split", "command": "python mlp.py parts=4", "same_as": "whole"},
    ]
    jobs = lab.jobs(reference={"command": "python mlp.py"}, cases=cases)
    assert judge(jobs, lab.baseline(), jobs.suite.case("split")).cause == "weights-differ"
