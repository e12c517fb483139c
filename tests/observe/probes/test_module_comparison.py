"""The comparison of one module with its copies."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

from convcheck.observe.probes.module_comparison import compare_module
from convcheck.trace.events import Modules
from convcheck.trace.reader import read_run


class Gated(nn.Module):
    def __init__(self, width, detached=False):
        super().__init__()
        self.weight, self.detached = nn.Parameter(torch.randn(width, width) / width**0.5), detached

    def forward(self, x):
        y = x @ self.weight
        return y * (y.detach() if self.detached else y)


def compared(module, x, slopes=None):
    return compare_module(module, ((x,), {}), module(x), {} if slopes is None else slopes)


@pytest.mark.parametrize(("width", "measured"), [(8, 3), (512, 2)])
def test_one_large_module_stands_for_those_with_its_settings(width, measured):
    slopes, layers = {}, [Gated(width), Gated(width), Gated(width, detached=True)]
    found = [compared(layer, torch.randn(4, width), slopes).slope for layer in layers]
    assert found == pytest.approx([0, 0, 0.5], abs=1e-3)
    assert len(slopes) == measured


def test_a_copy_that_shares_the_weights_leaves_them_and_their_graph_alone():
    layer, x = nn.Linear(64, 64), torch.randn(4, 64, requires_grad=True)
    weights = layer.weight.detach().clone()
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
        found = compared(layer, x)
    assert 1e-4 < found.output < 1e-2 and 1e-4 < found.gradient < 1e-2
    assert layer.weight.grad is None and torch.equal(layer.weight, weights)
    output.sum().backward()


def test_an_embedding_that_renormalises_gets_weights_of_its_own():
    table, rows = nn.Embedding(4, 8, max_norm=0.1), torch.arange(4)
    weights = table.weight.detach().clone()
    compare_module(table, ((rows,), {}), weights, {})
    assert torch.equal(table.weight, weights)


@pytest.mark.parametrize(("dtype", "differs"), [(torch.float32, False), (torch.bfloat16, True)])
def test_only_a_module_in_a_coarser_format_is_apart_from_its_fp32_copy(dtype, differs):
    assert bool(compared(nn.Linear(64, 64).to(dtype), torch.randn(4, 64).to(dtype)).output) == differs


def test_stale_casts_of_the_weights_are_measured():
    layer, x = nn.Linear(64, 64), torch.randn(4, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert compared(layer, x).stale == 0
        with torch.no_grad():
            layer.weight *= 2
            layer.bias *= 2
        assert compared(layer, x).stale == pytest.approx(0.5, abs=0.01)


def test_a_module_whose_output_does_not_repeat_is_left_out():
    calls = itertools.count(1)

    class Counting(nn.Module):
        def forward(self, x):
            return x * next(calls)

    assert compared(Counting(), torch.ones(4)) is None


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
net = nn.Sequential(nn.Linear(16, 32), Counting(), Logging(), nn.Linear(32, 1))
optimizer, steps = Stepping(net.parameters(), 0.1), []
optimizer.on_step = lambda: steps.append(1)
running, truth = torchmetrics.MeanMetric(), torch.randn(16, 1) / 4
for step in range(1, 21):
    x = torch.randn(64, 16)
    with torch.autocast("cpu", torch.float16, enabled="fp16" in sys.argv):
        y = net(x)
    y.register_hook(lambda gradient: hooked.append(1))
    loss = (y.float() - x @ truth).square().mean()
    running(loss)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    print("counts", int(running.weight), int(net[1].total), len(calls), len(hooked), len(steps))
"""


@pytest.mark.slow
def test_modules_with_side_effects_run_twice_only_after_the_last_step(lab, fewer_twins):
    (lab.programs / "stateful.py").write_text(STATEFUL)
    result = lab.judge("python stateful.py fp16", "python stateful.py", {"preload": ["torchmetrics"]})
    assert (result.findings, result.reason) == ([], None)
    assert (Path(result.folder) / "rank0.log").read_text().splitlines()[-1] == "counts 20 20 20 20 20"
    (trace,) = read_run(Path(result.folder))
    compared = [(event.step, [x.name for x in event.modules]) for event in trace.probed(Modules)]
    assert compared == [(1, ["0", "3"]), (20, ["0", "3"]), (1, ["1", "2"]), (20, ["1", "2"])]
