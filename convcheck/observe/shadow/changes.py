"""Follows each half-precision tensor that lasts from step to step, to see which of its changes round away.

A change may be made in place or by a new tensor that replaces the old, in half precision or by way of fp32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from convcheck.observe.measure import norm
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.shadow.call import Call, is_float
from convcheck.observe.shadow.sites import Site, Sites
from convcheck.observe.tensors import HALF, is_plain

_NEAR = 0.5
"""Of a tensor's norm. A result that is farther from it is another quantity, not its next value."""
_NO_CHANGE = 1e-6
"""Of a tensor's norm. fp32 would lose much of so small a change too."""
_CANCELS = 0.5
"""Of the largest of a step's changes. If they add up to less, their sum is judged too."""
_SAMPLE, _SAME = 512, 0.05
"""A tensor holds a remainder if so many of their elements agree to within this."""
_LEAST_STEPS = 2
"""A tensor lasts if the same operator has changed it, or what it was made from, in so many steps."""
_NOT_CHANGES = ("empty", "resize", "set_", "_amp_", "zero", "fill", "_like", "batch_norm")


@dataclass(frozen=True)
class Account:
    """Of one operator's changes to one tensor."""

    steps: frozenset[int] = frozenset()
    exact: float = 0.0
    """The sum of the exact changes' squares."""
    lost: float = 0.0
    """The same over the elements that did not move."""

    def plus(self, step: int, exact: float, lost: float) -> Account:
        return Account(self.steps | {step}, self.exact + exact**2, self.lost + lost**2)


@dataclass(frozen=True)
class _Net:
    """What one step's changes to a tensor come to, on a sample of its elements.

    In `average.mul_(0.99).add_(x, alpha=0.01)` each operator moves the tensor, and the second moves it back.
    """

    step: int
    site: Site
    start: torch.Tensor
    now: torch.Tensor
    exact: torch.Tensor
    largest: float
    """The norm of the largest single change."""

    def added_to(self, accounts: dict[Site, Account]) -> dict[Site, Account]:
        size = float(norm(self.exact))
        if not _NO_CHANGE * float(norm(self.start)) < size < _CANCELS * self.largest:
            return accounts
        lost = float(norm(self.exact * (self.now == self.start)))
        return accounts | {self.site: accounts.get(self.site, Account()).plus(self.step, size, lost)}


@dataclass
class _Lineage:
    accounts: dict[Site, Account] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    last_half: torch.Tensor | None = None
    """For an fp32 tensor, the half-precision one of which it is the next value."""
    compensated: set[Site] = field(default_factory=set)
    """The operators whose remainder the program keeps, as Kahan summation does. Its descendants share the set."""
    net: _Net | None = None
    net_accounts: dict[Site, Account] = field(default_factory=dict)
    """Of earlier steps whose changes mostly cancelled, by the last operator."""

    def add_to_net(self, step: int, site: Site, old: torch.Tensor, exact: torch.Tensor, new: torch.Tensor) -> None:
        start, change = _sample(old), _sample(exact) - _sample(old)
        largest, net = float(norm(change)), self.net
        # One storage may hold many tensors, so the next change must start where the last one ended.
        if net and net.step == step and torch.equal(net.now, start):
            start, change, largest = net.start, net.exact + change, max(net.largest, largest)
        elif net:
            self.net_accounts = net.added_to(self.net_accounts)
        self.net = _Net(step, site, start, _sample(new), change, largest)

    def judged(self) -> dict[Site, Account]:
        accounts = {site: replace(x, lost=0.0) if site in self.compensated else x for site, x in self.accounts.items()}
        if self.net and not self.compensated:
            for site, net in self.net.added_to(self.net_accounts).items():
                own = accounts[site]
                if len(net.steps) >= _LEAST_STEPS and net.lost / net.exact > own.lost / own.exact:
                    accounts[site] = net
        return {site: x for site, x in accounts.items() if len(x.steps) >= _LEAST_STEPS}


