"""Divides the gap between the real loss and the fp32 lane's among the places that round.

A rounding error `e` in a tensor moves the loss by `e . (g + g32) / 2`, where `g` and `g32` are the loss's gradients
with respect to that tensor in the real run and in the fp32 lane. This is the trapezoid rule, and it is exact for a
quadratic loss. Of that, `e . g32` has a random sign. The rest, `e . (g - g32) / 2`, comes from the loss's curvature: it
does not average out, and training cannot remove it.

A tensor that autograd does not track has no gradient, so its error is carried on to the first one that has.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from convcheck.observe.numerics.operators import OPERATORS
from convcheck.observe.shadow.call import NARROW, Call, Finish, Pick, as_real
from convcheck.observe.shadow.errors import distance
from convcheck.observe.shadow.sites import Site, Sites
from convcheck.observe.shadow.store import Blame, Budget, Shadow, Store
from convcheck.observe.tensors import dtype_name, is_plain
from convcheck.observe.wrapping import Probing
from convcheck.trace.shadow_events import RoundingCost

_SAMPLE = 2**18
"""Elements. Of a larger error, evenly spaced ones are kept until backward."""
_MOST_BYTES = 128 * 2**20
"""Of the shadow step's budget. Beyond it the errors of the earliest layers are dropped."""
_ONE_ROUNDING = 1.0
"""Times the dtype's epsilon. An operator whose result is farther off has inherited the error from its input."""


class Attribution:
    def __init__(self, sites: Sites, budget: Budget, shadow_of: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        self._sites, self._budget, self._shadow_of = sites, budget, shadow_of
        self._untracked = Store(budget)
        """For a tensor that autograd does not track: what fp32 makes of the last real values that it does track."""
        self._unsettled: WeakKeyDictionary[torch.UntypedStorage, tuple[object, Blame]] = WeakKeyDictionary()
        """Results that have no node yet, with the keys of their errors."""
        self._errors: dict[object, torch.Tensor] = {}
        """Each waits for its tensor's gradient."""
        self._costs: defaultdict[Blame, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def forget(self, tensors: list[torch.Tensor]) -> None:
        self._untracked.drop(*tensors)
        for x in filter(is_plain, tensors):
            self._unsettled.pop(x.untyped_storage(), None)

    def end_step(self) -> None:
        self._untracked.drop_all_but_constants()
        self._unsettled.clear()
        self._errors.clear()
        self._costs.clear()
        self._budget.reserved = 0

    def before(self, call: Call, in_fp32: Callable[[Call, Pick], list[torch.Tensor]]) -> Finish:
        for x in call.inputs:
            self.settle(x)
        carried = {id(x): shadow for x in call.inputs if (shadow := self._untracked.get(x))}
        if not carried and not call.has_any(NARROW):
            return lambda _: self.forget(call.written)
        unrounded = in_fp32(call, lambda x: carried[id(x)].exact if id(x) in carried else x)
        inherited = max(carried.values(), key=lambda x: x.error).blame if carried else None
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)

        def finish(result: Any) -> None:
            for output, values in zip(call.outputs(result), unrounded, strict=True):
                if not (is_plain(output) and output.is_floating_point() and output.shape == values.shape):
                    continue
                is_whole = is_tracked and output._base is None  # then a sample of its error is enough
                error = distance(output.to(values.dtype), values) if inherited or not is_whole else 0.0
                blame = inherited
                if output.dtype in NARROW and (not blame or error < _ONE_ROUNDING * torch.finfo(output.dtype).eps):
                    blame = Blame(output.dtype, self._sites.here(call.name))
                if blame and is_whole:
                    self._keep_error(output, values, blame)
                elif blame and error:
                    self._untracked.put(output, Shadow((values,), error, blame))
                else:
                    self.forget([output])

        return finish

    def settle(self, x: torch.Tensor) -> None:
        """Autograd gives a result its node only after the operator has returned. So this waits for its first use."""
        base = x if x._base is None else x._base
        if not is_plain(base) or base.grad_fn is None:
            return
        # The result of a custom autograd function was not tracked while it was computed.
        if (shadow := self._untracked.get(base)) and shadow.blame:
            self._keep_error(base, shadow.exact, shadow.blame)
        if waiting := self._unsettled.pop(base.untyped_storage(), None):
            base.grad_fn.register_prehook(functools.partial(self._weigh, *waiting, base.output_nr))

    def _keep_error(self, x: torch.Tensor, unrounded: torch.Tensor, blame: Blame) -> None:
        self._untracked.drop(x)
        key, error = object(), (_sample(x).to(unrounded.dtype) - _sample(unrounded)).bfloat16()
        self._errors[key] = error.nan_to_num_(0, 0, 0)  # where a mask has put minus infinity
        self._unsettled[x.untyped_storage()] = key, blame
        self._budget.reserved += error.nbytes
        while self._budget.reserved > _MOST_BYTES:
            self._budget.reserved -= self._errors.pop(next(iter(self._errors))).nbytes

    def _weigh(self, key: object, blame: Blame, output: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        gradient, error = gradients[output], self._errors.get(key)
        # A forward pass may take derivatives of its own, and those are not the loss's.
        if (
            self._sites.phase != "backward"
            or Probing.active
            or error is None
            or gradient is None
            or not is_plain(gradient)
        ):
            return
        Probing.active = True
        try:
            with torch.no_grad():
                shadow = self._shadow_of(gradient)
                real, exact = _sample(gradient).float(), _sample(gradient if shadow is None else shadow).float()
                weights = error.float() * (gradient.numel() / len(error) / 2)
                self._costs[blame].append(((weights * (real + exact)).sum(), (weights * (real - exact)).sum()))
        finally:
            Probing.active = False

    def taken(self) -> Iterator[RoundingCost]:
        """One for each module and line. It has the operator that costs most there."""
        by_line: defaultdict[object, list[tuple[float, float, Blame]]] = defaultdict(list)
        for blame, terms in self._costs.items():
            gap, floor = (sum(map(float, column)) for column in zip(*terms, strict=True))
            by_line[_line_of(blame.rounded)].append((gap, floor, blame))
        for costs in by_line.values():
            worst = max(costs, key=lambda cost: cost[1])[2]
            yield RoundingCost(
                place=self._sites.named(worst.rounded),
                dtype=dtype_name(worst.dtype),
                gap=sum(cost[0] for cost in costs),
                floor=sum(cost[1] for cost in costs),
                has_matmul=any(cost[2].rounded.place.operator.removeprefix("aten.") in OPERATORS for cost in costs),
            )


def _line_of(site: Site) -> tuple[int, str | None]:
    return id(site.module), site.place.source


def _sample(x: torch.Tensor) -> torch.Tensor:
    """An odd stride does not keep to a few columns of a layer whose width is a power of two."""
    return as_real(x).detach().reshape(-1)[:: -(-x.numel() // _SAMPLE) | 1]
