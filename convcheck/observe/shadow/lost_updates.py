"""Finds updates that round away in persistent half-precision tensors: weights, optimizer state and running averages.

Whenever an operator changes such a tensor, the change is recomputed in fp32. The part of it that falls on elements
which did not move is lost. A tensor may be changed in place or replaced by a new one, directly or by way of fp32, so
its `_History` is handed on to the tensor that succeeds it.

Three techniques lose nothing on average, and are recognised: stochastic rounding, Kahan summation and fp32 master
weights.
"""

from __future__ import annotations

import gc
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.graph import Site, SiteMap
from convcheck.observe.listener import Update
from convcheck.observe.measure import norm, sample_evenly
from convcheck.observe.model import find_roots, join_names, named_modules
from convcheck.observe.recording.trained import unwrap_optimizer
from convcheck.observe.shadow.store import Finish
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import HALF, dtype_name, is_float, is_plain, widen
from convcheck.trace.shadow_events import LostChange

Role = Literal["weights", "state", "other"]

_MAX_RELATIVE_CHANGE = 0.5
"""A result that is farther than this from an input is a different quantity, and not the input's next value."""
_MIN_RELATIVE_CHANGE = 1e-6
"""fp32 would also lose much of a change that is smaller than this."""
_CANCELLING_SHARE = 0.5
"""If a step's changes add up to less than this share of the largest one, their sum is measured too."""
_REMAINDER_TOLERANCE = 0.05
"""A tensor holds the remainder of a Kahan summation if it matches the rounding error to within this share."""
_MIN_STEPS = 2
"""A tensor is persistent if the same operator has changed it, or its predecessors, in this many steps."""
_SAMPLE_SIZE = 1024
_UNNAMED: tuple[None, Role] = None, "other"
_NOT_UPDATES = ("zero", "fill", "_like", "batch_norm")


@dataclass(frozen=True)
class _Totals:
    """The changes that one operator has made to one tensor."""

    steps: frozenset[int] = frozenset()
    exact: float = 0.0
    """The sum of the squares of the changes, as fp32 computes them."""
    lost: float = 0.0
    """The same sum over the elements that did not move."""

    def add(self, step: int, exact_norm: float, lost_norm: float) -> _Totals:
        return _Totals(self.steps | {step}, self.exact + exact_norm**2, self.lost + lost_norm**2)


@dataclass(frozen=True)
class _NetChange:
    """The sum of one step's changes to a tensor, on a sample of its elements.

    In `average.mul_(0.99).add_(x, alpha=0.01)` both operators move the tensor, but the second may just move it back.
    """

    step: int
    last_site: Site
    start: torch.Tensor
    end: torch.Tensor
    exact: torch.Tensor
    largest_norm: float
    """The norm of the largest single change."""

    def add_to(self, totals: dict[Site, _Totals]) -> dict[Site, _Totals]:
        """Return the totals with this change added, if its parts mostly cancelled."""
        exact_norm = float(norm(self.exact))
        if not _MIN_RELATIVE_CHANGE * float(norm(self.start)) < exact_norm < _CANCELLING_SHARE * self.largest_norm:
            return totals
        lost_norm = float(norm(self.exact * (self.end == self.start)))
        return totals | {self.last_site: totals.get(self.last_site, _Totals()).add(self.step, exact_norm, lost_norm)}


@dataclass
class _History:
    """The changes to one tensor and to the tensors that it replaced."""

    totals: dict[Site, _Totals] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    half_predecessor: torch.Tensor | None = None
    """For an fp32 intermediate, the half-precision tensor whose next value it is."""
    compensated: set[Site] = field(default_factory=set)
    """The operators whose rounding error the program keeps, as Kahan summation does. Successors share this set."""
    net_change: _NetChange | None = None
    net_totals: dict[Site, _Totals] = field(default_factory=dict)
    """The net changes of earlier steps, by the step's last operator."""

    def add_change(self, step: int, site: Site, old: torch.Tensor, exact: torch.Tensor, new: torch.Tensor) -> None:
        """Add one operator's change to the net change of its step."""
        start, change = _sample(old), _sample(exact) - _sample(old)
        largest_norm, net = float(norm(change)), self.net_change
        # One storage may hold many tensors, so a change continues the last one only if it starts where that ended.
        if net and net.step == step and torch.equal(net.end, start):
            start, change, largest_norm = net.start, net.exact + change, max(net.largest_norm, largest_norm)
        elif net:
            self.net_totals = net.add_to(self.net_totals)
        self.net_change = _NetChange(step, site, start, _sample(new), change, largest_norm)

    def final_totals(self) -> dict[Site, _Totals]:
        """Return the totals of recurring operators. A step's net change replaces a total if it loses a larger share."""
        totals = {site: replace(x, lost=0.0) if site in self.compensated else x for site, x in self.totals.items()}
        if self.net_change and not self.compensated:
            for site, net in self.net_change.add_to(self.net_totals).items():
                if len(net.steps) >= _MIN_STEPS and net.lost / net.exact > totals[site].lost / totals[site].exact:
                    totals[site] = net
        return {site: x for site, x in totals.items() if len(x.steps) >= _MIN_STEPS}


