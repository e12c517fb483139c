"""The first divergence of real runs. tests/judge/test_divergence.py tests the search itself."""

import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments.divergence import FirstDivergence, Pair
from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import Variation
from convcheck.trace.flow_events import Flow
from convcheck.trace.run_plan import ProbePlan

REFERENCE = "python diverging.py"
TWO_RANKS = (
    "{python} -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 "
    "--local-addr 127.0.0.1 diverging.py"
)


def pair(lab, command, precision="fp32"):
    baseline = lab.baseline(REFERENCE, formats=[])
    jobs = lab.jobs(reference={"command": REFERENCE}, cases=[{"name": "x", "command": command, "precision": precision}])
    return Pair(Investigation(jobs, baseline, jobs.suite.cases[0], [baseline.reference]))


def line_of(lab, word):
    lines = (lab.programs / "diverging.py").read_text().splitlines()
    return f"diverging.py:{next(at for at, x in enumerate(lines, 1) if x.endswith(f'# {word}'))}"


def test_other_code_for_the_same_training_does_not_diverge(lab):
    assert pair(lab, f"{REFERENCE} unfused wrapped fused accumulate").compare_in_fp32(3) == (True, None)


@pytest.mark.parametrize(
    ("words", "step", "phase", "where"),
    [
        ("epsilon", 1, "output", "blocks.0"),
        ("accumulate means", 1, "loss", None),
        ("unfused backward", 1, "backward", "blocks.1"),
        ("detach", 1, "backward", "blocks.0"),
        pytest.param("constant", 1, "output", "blocks.0.qkv", marks=pytest.mark.slow),
        pytest.param("slice", 1, "loss", None, marks=pytest.mark.slow),
        pytest.param("clip", 1, "clip", "blocks.1.side.bias", marks=pytest.mark.slow),
        pytest.param("late", 4, "weights", "head.weight", marks=pytest.mark.slow),
    ],
)
def test_the_line_of_a_difference_is_found(lab, words, step, phase, where):
    _, first = pair(lab, f"{REFERENCE} {words}").compare_in_fp32(step)
    assert (first.difference.step, first.phase, first.where) == (step, phase, where)
    assert first.source == line_of(lab, words.split()[-1])
    assert first.function == ("Double" if "backward" in words else None)


@pytest.mark.slow
@pytest.mark.parametrize(("word", "phase"), [("reduce", "reduction"), ("doubled", "after backward")])
def test_two_ranks_are_compared_with_one(lab, word, phase):
    """Clipping removes the doubling again, so only the norm before it differs."""
    _, first = pair(lab, f"{TWO_RANKS} {word}").compare_in_fp32(1)
    assert (first.phase, first.source) == (phase, line_of(lab, word))


@pytest.mark.slow
def test_a_fault_that_needs_the_loss_scaler_is_found_in_fp16(lab):
    runs = pair(lab, f"{REFERENCE} fp16 twice", "fp16")
    assert runs.compare_in_fp32(1) == (True, None)
    first = runs.compare_as_they_are(1)
    assert (first.phase, first.source) == ("after backward", line_of(lab, "twice"))


@only_experiments(FirstDivergence)
def test_a_verdict_names_the_mask_that_a_case_leaves_out(lab, fewer_twins):
    lead = lab.judge(f"{REFERENCE} fp16 wrapped mask", REFERENCE).failures[0]
    assert (lead.cause, lead.step, lead.where, lead.source) == ("curve", 1, "0.blocks.0", line_of(lab, "mask"))
    assert "blocks.0.out" in lead.seen


CASTS = """
import torch
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
net(torch.randn(4, 4).to(torch.float8_e4m3fn).bfloat16()).sum().backward(); optimizer.step()
"""


def test_values_are_followed_through_the_casts_of_a_program_that_is_forced_into_fp32(lab):
    (lab.programs / "casts.py").write_text(CASTS)
    jobs = lab.jobs(reference={"command": "python casts.py"})
    run = jobs.rerun("flow", jobs.suite.reference, Variation(steps=1, force_fp32=True, probes=ProbePlan(flow_step=1)))
    (flow,) = run.ranks[0].probed(Flow)
    batch = flow.results[next(x.producer for x in flow.landmarks if x.role == "input")]
    assert (batch.is_coarse, [flow.results[at].is_coarse for at in batch.inputs]) == (False, [True])
