"""The extra backward passes must not be misled by a custom kernel that can run only once."""

import pytest
import torch
from torch import nn

from convcheck.observe.listener import Backward
from convcheck.observe.probes.headroom import HeadroomProbe
from convcheck.observe.recording.pending import PendingStep
from convcheck.trace.events import Unprobed
from convcheck.trace.watch import Interventions, ProbePlan, Watch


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


def probe(kind, monkeypatch):
    """Return the probe's event at a loss scale that is too low, and a gradient from the program's own backward."""
    torch.manual_seed(0)
    layer = nn.Linear(8, 16).half()
    monkeypatch.setattr("convcheck.observe.graph.parameter_names", lambda: {id(layer.weight): "weight"})
    a, b = (x.clone() for x in layer(torch.randn(32, 8).half()).chunk(2, 1))
    loss = Gate.apply(a, b, kind).float().square().mean() * 2**-14
    events, pending = [], PendingStep(backwards=1)
    pending.compute["float16"] = 1
    watch = Watch(1, probes=ProbePlan([1]), interventions=Interventions(eager=True))
    HeadroomProbe(watch, events.append).backward_begins(Backward(1, [loss], [None], pending))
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
