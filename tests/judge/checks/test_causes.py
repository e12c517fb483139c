"""One real run for each cause, which shows that the observer records what the check needs.

Thresholds are tested on made-up runs, in each check's own file. The causes that are missing here have a real run next
to their probe or their experiment.
"""

import re
from dataclasses import dataclass, field

import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments import EXPERIMENTS
from convcheck.judge.experiments.reruns import InFp32, NonFiniteOrigin, ProbeRerun, RepeatAfterFailure, SameAs
from convcheck.judge.verdict import judge


@dataclass
class Fault:
    cause: str
    step: int | None
    where: str | None
    """A pattern."""
    words: str
    """The arguments of tests/programs/mlp.py."""
    figure: str = ""
    """What the message must contain."""
    line: str | None = None
    """What the reported source line must contain."""
    needs: list = field(default_factory=list)
    """The experiments that the cause depends on. Most causes show in the case's own run."""
    case: dict = field(default_factory=dict)


TENSOR = r"\w+\.(weight|bias)"
EVERY = [type(x) for x in EXPERIMENTS]
FAULTS = [
    Fault("nondeterministic", 1, None, "fp16 jitter=0.3", needs=[RepeatAfterFailure]),
    Fault("recipe-unstable", 2, None, "fp16 lr=3", needs=[InFp32]),
    Fault("stale-optimizer", 1, "first.weight", "fp16 reloaded", "7 tensors", line="torch.optim.AdamW("),
    Fault("precision-not-applied", 1, None, "fp16 autocast_off", "100% fp32"),
    Fault("compile-not-applied", 1, None, "compile=eager compiled_unused"),
    Fault("duplicate-data", 1, "rank 1", "fp16 forked_ranks same_batch"),
    Fault("rank-divergence", 1, "first.weight", "fp16 forked_ranks bypass", "DDP wrapper"),
    Fault("scale-overflow", 1, None, "fp16 scale=4194304 at=1 'do=scaler.set_backoff_factor(1.0)'", "2^22"),
    Fault("non-finite", 7, "gate", "fp16 bad_log", line=".log()", needs=[NonFiniteOrigin]),
    Fault("scale-collapse", 7, "gate", "fp16 bad_sqrt", "backward", needs=[NonFiniteOrigin]),
    Fault("missing-gradient", 1, "first.bias", "fp16 frozen"),
    Fault("parameters", 1, "second.weight", "fp16 untied", "third.weight"),
    Fault("starting-weights", 1, "first.weight", "fp16 seed=1"),
    Fault("data", 1, None, "fp16 data_seed=1"),
    Fault("mode", 6, "norm", "bn fp16 stay_in_eval"),
    Fault("clip-before-unscale", 1, None, "fp16 clip_scaled", "1024 times", line="clip_grad_norm_("),
    Fault("stale-scheduler", 2, "first.weight", "fp16 flat", "0.0099"),
    Fault("schedule", 1, "first.weight", "fp16 lr=0.0101", "0.0101"),
    Fault("settings", 1, "first.weight", "fp16 decay=0", "weight_decay"),
    Fault("gradient-underflow", 1, TENSOR, "fp16 scale=0.001953125"),
    Fault("lost-updates", 1, TENSOR, "lr=3e-4 bf16 half_weights", needs=[ProbeRerun], case={"intended": ["schedule"]}),
    Fault("kernel-mismatch", 1, "gate", "fp16 wrong_backward", "finite differences", needs=[ProbeRerun]),
    Fault("clipping", 1, None, "fp16 clip=0.1", "2-norm of 0.1", line="clip_grad_norm_("),
    Fault("gradient-scale", 1, TENSOR, "bf16 parts=4 summed", "micro-batches, 4"),
    Fault("buffers", 1, r"norm\.running_\w+", "bn fp16 momentum=0.3"),
    Fault("scale-rule", 6, None, "fp16 doubling", "2^11", line="scaler.update("),
    Fault("skipped-steps", 1, None, f"fp16 scale={2**36}", case={"expect": "skipped-steps"}),
    Fault("update-scale", 1, TENSOR, "fp16", "1.05 times", case={"plant": {"learning_rate": 1.05}}),
    Fault("held-out", 5, "held_out_loss", "fp16 held_out=1.2"),
    Fault("curve", 12, "head.weight", "fp16 at=12 do=bare.head.weight.data.mul_(-1)", "200%", needs=EVERY),
    Fault("resume", 12, None, "fp16 at=12 do=optimizer.state.clear()", "exp_avg"),
    # These reach one of the causes above by another path through the observer.
    Fault("non-finite", 1, TENSOR, "fp16 unscaled half_weights", "master weights", needs=[NonFiniteOrigin]),
    Fault("gradient-underflow", 1, TENSOR, "fp16 scale=0.001953125 checkpoint=reentrant", needs=[ProbeRerun]),
    Fault("gradient-underflow", 1, TENSOR, "fp16 scale=0.001953125 compile=eager", needs=[ProbeRerun]),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.cause}: {fault.words}")
