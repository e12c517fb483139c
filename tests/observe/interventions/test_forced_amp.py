"""`force_amp` trains as the same program does when it is edited by hand."""

import math
import re

import pytest
from chosen_experiments import only_experiments

from convcheck.baseline.model import NoBaseline
from convcheck.core.errors import SuiteError
from convcheck.judge.checks.reproducibility import final_weights
from convcheck.judge.experiments.reruns import NonFiniteOrigin
from convcheck.runner.run_errors import find_run_error


def run(lab, command, **case):
    jobs = lab.jobs(steps=8, reference={"command": "x"}, cases=[{"name": "case", "command": command, **case}])
    done = jobs.rerun("run", jobs.suite.cases[0])
    assert find_run_error(done) is None
    return done


@pytest.mark.parametrize(
    ("words", "precision", "skips"),
    [
        ("checkpoint", "bf16", False),
        ("weight=100", "fp16", True),
        ("weight=100 by_value", "fp16", True),
        ("checkpoint=reentrant", "fp16", False),
    ],
)
def test_it_is_bit_for_bit_the_edit_by_hand(lab, words, precision, skips):
    forced_ranks = run(lab, f"python plain.py {words}", precision=precision, force_amp=True).ranks
    edited_ranks = run(lab, f"python plain.py {words} {precision}", precision=precision).ranks
    assert final_weights(forced_ranks) == final_weights(edited_ranks) != []
    steps = [
        [(x.skipped, x.scale, pytest.approx(x.loss)) for x in ranks[0].steps] for ranks in (forced_ranks, edited_ranks)
    ]
    assert steps[0] == steps[1]
    assert forced_ranks[0].steps[0].skipped == skips


def test_a_program_that_has_a_scaler_is_not_scaled_twice(lab):
    own = run(lab, "python mlp.py fp16 autocast_off", precision="fp16", force_amp=True).ranks[0]
    assert {x.scale for x in own.steps} == {1024}
    assert own.steps[0].gradients == pytest.approx(run(lab, "python mlp.py").ranks[0].steps[0].gradients, rel=0.01)


def test_the_programs_hooks_see_unscaled_gradients(lab):
    def seen(**case):
        log = (run(lab, "python plain.py hook", **case).folder / "rank0.log").read_text()
        return [float(x) for x in re.findall(r"hook (\S+)", log)]

    assert seen(precision="fp16", force_amp=True) == pytest.approx(seen(), rel=0.02)


NESTED_GRAD = """\
import torch
torch.manual_seed(0)
net = torch.nn.Linear(4, 4, bias=False)
class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x = x
        return net(x)
    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            return None, torch.autograd.grad(net(ctx.x), net.weight, gradient)[0]
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for x in torch.randn(9, 64, 4):
    Adjoint.apply(x, net.weight).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_gradient_that_a_custom_backward_takes_with_autograd_grad_is_unscaled_once(lab):
    (lab.programs / "nested_grad.py").write_text(NESTED_GRAD)
    forced = run(lab, "python nested_grad.py", precision="fp16", force_amp=True).ranks[0].steps[0]
    assert forced.scale == 2**16
    assert forced.gradients == pytest.approx(run(lab, "python nested_grad.py").ranks[0].steps[0].gradients, rel=0.01)


def test_ranks_skip_together(lab):
    ranks = run(lab, "python mlp.py forked_ranks spike=3", precision="fp16", force_amp=True).ranks
    assert [[x.step for x in trace.steps if x.skipped] for trace in ranks] == [[3], [3]]


@pytest.mark.parametrize("words", ["weight=100", "weight=100 no_optimizer"])
def test_a_scale_that_has_to_come_down_passes(lab, fewer_twins, words):
    command = f"python plain.py {words}"
    result = lab.judge(command, command, {"steps": 12}, precision="fp16", force_amp=True)
    assert (result.outcome, result.findings, result.ran_as) == ("passed", [], "100% fp16")
    assert bool(result.skipped_steps) == ("no_optimizer" not in words)


@pytest.mark.slow
def test_a_forward_that_it_cannot_reach_is_not_judged(lab):
    suite = {"steps": 2, "must_learn": False}
    baseline = lab.baseline("python plain.py", formats=[], **suite)
    result = lab.judge("python plain.py compiled", "python plain.py", suite, baseline, precision="bf16", force_amp=True)
    assert (result.outcome, result.findings) == ("error", [])
    assert "changes nothing" in result.reason and "100% fp32" in result.reason


def test_the_default_command_is_the_references(lab):
    reference = {"command": "python plain.py", "env": {"A": "1"}, "cwd": "sub"}
    case = lab.jobs(reference=reference, cases=[{"name": "x", "precision": "bf16", "force_amp": True}]).suite.cases[0]
    assert (case.command, case.env, case.cwd) == (["python", "plain.py"], {"A": "1"}, "sub")


def test_it_needs_a_half_precision(lab):
    with pytest.raises(SuiteError, match="needs `precision: bf16`"):
        lab.jobs(reference={"command": "x"}, cases=[{"name": "x", "force_amp": True}])


@only_experiments(NonFiniteOrigin)
def test_an_overflow_beside_masked_scores_is_traced_to_its_line(lab):
    command = "python plain.py masked_exp"
    no_twins = lab.baseline(command, formats=[])
    lead = lab.judge(command, command, baseline=no_twins, precision="fp16", force_amp=True).failures[0]
    assert (lead.cause, lead.step) == ("non-finite", 1)
    assert ".exp2()" in lead.source_text


LAZY = """
import sys, torch
class Lazy(torch.nn.Linear):
    def forward(self, x):
        return lambda: x @ self.weight.T
model = Lazy(16, 4, bias=False)
optimizer = torch.optim.Adam(model.parameters(), 0.05)
for x in torch.randn(8, 64, 16):
    scores = model(x)()
    assert scores.dtype == torch.float32 or "strict" not in sys.argv, "needs fp32"
    torch.nn.functional.cross_entropy(scores, x[:, :4].argmax(1)).backward()
    assert not torch.is_autocast_enabled("cpu")
    optimizer.step()
    optimizer.zero_grad()
"""


@only_experiments()
def test_a_lazy_output_gets_autocast_until_backward(lab):
    (lab.programs / "lazy.py").write_text(LAZY)
    lenient, strict = (
        lab.judge(x, x, {"steps": 8}, NoBaseline("none"), precision="bf16", force_amp=True)
        for x in ("python lazy.py", "python lazy.py strict")
    )
    assert (lenient.outcome, lenient.ran_as) == ("passed", "100% bf16")
    assert "until `backward()`" in lenient.notes_of("forced")[0]
    assert (strict.outcome, "changes nothing" in strict.reason, "needs fp32" in strict.reason) == ("error", True, True)


def test_it_runs_in_fp32_what_cudas_autocast_does(lab):
    (trace,) = run(lab, "python plain.py masked_exp=widened", precision="fp16", force_amp=True).ranks
    assert all(math.isfinite(x.loss) for x in trace.steps)
