"""Real runs of the shadow step. Its checks need no baseline of their own, so a made-up one stands in."""

import math
import re

import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks import rounding
from convcheck.judge.jobs import Variation
from convcheck.judge.shadow_plan import shadow_variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.shadow_events import Deviation, Evaluation, Lasting, Shadowed
from convcheck.trace.watch import ProbePlan


def shadowed(lab, words):
    jobs = lab.jobs(reference={"command": "x"}, cases=[{"name": "x", "command": f"python half_arithmetic.py {words}"}])
    plan = ProbePlan(shadow_steps=[1], shadow_evaluations=[5])
    run = jobs.rerun("shadow", jobs.suite.cases[0], Variation(steps=5, eager=True, probes=plan))
    assert find_run_error(run) is None
    return evidence(healthy().with_probes(*run.ranks[0].probes))


def verdicts(seen):
    return [*rounding.check_precision_loss(seen), *rounding.check_lost_updates(seen)]


def line_of(lab, finding):
    file, number = finding.source.split(":")
    return (lab.programs / file).read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize(
    ("words", "cause", "step", "line", "message"),
    [
        ("bf16 angles", "precision-loss", 1, "angles = ", r"aten.sin in Net, .* magnifies"),
        ("bf16 outer", "precision-loss", 1, " @ ", r"aten.sin in Net, .* magnifies"),
        ("bf16 indices", "precision-loss", 1, "positions.to", r"differs from fp32's in \d+%"),
        ("bf16 stall", "precision-loss", 1, "total += ", "aten.add_ in Net"),
        ("fp16 squares", "precision-loss", 1, "rsqrt", "aten.mul .* aten.rsqrt on that line magnifies"),
        ("fp16 clipped", "precision-loss", 1, "total = sum", r"The gradient of \S+ is 100% away"),
        ("fp16 overflow", "non-finite", 5, "total", "aten.sum, .* In evaluation"),
        ("bf16 state", "lost-updates", 2, "square.mul_", "100% of a change to square of "),
        ("bf16 average", "lost-updates", 1, r"average[name] = ", r"\w+\.\w+, which no optimizer trains"),
        ("bf16 average in_two_parts", "lost-updates", 1, "mul_(0.99)", "made by aten.add_"),
        ("bf16 nearest", "lost-updates", 1, "p.add_(change)", r"a change to \w+\.\w+ is too small"),
    ],
)
def test_the_line_is_named(lab, words, cause, step, line, message):
    said = verdicts(shadowed(lab, words))
    assert [(x[0], x[1], x[3]) for x in summary(said)] == [(cause, step, "failure")]
    assert line in line_of(lab, the_finding(said))
    assert re.search(message, the_finding(said).seen), the_finding(said).seen


@pytest.mark.parametrize("words", ["fp16 masked", "bf16 unseen", "bf16 kahan", "bf16 dither", "bf16 masters"])
def test_healthy_arithmetic_is_measured_and_passes(lab, words):
    seen = shadowed(lab, words)
    assert verdicts(seen) == []
    assert seen.probed(Shadowed)[0].operators > 20
    assert {x.phase for x in seen.probed(Deviation) if 0 < x.error < math.inf} >= {"forward", "backward", "evaluation"}


def test_the_rerun_goes_as_far_as_the_first_evaluation_or_with_half_copies_to_the_end(lab):
    def planned(words):
        trace = lab.watch(f"python half_arithmetic.py {words}", steps=8).ranks[0]
        assert [x.step for x in trace.probed(Evaluation)] == [5]
        assert trace.probed(Lasting)[-1].state["square"].holds == "float32"
        variation = shadow_variation(trace, logs_all=False)
        return variation.steps, variation.probes.shadow_steps, shadow_variation(trace, logs_all=True).steps

    assert planned("bf16") == (5, [1, 5], 3)
    assert planned("bf16 average") == (8, [1, 8], 8)


@pytest.mark.parametrize(
    ("steps", "precision", "late"),
    [(40, "bf16", range(33, 41)), (20, "fp8", range(16, 21)), (6, "bf16", [4, 5, 6]), (20, "fp32", [])],
)
def test_the_same_rerun_goes_on_to_measure_the_loss_gap_in_the_last_steps(steps, precision, late):
    variation = shadow_variation(healthy(steps=steps), logs_all=True, precision=precision)
    assert (variation.probes.gap_steps, variation.steps) == (list(late), max(late, default=3))


@pytest.mark.slow
def test_a_verdict_and_a_coarser_constant(lab, fewer_twins):
    def judged(words):
        return lab.judge(f"python half_arithmetic.py bf16 {words}", "python half_arithmetic.py", {"must_learn": False})

    assert judged("angles").cause == "precision-loss"
    warned = [(x.cause, x.where, x.severity) for x in judged("constant").findings]
    assert warned == [("precision-loss", "offsets", "warning")]


@pytest.mark.slow
def test_half_precision_in_the_reference_itself_only_warns(lab, fewer_twins):
    program = "python half_arithmetic.py average always"
    result = lab.judge(program, program, {"must_learn": False, "steps": 6})
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", ["lost-updates"])
    assert "The fp32 reference loses as much there" in result.warnings[0].message
