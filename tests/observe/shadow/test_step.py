"""Which steps the shadow step covers, and its verdicts from end to end."""

import shlex

import pytest

from convcheck.judge.checks.reproducibility import final_weights, first_difference
from convcheck.judge.jobs import UNPROBED, Variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import Deviation, LossInFp32, PersistentDtypes, Shadowed

LOGS_THE_MODE = """\
import convcheck, torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
seen = {}
def note(place):
    seen[place] = _get_current_dispatch_mode() is not None
class Layer(torch.nn.Linear):
    def forward(self, x):
        note("forward")
        return super().forward(x)
class Descent(torch.optim.Optimizer):
    def step(self):
        note("update")
        model.weight.data -= 0.1 * model.weight.grad
model = Layer(4, 4, bias=False)
model.weight.register_hook(lambda gradient: note("backward"))
optimizer = Descent(model.parameters(), {})
for step in range(6):
    with torch.inference_mode(False):  # restores the dispatch keys when it ends
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.rand(2, 4)).float().square().mean()
        loss.backward()
        optimizer.step()
    with torch.inference_mode():
        torch.nn.Tanh()(loss * 2)
    convcheck.log(**seen)
"""


def test_the_dispatch_mode_is_on_only_where_something_is_measured(lab):
    (lab.programs / "logs_the_mode.py").write_text(LOGS_THE_MODE)
    jobs = lab.jobs(reference={"command": "python logs_the_mode.py"})
    plan = ProbePlan(shadow_steps=[1], gap_steps=[5])
    run = jobs.rerun("shadow", jobs.suite.reference, Variation(steps=6, eager=True, probes=plan))
    assert find_run_error(run) is None
    (trace,) = run.ranks
    with_mode = {place: [step for step, is_on in values.items() if is_on] for place, values in trace.metrics.items()}
    # Lost updates are tracked until step 2's update, because a second optimizer might still take its step 1.
    assert with_mode == {"forward": [1, 2, 5], "backward": [1, 2, 5], "update": [1]}
    assert [(x.step, x.loss != x.in_fp32) for x in trace.probed(LossInFp32)] == [(5, True)]


def test_a_run_shadows_its_first_updates_and_first_evaluation_and_with_half_copies_its_last_step(lab):
    def run(words):
        (trace,) = lab.watch(f"python half_arithmetic.py {words}", steps=8).ranks
        assert trace.probed(PersistentDtypes)[-1].state["square"].holds == "float32"
        evaluations = {x.step for x in trace.probed(Deviation) if x.phase == "evaluation"}
        return [x.step for x in trace.probed(Shadowed)], evaluations

    assert run("bf16") == ([1, 3], {5})
    assert run("bf16 average") == ([1, 3, 8], {5})


@pytest.mark.parametrize(
    "command",
    [
        "python mlp.py bn fp16 scale=1048576 parts=2 fused",
        "python mlp.py bn bf16 checkpoint=other",
        "python mlp.py bf16 half_weights forked_ranks",
        "python half_arithmetic.py bf16 average",
    ],
)
def test_a_shadowed_run_has_the_bits_of_a_run_with_no_probe(lab, command):
    jobs = lab.jobs(reference={"command": command}, steps=10)
    shadowed, plain = jobs.reference().ranks, jobs.rerun("plain", jobs.suite.reference, UNPROBED).ranks
    assert shadowed[0].probed(LossInFp32) and not plain[0].probed(Shadowed)
    assert first_difference(shadowed, plain) is None
    assert final_weights(shadowed) == final_weights(plain) != []


def test_a_program_that_fails_under_a_dispatch_mode_is_judged_without_the_shadow_step(lab):
    refusal = (
        "from torch.utils._python_dispatch import _get_current_dispatch_mode as mode\n"
        "bare.head.weight.register_hook(lambda gradient: gradient * (1 / (mode() is None)))"
    )
    result = lab.judge(shlex.join(["python", "mlp.py", "bf16", "at=1", f"do={refusal}"]))
    assert (result.outcome, [x.check for x in result.not_checked if x.due]) == ("passed", ["probes"])


@pytest.mark.slow
def test_only_the_precision_losses_that_the_reference_does_not_have_fail_a_case(lab, fewer_twins):
    reference = "python half_arithmetic.py average always"

    def findings(words):
        result = lab.judge(f"{reference} {words}", reference, {"must_learn": False, "steps": 6})
        return {(x.cause, x.severity) for x in result.findings}, [x.where for x in result.warnings]

    assert findings("")[0] == {("lost-updates", "warning")}
    assert ("precision-loss", "failure") in findings("bf16 angles")[0]
    verdicts, places = findings("bf16 constant")
    assert verdicts == {("lost-updates", "warning"), ("precision-loss", "warning")} and "offsets" in places