def test_the_cause_leads(lab, request, fault):
    if "bn" in fault.words.split():  # it has a baseline of its own
        request.getfixturevalue("fewer_twins")
    with only_experiments(*fault.needs):
        failures = lab.mlp(fault.words, **fault.case).failures
    lead = failures[0]
    assert (lead.cause, lead.step) == (fault.cause, fault.step), failures
    assert re.fullmatch(fault.where or "", lead.where or ""), lead.where
    assert fault.figure in lead.message
    assert lead.remedy
    if fault.line:
        file, _, number = lead.source.rpartition(":")
        assert fault.line in (lab.programs / file).read_text().splitlines()[int(number) - 1]


@only_experiments()
def test_master_weights_that_never_reach_the_model(lab, fewer_twins):
    result = lab.judge("python master_weights.py fp16 no_copy", "python master_weights.py", {"steps": 14})
    assert result.cause == "stale-weights"


@only_experiments()
def test_a_module_of_the_programs_own_in_eval_mode_fails_only_if_it_reads_its_mode(lab):
    assert lab.mlp("fp16 stay_in_eval").findings == []
    hook = "bare.gate.register_forward_hook(lambda gate, x, y: y if gate.training else y / 2)"
    lead = lab.mlp(f"fp16 at=3 'do={hook}; bare.gate.eval()'").failures[0]
    assert (lead.cause, lead.step, lead.where) == ("mode", 3, "gate")


@only_experiments(SameAs)
def test_a_case_that_does_not_equal_its_partner(lab):
    cases = [
        {"name": "whole", "command": "python mlp.py"},
        {"name": "split", "command": "python mlp.py parts=4", "same_as": "whole"},
    ]
    jobs = lab.jobs(reference={"command": "python mlp.py"}, cases=cases)
    assert judge(jobs, lab.baseline(), jobs.suite.case("split")).cause == "weights-differ"


@pytest.mark.parametrize(
    ("words", "cause", "step", "where"),
    [
        ("detached", "gradient-direction", 1, r"first\.\w+"),
        ("transposed", "update-direction", 1, "head.weight"),
        ("reset=7", "resume", 7, ""),
        ("twice", "update-scale", 2, ""),
        ("rule=sign", "settings", 1, "first.weight"),
    ],
)
@only_experiments()
def test_a_fault_in_a_hand_written_optimizer(lab, fewer_twins, words, cause, step, where):
    lead = lab.judge(f"python own_optimizer.py bf16 {words}", "python own_optimizer.py").failures[0]
    assert (lead.cause, lead.step) == (cause, step), lead
    assert re.fullmatch(where, lead.where or "")
    if words == "twice":
        last_line = len((lab.programs / "own_optimizer.py").read_text().splitlines())
        assert lead.source == f"own_optimizer.py:{last_line}"


@only_experiments()
def test_a_fault_in_the_second_of_two_optimizers(lab, fewer_twins):
    lead = lab.judge("python two_groups.py no_zero_grad", "python two_groups.py", {"steps": 10}).failures[0]
    assert (lead.cause, lead.step, lead.where in ("2.weight", "2.bias")) == ("uncleared-gradients", 2, True)
    frozen = lab.judge("python two_groups.py", "python two_groups.py", {"steps": 10}, plant={"freeze": "2.bias"})
    assert frozen.failures[0].where == "2.bias"
