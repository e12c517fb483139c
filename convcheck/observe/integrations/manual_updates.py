"""Finds the steps of a program that has no optimizer and updates its weights itself, as in `p -= lr * p.grad`.

An update begins with the first write to a weight after a backward pass, and ends at `Listener.program_moves_on`.

Pyro builds one optimizer for each weight after backward, and steps them in an order that differs from run to run.
Together they make one update, so they are observed as writes to the weights and not as optimizers.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe import private
from convcheck.observe.dispatch import OperatorTap
from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward, Listener
from convcheck.observe.observer import Observer
from convcheck.observe.recording.trained import OptimizerAdapter, TrainedTensor, optimizer_tensors
from convcheck.observe.tensors import is_plain, leaves
from convcheck.observe.wrapping import Probing, entry_point
from convcheck.trace.events import BY_HAND

_WRITING_OPERATORS = ("add", "sub", "mul", "div", "addcdiv", "addcmul", "lerp", "copy", "index_add")
_DATA_PROPERTY: Any = torch.Tensor.data


class ManualUpdates(Listener):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._adapter = OptimizerAdapter(BY_HAND, [])
        self._models: list[nn.Module] = []
        """The models that have run since the last backward pass."""
        self._unwritten: dict[int, set[int]] = {}
        """The ids of the weights that have not been written since the last backward pass, by storage address."""
        self._reached: set[int] = set()
        """The ids of the weights and other leaf tensors of the last backward pass."""
        self._owners: dict[int, int] = {}
        """The storage address of each weight, by that of its gradient."""
        self._is_updating = self._has_scaled_gradients = False
        self._tap: OperatorTap | None = None
        self.adopted: WeakSet[Optimizer] = WeakSet()
        """The optimizers that each update one weight, as part of a manual update."""

    def try_adopt(self, optimizer: Optimizer) -> bool:
        """Adopt a new optimizer if it holds just one of several weights that the last backward pass reached."""
        held = optimizer_tensors(optimizer)
        if len(held) == 1 < len(self._reached) and id(held[0]) in self._reached and self._is_active():
            self.adopted.add(optimizer)
        return optimizer in self.adopted

    def optimizer_built(self) -> None:
        self.program_moves_on()
        if self._tap:
            self._tap, self._unwritten = None, {}
            del torch.Tensor.data  # restores the property that Tensor inherits

    def program_moves_on(self) -> None:
        if self._is_updating and not Probing.active:
            never_written = {identity for identities in self._unwritten.values() for identity in identities}
            self._is_updating, self._unwritten = False, {}
            self._observer.before_update(self._adapter, never_written)
            self._observer.after_update(self._adapter)

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._unwritten = {}
        if self._is_active():
            self._models.append(model)

    def backward_begins(self, backward: Backward) -> None:
        models, self._models, self._unwritten = self._models, [], {}
        if not self._is_active():
            return
        graph_leaves = [node.variable for node in nodes_of(backward.roots) if hasattr(node, "variable")]
        known = {id(entry.held) for entry in self._adapter.entries}
        weights = [x for model in models for x in model.parameters() if x.requires_grad]
        weights += [x for x in graph_leaves if isinstance(x, nn.Parameter)]
        # Plain tensors count as weights only in the first backward of a program with no Parameter. Others are inputs.
        if not weights and not known:
            weights = graph_leaves
        for tensor in weights:
            if id(tensor) not in known and is_plain(tensor):
                known.add(id(tensor))
                self._adapter.entries.append(TrainedTensor(tensor, 0))
        self._reached = known | set(map(id, graph_leaves))

    def backward_ends(self, backward: Backward) -> None:
        if not self._is_active():
            return
        if self._tap is None:
            self._intercept_writes()
        self._unwritten, self._owners, self._has_scaled_gradients = defaultdict(set), {}, False
        for weight in (entry.held for entry in self._adapter.entries):
            address = weight.untyped_storage().data_ptr()
            self._unwritten[address].add(id(weight))
            if weight.grad is not None and is_plain(weight.grad):
                self._owners[weight.grad.untyped_storage().data_ptr()] = address

    def step_ends(self, step: int) -> None:
        self._unwritten = {}

    def has_changed_gradients(self) -> bool:
        """Return whether the program has multiplied or replaced a gradient since backward, as it must to unscale it."""
        if not self._unwritten:
            return False
        gradients = (x.held.grad for x in self._adapter.entries if x.held.grad is not None and is_plain(x.held.grad))
        return self._has_scaled_gradients or not all(map(self._is_unused_gradient, gradients))

    def _is_active(self) -> bool:
        optimizers = self._observer.optimizers
        # An optimizer that is running its first closure is neither idle nor tracked, and shows only in `tracker.depth`.
        if optimizers.idle or self._observer.tracker.depth:
            return False
        if any(tracked.optimizer() is not self._adapter for tracked in optimizers.tracked):
            return False
        return not private.find_missing("manual updates")

    def _intercept_writes(self) -> None:
        self._tap = OperatorTap(_list_writing_overloads(), self._before_operator)

        @entry_point
        def set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
            self.before_write([tensor])
            _DATA_PROPERTY.__set__(tensor, values)

        # `p.data = ...` runs no operator.
        torch.Tensor.data = property(_DATA_PROPERTY.__get__, set_data)  # type: ignore[assignment]

    def _before_operator(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._unwritten:
            return
        targets = leaves(kwargs.get("out", args[0]))
        operator = overload.overloadpacket.__name__.removeprefix("_foreach_")
        if operator in ("mul_", "div_") and self._is_unused_gradient(targets[0]):
            factor = leaves(args[1])[0]
            self._has_scaled_gradients |= not torch.is_tensor(factor) or factor.numel() == 1
            if isinstance(factor, (int, float)) and factor != 0:  # a tensor may be the factor of a clipping call
                self._observer.pending.gradient_factor = factor if operator == "mul_" else 1 / factor
        self.before_write(targets)

    def _is_unused_gradient(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor is the gradient of a weight that has yet to be written."""
        return is_plain(tensor) and self._owners.get(tensor.untyped_storage().data_ptr()) in self._unwritten

    def before_write(self, targets: list[Any]) -> None:
        addresses = (x.untyped_storage().data_ptr() for x in targets if is_plain(x))
        written = {identity for address in addresses for identity in self._unwritten.pop(address, ())}
        if not written:
            return
        # Each gradient is measured just before its own weight is written, as a loop may clip or reduce them one by one.
        # `_unwritten` is empty meanwhile, so that the observer's own operators are ignored.
        remaining, self._unwritten, self._is_updating = self._unwritten, {}, True
        self._observer.before_update(self._adapter, written)
        self._unwritten = remaining


def _list_writing_overloads() -> list[Any]:
    names = (form.format(name) for name in _WRITING_OPERATORS for form in ("{}", "{}_", "_foreach_{}_"))
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    overloads = [getattr(packet, form) for packet in packets for form in packet.overloads()]
    # TorchScript has overloads of the same names for Python lists, which are not registered with the dispatcher.
    return [x for x in overloads if x._schema.is_mutable and torch._C._dispatch_has_kernel(x.name())]