class Changes:
    def __init__(self, sites: Sites) -> None:
        self.step = 1
        self._sites = sites
        self._lineages: WeakKeyDictionary[torch.UntypedStorage, _Lineage] = WeakKeyDictionary()
        self._fresh: WeakSet[torch.UntypedStorage] = WeakSet()
        """Made in this step, and so not known to last."""
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()
        """Noise, and what was made from it in this step. Stochastic rounding loses nothing on average."""
        self._remainders: dict[int, list[tuple[torch.Tensor, _Lineage, Site]]] = {}

    def end_step(self, step: int) -> None:
        self.step = step + 1
        self._fresh, self._random, self._remainders = WeakSet(), WeakSet(), {}
        # An fp32 tensor that outlives a step is a master, and keeps its changes itself.
        self._lineages = WeakKeyDictionary({key: x for key, x in self._lineages.items() if x.last_half is None})

    def lasting(self) -> Iterator[tuple[torch.UntypedStorage, torch.dtype, dict[Site, Account]]]:
        for storage, lineage in list(self._lineages.items()):
            if lineage.dtype and lineage.last_half is None and (accounts := lineage.judged()):
                yield storage, lineage.dtype, accounts

    def before(self, call: Call) -> Callable[[Any], None]:
        inputs = list(filter(is_plain, call.inputs))
        is_random = call.is_random or any(x.untyped_storage() in self._random for x in inputs)
        olds: dict[int, torch.Tensor] = {}
        exact: list[torch.Tensor] = []
        if not is_random and _may_change(call) and any(map(self._may_last, inputs)):
            # What is overwritten must be read first.
            overwritten = {id(x.untyped_storage()) for x in call.written if is_plain(x)}
            for x in filter(self._may_last, inputs):
                old = self._last_half(x)
                olds[id(x)] = old.clone() if id(old.untyped_storage()) in overwritten else old
            exact = call.again()

        def finish(result: Any) -> None:
            for at, output in enumerate(call.outputs(result)):
                if not is_plain(output):
                    continue
                if at >= len(call.written):
                    self._fresh.add(output.untyped_storage())
                if is_random:
                    self._random.add(output.untyped_storage())
                    self._lineages.pop(output.untyped_storage(), None)
                elif is_float(output):
                    self._look_for_remainder(output)
                    if exact:
                        self._follow(call, at, output, exact[at], olds)

        return finish

    def _may_last(self, x: torch.Tensor) -> bool:
        storage = x.untyped_storage()
        return storage in self._lineages or (x.dtype in HALF and storage not in self._fresh)

    def _last_half(self, x: torch.Tensor) -> torch.Tensor:
        lineage = self._lineages.get(x.untyped_storage())
        return x if lineage is None or lineage.last_half is None else lineage.last_half

    def _follow(
        self, call: Call, at: int, output: torch.Tensor, exact: torch.Tensor, olds: dict[int, torch.Tensor]
    ) -> None:
        in_place = at < len(call.written) and call.family != "copy" and "out" not in call.kwargs
        given = [output] if in_place else [x for x in call.inputs_of(at) if x is not output]
        alike = [x for x in given if id(x) in olds and olds[id(x)].shape == output.shape == exact.shape]
        gaps = [(float(norm(exact - olds[id(x)])), float(norm(olds[id(x)])), x) for x in alike]
        gap, size, parent = min(gaps, key=lambda entry: entry[0], default=(math.nan, 0.0, output))
        if not (gap <= _NEAR * size or (in_place and math.isfinite(gap))):
            if output.nbytes == output.untyped_storage().nbytes():
                self._lineages.pop(output.untyped_storage(), None)
            return
        old, lineage = olds[id(parent)], self._lineages.get(parent.untyped_storage(), _Lineage())
        lineage = replace(lineage, accounts=dict(lineage.accounts), dtype=old.dtype, last_half=None)
        self._lineages[output.untyped_storage()] = lineage
        if output.dtype not in HALF:
            lineage.last_half = old
        elif gap > _NO_CHANGE * size:
            site = self._sites.here(call.name)
            lost = float(norm((exact - old) * (output == old)))
            lineage.accounts[site] = lineage.accounts.get(site, Account()).plus(self.step, gap, lost)
            lineage.add_to_net(self.step, site, old, exact, output)
            if lost and site not in lineage.compensated:
                remainder = _sample(exact) - _sample(output)
                self._remainders.setdefault(output.numel(), []).append((remainder, lineage, site))

    def _look_for_remainder(self, output: torch.Tensor) -> None:
        waiting = [x for x in self._remainders.get(output.numel(), ()) if x[0].device == output.device]
        if not waiting:
            return
        remainders, sample = torch.stack([x[0] for x in waiting]), _sample(output)
        gaps = torch.minimum((remainders - sample).norm(dim=1), (remainders + sample).norm(dim=1))
        for (_, lineage, site), kept in zip(waiting, (gaps < _SAME * remainders.norm(dim=1)).tolist(), strict=True):
            if kept:
                lineage.compensated.add(site)


def _may_change(call: Call) -> bool:
    if call.operator.namespace != "aten" or any(word in call.name for word in _NOT_CHANGES):
        return False
    is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)
    return not is_differentiated and not find_operator(call.operator)


def _sample(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1)[:: max(x.numel() // _SAMPLE, 1)].float()