class LostUpdates:
    def __init__(self, sites: SiteMap) -> None:
        self.is_on = True
        self.step = 1
        self._sites = sites
        self._histories: WeakKeyDictionary[torch.UntypedStorage, _History] = WeakKeyDictionary()
        self._created_this_step: WeakSet[torch.UntypedStorage] = WeakSet()
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()
        """This step's random numbers and all values computed from them, which exempts stochastic rounding."""
        self._rounding_errors: dict[int, list[tuple[torch.Tensor, _History, Site]]] = {}
        """Samples of this step's rounding errors, by the number of elements of the tensor."""
        self._kept_errors: list[torch.Tensor] = []
        """Those that the program has kept. It may compute a remainder first, and then store the value by a new cast."""

    def prepare(self, call: OperatorCall) -> Finish:
        inputs = list(filter(is_plain, call.inputs))
        is_random = call.is_random or any(x.untyped_storage() in self._random for x in inputs)
        old_values: dict[int, torch.Tensor] = {}
        exact: list[torch.Tensor] = []
        if not is_random and _may_be_update(call) and any(map(self._may_be_persistent, inputs)):
            overwritten = {id(x.untyped_storage()) for x in call.written if is_plain(x)}
            for x in filter(self._may_be_persistent, inputs):
                old = self._last_half_value(x)
                old_values[id(x)] = old.clone() if id(old.untyped_storage()) in overwritten else old
            exact = call.recompute(widen)

        def measure_outputs(result: Any) -> None:
            for index, output in enumerate(call.outputs(result)):
                if not is_plain(output):
                    continue
                if index >= len(call.written):
                    self._created_this_step.add(output.untyped_storage())
                if is_random:
                    self._random.add(output.untyped_storage())
                    self._histories.pop(output.untyped_storage(), None)
                elif is_float(output):
                    self._detect_kahan_summation(output)
                    if exact:
                        self._measure_change(call, index, output, exact[index], old_values)

        return measure_outputs

    def end_step(self, step: int) -> None:
        self.step = step + 1
        self._created_this_step, self._random, self._rounding_errors = WeakSet(), WeakSet(), {}
        self._kept_errors = []
        # An fp32 tensor that outlives a step is a master copy, which loses nothing.
        in_half = {storage: x for storage, x in self._histories.items() if x.half_predecessor is None}
        self._histories = WeakKeyDictionary(in_half)

    def collect_events(self, updates: list[Update]) -> Iterator[LostChange]:
        """Yield an event for each tensor and operator with a lost change. `updates` has one for each optimizer."""
        names: dict[int, tuple[str, Role]] | None = None
        for storage, history in list(self._histories.items()):
            if history.dtype is None or history.half_predecessor is not None:
                continue
            totals = history.final_totals()
            for site, total in totals.items():
                if not total.lost:
                    continue
                if names is None:  # only now, because this looks at every object in the process
                    names = {id(x.untyped_storage()): (name, role) for x, name, role in _name_tensors(updates)}
                name, role = names.get(id(storage), _UNNAMED)
                yield LostChange(
                    step=max(min(total.steps) - (site.place.phase in ("after the step", "evaluation")), 1),
                    tensor=name,
                    role=role,
                    dtype=dtype_name(history.dtype),
                    place=self._sites.to_place(site),
                    lost=math.sqrt(total.lost / total.exact),
                    share=math.sqrt(total.exact / sum(x.exact for x in totals.values())),
                )

    def _may_be_persistent(self, x: torch.Tensor) -> bool:
        storage = x.untyped_storage()
        return storage in self._histories or (x.dtype in HALF and storage not in self._created_this_step)

    def _last_half_value(self, x: torch.Tensor) -> torch.Tensor:
        history = self._histories.get(x.untyped_storage())
        return x if history is None or history.half_predecessor is None else history.half_predecessor

    def _measure_change(
        self,
        call: OperatorCall,
        index: int,
        output: torch.Tensor,
        exact: torch.Tensor,
        old_values: dict[int, torch.Tensor],
    ) -> None:
        """Find the input whose next value this output is, and add the change to that input's history."""
        in_place = index < len(call.written) and call.family != "copy" and "out" not in call.kwargs
        inputs = [output] if in_place else [x for x in call.inputs if x is not output]
        candidates = [
            x for x in inputs if id(x) in old_values and old_values[id(x)].shape == output.shape == exact.shape
        ]
        changes = [(float(norm(exact - old_values[id(x)])), float(norm(old_values[id(x)])), x) for x in candidates]
        change_norm, old_norm, predecessor = min(changes, key=lambda x: x[0], default=(math.nan, 0.0, output))
        if not (change_norm <= _MAX_RELATIVE_CHANGE * old_norm or (in_place and math.isfinite(change_norm))):
            if output.nbytes == output.untyped_storage().nbytes():
                self._histories.pop(output.untyped_storage(), None)
            return
        old, history = old_values[id(predecessor)], self._histories.get(predecessor.untyped_storage(), _History())
        history = replace(history, totals=dict(history.totals), dtype=old.dtype, half_predecessor=None)
        self._histories[output.untyped_storage()] = history
        if output.dtype not in HALF:
            history.half_predecessor = old
        elif change_norm > _MIN_RELATIVE_CHANGE * old_norm:
            site = self._sites.current_site(call.name)
            lost_norm = float(norm((exact - old) * (output == old)))
            history.totals[site] = history.totals.get(site, _Totals()).add(self.step, change_norm, lost_norm)
            history.add_change(self.step, site, old, exact, output)
            if lost_norm and site not in history.compensated:
                error = _sample(exact) - _sample(output)
                if any(x.device == error.device and torch.equal(x, error) for x in self._kept_errors):
                    history.compensated.add(site)
                self._rounding_errors.setdefault(output.numel(), []).append((error, history, site))

    def _detect_kahan_summation(self, output: torch.Tensor) -> None:
        """Mark an earlier operator as compensated if this output equals its rounding error, with either sign."""
        earlier = [x for x in self._rounding_errors.get(output.numel(), ()) if x[0].device == output.device]
        if not earlier:
            return
        errors, sample = torch.stack([x[0] for x in earlier]), _sample(output)
        distances = torch.minimum((errors - sample).norm(dim=1), (errors + sample).norm(dim=1))
        matches = (distances < _REMAINDER_TOLERANCE * errors.norm(dim=1)).tolist()
        for (error, history, site), is_match in zip(earlier, matches, strict=True):
            if is_match:
                history.compensated.add(site)
                self._kept_errors.append(error)


