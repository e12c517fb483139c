import pytest
import torch
from torch.distributions import Categorical
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, nll_loss

from convcheck.observe.listener import Backward
from convcheck.observe.probes import double_softmax
from convcheck.trace.run_plan import ProbePlan, RunPlan

LABELS, ONE_HOT = torch.arange(4), torch.eye(4)
LOSSES = {
    "softmax": ("softmax", lambda x: cross_entropy(x.softmax(1), LABELS)),
    "through views": (
        "softmax",
        lambda x: cross_entropy(x.softmax(1).double().t().contiguous().permute(1, 0)[:, :4].float(), LABELS),
    ),
    "soft targets": ("softmax", lambda x: cross_entropy(x.softmax(1), ONE_HOT, label_smoothing=0.1)),
    "Categorical": ("softmax", lambda x: -Categorical(logits=x.softmax(1)).log_prob(LABELS).mean()),
    "sigmoid": ("sigmoid", lambda x: binary_cross_entropy_with_logits(x.sigmoid(), ONE_HOT)),
    "log_softmax": (None, lambda x: cross_entropy(x.log_softmax(1), LABELS)),
    "softmax into NLL": (None, lambda x: nll_loss(x.softmax(1), LABELS)),
    "log of softmax": (None, lambda x: cross_entropy(x.softmax(1).log(), LABELS)),
    "attention": (None, lambda x: cross_entropy(x.softmax(1) @ x, LABELS)),
    "a router": (None, lambda x: cross_entropy(x.softmax(1) * x, LABELS)),
    "probabilities as targets": (
        None,
        lambda x: cross_entropy(x, x.softmax(1)) + binary_cross_entropy_with_logits(x, x.sigmoid()),
    ),
}


@pytest.mark.parametrize(("doubled", "loss_of"), LOSSES.values(), ids=LOSSES)
def test_only_probabilities_that_are_used_as_logits_are_reported(doubled, loss_of, monkeypatch):
    monkeypatch.setattr(double_softmax, "OperatorTap", lambda *_: None)  # it would stay registered in this process
    events, loss = [], loss_of(torch.randn(4, 4, requires_grad=True))
    probe = double_softmax.DoubleSoftmaxProbe(RunPlan(1, probes=ProbePlan([1])), events.append)
    probe.backward_begins(Backward(1, [loss], [None], None))
    assert [x.function for x in events] == ([doubled] if doubled else [])


def test_the_line_of_the_first_sigmoid_is_named(flawed):
    loss = "functional.binary_cross_entropy_with_logits(out, torch.eye(4)[y])"
    assert flawed.lints(steps=3, forward="model(x).sigmoid()", loss=loss) == [("double-softmax", 1, "forward.py:1")]


@pytest.mark.slow
def test_a_softmax_module_is_found_through_autocast_and_ddp(flawed):
    wrap = "nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)"
    lints = flawed.lints(steps=3, ranks=2, half="torch.bfloat16", setup="net.append(nn.Softmax(1))", wrap=wrap)
    assert lints == [("double-softmax", 1, flawed.line_of("super().forward"))]
