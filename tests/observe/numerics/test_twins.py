"""A case's rerun must not share the errors of the case's own casts."""

import pytest
import torch

from convcheck.observe.numerics.twins import Twin


def correlation(a, b):
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).detach())[0, 1])


@pytest.fixture
def weights():
    return torch.nn.Parameter(torch.randn(200, 100, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[100:]])
def test_a_recast_has_errors_of_its_own_and_of_the_same_size(weights, view):
    operand, exact = view(weights.half()), view(weights)
    own_errors = operand - exact
    nudged, recast = (Twin("fp16", -1, recasts).round_operand(operand) - exact for recasts in (False, True))
    assert correlation(own_errors, recast) < 0.25 < 0.45 < correlation(own_errors, nudged)
    assert 1 < recast.norm() / own_errors.norm() < 2


def test_a_cast_that_is_older_than_the_weights_stays_so(weights):
    stale = weights.half()
    weights.data += 1
    assert torch.equal(Twin("fp16", -1, recasts=True).round_operand(stale), stale)
