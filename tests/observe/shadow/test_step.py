"""Which steps the shadow step covers, and its verdicts from end to end."""

import pytest

from convcheck.judge.jobs import Variation
from convcheck.judge.probe_rerun import shadow_variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.shadow_events import Evaluation, LossInFp32, PersistentDtypes
from convcheck.trace.watch import ProbePlan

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


def test_the_rerun_goes_as_far_as_the_first_evaluation_or_with_half_copies_to_the_end(lab):
    def planned(words):
        trace = lab.watch(f"python half_arithmetic.py {words}", steps=8).ranks[0]
        assert [x.step for x in trace.probed(Evaluation)] == [5]
        assert trace.probed(PersistentDtypes)[-1].state["square"].holds == "float32"
        variation = shadow_variation(trace, logs_all=False)
        return variation.steps, variation.probes.shadow_steps, shadow_variation(trace, logs_all=True).steps

    assert planned("bf16") == (5, [1, 5], 3)
    assert planned("bf16 average") == (8, [1, 8], 8)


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
