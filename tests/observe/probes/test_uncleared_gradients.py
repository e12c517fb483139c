from types import SimpleNamespace

import pytest
import torch
from torch import nn

from convcheck.observe.listener import Backward, Update
from convcheck.observe.probes import uncleared_gradients
from convcheck.trace.events import Uncleared
from convcheck.trace.run_plan import ProbePlan, RunPlan

EACH = "for p in net.parameters(): "
OWN_GRADIENTS = "own = torch.autograd.grad(loss(), net.parameters())\n"
EACH_OWN = "for p, g in zip(net.parameters(), own): "
PLAIN = "backward(); optimizer.step()"
BUCKET_VIEWS = "nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)"


@pytest.fixture
def reports(monkeypatch):
    """Runs a step's code ten times in this process, and returns the step and the origin of each report."""
    monkeypatch.setattr(uncleared_gradients, "parameter_names", dict)  # it would search every object in the process

    def run(step_code):
        events, torch_rng = [], torch.Generator().manual_seed(0)
        probe = uncleared_gradients.UnclearedGradientsProbe(RunPlan(10, probes=ProbePlan([1, 10])), events.append)
        net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
        names = {"net": net, "torch": torch, "nn": nn}

        def loss():
            return net(torch.randn(16, 8, generator=torch_rng)).square().mean()

        def backward():
            call = Backward(names["step"], [loss()], [None], None)
            probe.backward_begins(call)
            call.roots[0].backward()
            probe.backward_ends(call)

        def observed_optimizer(module):
            optimizer = torch.optim.SGD(module.parameters(), 0.01)
            trained = {name: SimpleNamespace(held=x, parameter=x) for name, x in module.named_parameters()}
            optimizer.register_step_pre_hook(
                lambda *_: probe.update_begins(Update(names["step"], 0, optimizer, trained))
            )
            optimizer.register_step_post_hook(
                lambda *_: probe.update_ends(Update(names["step"], 0, optimizer, trained))
            )
            return optimizer

        optimizers = zip(("optimizer", "first", "last"), map(observed_optimizer, (net, net[0], net[2])), strict=True)
        names.update(optimizers, loss=loss, backward=backward)
        for step in range(1, 11):
            names["step"] = step
            exec(step_code, names)
        return [(x.step, x.left_by) for x in events]

    return run


@pytest.mark.parametrize(
    ("step_code", "first_step"),
    [
        (PLAIN, 2),
        (f"net[0].zero_grad(); {PLAIN}", 2),
        (f"{PLAIN}\nif step % 4 == 0: net.zero_grad()", 2),
        (f"if step < 5: net.zero_grad(False)\n{PLAIN}", 5),
        ("backward(); nn.utils.clip_grad_norm_(net.parameters(), 0.01); optimizer.step()", 2),
    ],
)
def test_a_gradient_that_is_carried_into_the_next_step_is_reported(reports, step_code, first_step):
    assert reports(step_code)[0] == (first_step, "last step")


@pytest.mark.parametrize(
    "step_code",
    [
        f"{PLAIN}; net.zero_grad()",
        f"{EACH}p.grad = None\n{PLAIN}",
        f"optimizer.zero_grad(set_to_none=False); {PLAIN}",
        f"{EACH}p.grad is None or p.grad.data.zero_()\n{PLAIN}",
        f"{EACH}p.grad is None or p.grad.mul_(0.9)\n{PLAIN}",
        f"if step == 1: optimizer.register_step_post_hook(lambda o, *_: o.zero_grad(False))\n{PLAIN}",
        f"net.zero_grad(); backward(); {PLAIN}",
        f"{OWN_GRADIENTS}{EACH_OWN}p.grad = g\noptimizer.step()",
        f"{OWN_GRADIENTS}backward()\n{EACH_OWN}p.grad.copy_(g)\noptimizer.step()",
        "first.zero_grad(); backward(); first.step()\nif step % 3 == 0: last.step(); last.zero_grad()",
    ],
)
def test_other_ways_to_clear_or_to_accumulate_are_not_reported(reports, step_code):
    assert reports(step_code) == []


@pytest.mark.parametrize(
    ("lines", "step"),
    [
        pytest.param({"half": "torch.float16"}, 2, id="fp16"),
        pytest.param({"half": "torch.float16", "scale": "2.0**30"}, 2, id="an inf stays"),
        pytest.param({"ranks": 2, "wrap": BUCKET_VIEWS}, 3, id="bucket views", marks=pytest.mark.slow),
    ],
)
def test_the_line_of_the_backward_call_is_named(flawed, lines, step):
    assert flawed.lints(steps=4, clear="pass", **lines) == [("uncleared-gradients", step, "backward.py:1")]


@pytest.mark.slow
def test_zeroed_bucket_views_and_skipped_steps_are_not_reported(flawed):
    skipping = {"half": "torch.float16", "scale": "2.0**20"}
    assert flawed.lints(ranks=2, wrap=BUCKET_VIEWS, clear="net.zero_grad(False)", **skipping) == []


@pytest.mark.parametrize("words", ["", pytest.param("in_place", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("when", "left_by"),
    [("before_its_backward", []), ("after_its_step", ["other optimizer"]), ("never", ["last step"])],
)
def test_a_critic_must_not_step_with_the_generators_gradients(lab, when, left_by, words):
    events = lab.watch(f"python adversaries.py {when} {words}", steps=4).ranks[0].probed(Uncleared)
    assert [(x.step, x.left_by) for x in sorted(events, key=lambda x: x.step)[:1]] == [(2, x) for x in left_by]
