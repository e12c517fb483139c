"""A probe never changes the program's state."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

from convcheck.observe.purity import is_pure

SEEN, SETTINGS, TOTAL, calls = [], {"gain": 2}, torch.zeros(()), 0


def doubled(x):
    return x * SETTINGS["gain"]


def counted(x):
    global calls
    calls += 1
    return x


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = 0.5
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor


class Base(nn.Linear):
    shared = []  # noqa: RUF012

    def __init__(self):
        super().__init__(2, 2)
        self.own, self.count, self.source, self.act = [], torch.zeros(()), random.Random(), nn.functional.gelu


def module(forward):
    return type("Custom", (Base,), {"forward": forward})()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.act(x @ self.weight) * torch.rsqrt(x.pow(2).mean()),
        lambda self, x: doubled(x),
        lambda self, x: Halve.apply(x),
        lambda self, x: Base.forward(self, x),
        lambda self, x: self.own.append(x) or self.count.add_(1),  # a copy has these of its own
        torch.no_grad()(lambda self, x: x + 1),
    ],
)
def test_code_that_reaches_only_the_modules_own_is_pure(forward):
    assert is_pure(module(forward))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: SEEN.append(x),
        lambda self, x: self.shared.append(x),
        lambda self, x: TOTAL.add_(1),
        lambda self, x: counted(x),
        lambda self, x: x * random.random(),
        lambda self, x: x * self.source.random(),
        lambda self, x: print(x),
        lambda self, x: setattr(type(self), "calls", 1),
        torch.no_grad()(lambda self, x: counted(x)),
    ],
)
def test_code_that_reaches_further_is_not(forward):
    assert not is_pure(module(forward))
    assert not is_pure(nn.Sequential(module(forward)))


STATEFUL = """
import random, sys, torch, torchmetrics
from torch import nn
calls, hooked = [], []
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())
    def forward(self, x):
        self.total += 1
        return x
class Logging(nn.Module):
    def forward(self, x):
        calls.append(random.random())
        return x * 1
class Stepping(torch.optim.SGD):
    def step(self):
        self.on_step()
        return super().step()
torch.manual_seed(0)
half = "bf16" in sys.argv
net = nn.Sequential(nn.Linear(16, 32), Counting(), Logging(), nn.Linear(32, 1))
net.to(torch.bfloat16 if half else torch.float32)
optimizer, steps = Stepping(net.parameters(), 0.1), []
optimizer.on_step = lambda: steps.append(1)
running, truth = torchmetrics.MeanMetric(), torch.randn(16, 1) / 4
for step in range(1, 21):
    x = torch.randn(64, 16)
    with torch.autocast("cpu", torch.float16, enabled="fp16" in sys.argv):
        y = net(x.to(net[0].weight.dtype))
    y.register_hook(lambda gradient: hooked.append(1))
    loss = (y.float() - x @ truth).square().mean()
    running(loss)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    print("counts", int(running.weight), int(net[1].total), len(calls), len(hooked), len(steps))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "causes"), [("fp16", []), ("bf16", ["lost-updates"])])
def test_metrics_counters_hooks_and_optimizers_hear_of_each_step_once(lab, precision, causes):
    (lab.programs / "stateful.py").write_text(STATEFUL)
    result = lab.judge(f"python stateful.py {precision}", "python stateful.py", {"preload": ["torchmetrics"]})
    assert ([x.cause for x in result.findings], result.reason) == (causes, None)
    log = (Path(result.folder) / "rank0.log").read_text()
    assert log.splitlines()[-1] == "counts 20 20 20 20 20"
