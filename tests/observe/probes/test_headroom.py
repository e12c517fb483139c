"""The extra backward passes must not be misled by a custom kernel that can run only once."""

import pytest
import torch
from torch import nn

from convcheck.observe.listener import Backward
from convcheck.observe.probes.headroom import HeadroomProbe
from convcheck.observe.recording.pending import PendingStep
from convcheck.trace.events import Unprobed
from convcheck.trace.run_plan import Interventions, ProbePlan, RunPlan

TEMPERATURE = nn.Parameter(torch.zeros(()))


class Gate(torch.autograd.Function):
    """Multiplies two tensors. Like Liger's SwiGLU, backward can overwrite them unnoticed by autograd."""

    @staticmethod
    def forward(ctx, a, b, kind):
        ctx.save_for_backward(a)
        ctx.b, ctx.kind = [b.detach()] if kind == "hidden" else b.detach(), kind
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        (a,), b = ctx.saved_tensors, ctx.b[0] if ctx.kind == "hidden" else ctx.b
        of_a, of_b = gradient * b, gradient * a
        if ctx.kind == "pure":
            return of_a, of_b, None
        return a.data.copy_(of_a), b.data.copy_(of_b), None


def probe(kind, monkeypatch, earlier_losses=()):
    """Return the probe's event at a loss scale that is too low, and a gradient from the program's own backward."""
    torch.manual_seed(0)
    layer = nn.Linear(8, 16).half()
    names = {id(layer.weight): "weight", id(TEMPERATURE): "temperature"}
    monkeypatch.setattr("convcheck.observe.graph.parameter_names", lambda: names)
    a, b = (x.clone() for x in layer(torch.randn(32, 8).half()).chunk(2, 1))
    loss = Gate.apply(a, b, kind).float().square().mean() * 2**-14
    events, pending = [], PendingStep(backwards=1)
    pending.compute["float16"] = 1
    run_plan = RunPlan(1, probes=ProbePlan([1]), interventions=Interventions(eager=True))
    headroom = HeadroomProbe(run_plan, events.append)
    for root in (*earlier_losses, loss):
        headroom.backward_begins(Backward(1, [root], [None], pending))
    loss.backward()
    (event,) = events
    return event, layer.weight.grad


def test_a_kernel_that_overwrites_its_saved_tensors_is_measured_like_one_that_does_not(monkeypatch):
    (expected, expected_gradient), (found, gradient) = (probe(x, monkeypatch) for x in ("pure", "overwrites"))
    assert found == expected
    assert found.tensors["weight"][0] == pytest.approx(0.5, abs=0.45) and found.lowest > 0
    assert torch.equal(gradient, expected_gradient)


def test_no_scale_is_called_safe_if_two_backward_passes_disagree(monkeypatch):
    event, _ = probe("hidden", monkeypatch)
    assert isinstance(event, Unprobed) and "different gradients" in event.reason


@pytest.mark.parametrize("weight", [TEMPERATURE, torch.zeros((), requires_grad=True)], ids=["parameter", "tensor"])
def test_the_probe_waits_for_a_loss_whose_gradient_passes_through_fp16(weight, monkeypatch):
    assert probe("pure", monkeypatch, [weight.exp()])[0] == probe("pure", monkeypatch)[0]
