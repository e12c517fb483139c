import dataclasses
import weakref
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from convcheck.observe.objects import find_tensors, widen_to_fp32


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class Graph:
    """Keeps its tensors in an inner object that points back to it, and computes on demand."""

    def __init__(self, x):
        self._store = SimpleNamespace(mapping={"x": x}, parent=self, gone=weakref.proxy(Frozen(0)))

    @property
    def x(self):
        return self._store.mapping["x"]

    @property
    def dense(self):
        raise AssertionError("a lazy value must not be computed")


class KeyValueCache(SimpleNamespace):
    pass


HOLDERS = [
    (Frozen, lambda held: held.x),
    (Slotted, lambda held: held.x),
    (Graph, lambda held: held.x),
    (lambda x: UserDict(x=x), lambda held: held["x"]),
    (lambda x: Independent(Normal(x, 1.0), 1), lambda held: held.mean),
]


@pytest.mark.parametrize(("build", "read"), HOLDERS)
def test_a_tensor_in_an_object_is_found_after_the_plain_ones_and_widened_in_place(build, read):
    plain, inner = torch.ones(2), torch.ones(3, dtype=torch.bfloat16)
    held = build(inner)
    first, second, *_ = find_tensors(([held], {"plain": plain}))
    assert (first is plain, second is inner) == (True, True)
    assert widen_to_fp32([held])[0] is held
    assert read(held).dtype == torch.float32


def test_a_widened_distribution_keeps_its_gradient_and_its_aliases():
    logits = torch.zeros(3, requires_grad=True)
    policy = widen_to_fp32(Categorical(logits=logits.bfloat16()))
    assert policy.logits is policy._param
    policy.log_prob(torch.tensor(0)).backward()
    assert logits.grad.tolist() == pytest.approx([2 / 3, -1 / 3, -1 / 3], abs=0.01)


@pytest.mark.parametrize(
    "build", [lambda x: KeyValueCache(keys=[x]), lambda x: Frozen([x] * 1000), lambda x: Frozen(nn.ParameterList([x]))]
)
def test_caches_datasets_and_modules_are_not_opened(build):
    assert find_tensors(build(torch.ones(2))) == []


def test_the_search_ends_in_a_list_that_holds_itself_and_in_a_long_chain():
    circular, chain = [], torch.ones(1)
    circular.append(circular)
    for _ in range(1000):
        chain = Frozen(chain)
    assert find_tensors([Frozen(circular), chain]) == []
