"""The comparison of one module with its copies, and what it saves on large ones."""

import pytest
import torch
from torch import nn

from convcheck.observe import module_copy


class Gated(nn.Module):
    def __init__(self, width, detached=False):
        super().__init__()
        self.weight, self.detached = nn.Parameter(torch.randn(width, width) / width**0.5), detached

    def forward(self, x):
        y = x @ self.weight
        return y * (y.detach() if self.detached else y)


def compared(module, x, slopes=None):
    return module_copy.compare(module, ((x,), {}), module(x), None, True, {} if slopes is None else slopes)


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
    module_copy.compare(table, ((rows,), {}), weights, None, True, {})
    assert torch.equal(table.weight, weights)


@pytest.mark.parametrize(("dtype", "differs"), [(torch.float32, False), (torch.bfloat16, True)])
def test_only_a_module_in_a_coarser_format_is_apart_from_its_fp32_copy(dtype, differs):
    assert bool(compared(nn.Linear(64, 64).to(dtype), torch.randn(4, 64).to(dtype)).output) == differs