def _may_be_update(call: OperatorCall) -> bool:
    if not call.is_aten or call.has_no_arithmetic or any(word in call.name for word in _NOT_UPDATES):
        return False
    is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)
    return not is_differentiated and not call.is_matmul


def _name_tensors(updates: list[Update]) -> list[tuple[torch.Tensor, str, Role]]:
    """Return every tensor that has a name. If a tensor is listed twice, the later name is the better one."""
    named: list[tuple[Any, str, Role]] = []
    for table in (x for x in gc.get_objects() if type(x) in (dict, OrderedDict)):  # a state_dict, or a module's globals
        items = list(table.items())
        named += [(x, key, "other") for key, x in items if type(x) is torch.Tensor and isinstance(key, str)]
    for root in find_roots():
        for path, module in named_modules(root):
            attributes = vars(module) | module._buffers | module._parameters
            named += [(x, join_names(path, key), "other") for key, x in attributes.items()]
    for update in updates:
        for name, trained in update.trained.items():
            state = unwrap_optimizer(update.optimizer).state.get(trained.held, {})
            named.append((local_tensor(trained.held), name, "weights"))
            named += [(local_tensor(x), f"{key} of {name}", "state") for key, x in state.items()]
    return [entry for entry in named if is_plain(entry[0])]


def _sample(x: torch.Tensor) -> torch.Tensor:
    return sample_evenly(x, _SAMPLE_SIZE).float()
