"""Finds the steps of a program that has no optimizer, and writes to its weights itself.

A step begins with the first write to a weight after a backward. It ends when the program goes on to anything else.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from convcheck.observe import private
from convcheck.observe.dispatch import OperatorTap
from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward, Listener
from convcheck.observe.recording.trained import OptimizerAdapter, TrainedTensor
from convcheck.observe.tensors import is_plain, leaves
from convcheck.observe.wrapping import Probing, entry_point
from convcheck.trace.events import BY_HAND

if TYPE_CHECKING:
    from convcheck.observe.observer import Observer

_WRITES = ("add", "sub", "mul", "div", "addcdiv", "addcmul", "lerp", "copy", "index_add")
_DATA: Any = torch.Tensor.data


def _writing_overloads() -> list[Any]:
    names = (form.format(name) for name in _WRITES for form in ("{}", "{}_", "_foreach_{}_"))
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    overloads = [getattr(packet, form) for packet in packets for form in packet.overloads()]
    # TorchScript has further overloads of these names, for lists, which the dispatcher does not know.
    return [x for x in overloads if x._schema.is_mutable and torch._C._dispatch_has_kernel(x.name())]


class ByHand(Listener):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._adapter = OptimizerAdapter(BY_HAND, [])
        self._models: list[nn.Module] = []
        self._unwritten: dict[int, set[int]] = {}
        """Since the last backward: the weights' identities, by the address of their memory."""
        self._is_stepping = False
        self._tap: OperatorTap | None = None

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._unwritten = {}
        if self._is_possible():
            self._models.append(model)

    def backward_begins(self, backward: Backward) -> None:
        models, self._models, self._unwritten = self._models, [], {}
        if not self._is_possible():
            return
        reached = [node.variable for node in nodes_of(backward.roots) if hasattr(node, "variable")]
        known = {id(entry.held) for entry in self._adapter.entries}
        found = [x for model in models for x in model.parameters() if x.requires_grad]
        found += [x for x in reached if isinstance(x, nn.Parameter)]
        # Beside a model's parameters, or after the first backward, a bare tensor with a gradient is an input.
        for tensor in found or ([] if known else reached):
            if id(tensor) not in known and is_plain(tensor):
                known.add(id(tensor))
                self._adapter.entries.append(TrainedTensor(tensor, 0))

    def backward_ends(self, backward: Backward) -> None:
        if not self._is_possible():
            return
        self._listen()
        self._unwritten = defaultdict(set)
        for entry in self._adapter.entries:
            self._unwritten[entry.held.untyped_storage().data_ptr()].add(id(entry.held))

    def step_ends(self, step: int) -> None:
        self._unwritten = {}

    def finish(self) -> None:
        """Ends the step in progress, if there is one."""
        if self._is_stepping and not Probing.active:
            passed_over = {identity for waiting in self._unwritten.values() for identity in waiting}
            self._is_stepping, self._unwritten = False, {}
            self._observer.before_update(self._adapter, passed_over)
            self._observer.after_update(self._adapter)

    def retire(self) -> None:
        """The program has built an optimizer after all."""
        self.finish()
        if self._tap:
            self._tap, self._unwritten = None, {}
            del torch.Tensor.data

    def _is_possible(self) -> bool:
        optimizers = self._observer.optimizers
        # An optimizer that is running its first closure is no longer idle, and not yet tracked.
        others = self._observer.tracker.depth or any(x.optimizer() is not self._adapter for x in optimizers.tracked)
        return not (others or optimizers.idle or private.find_missing("kernels") or private.find_missing("by hand"))

    def _listen(self) -> None:
        if self._tap:
            return
        self._tap = OperatorTap(_writing_overloads(), self._hear)

        @entry_point
        def replace_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
            self._before_write([tensor])
            _DATA.__set__(tensor, values)

        torch.Tensor.data = property(_DATA.__get__, replace_data)  # type: ignore[assignment]

    def _hear(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._unwritten:
            self._before_write(leaves(kwargs.get("out", args[0])))

    def _before_write(self, targets: list[Any]) -> None:
        addresses = (x.untyped_storage().data_ptr() for x in targets if is_plain(x))
        due = {identity for address in addresses for identity in self._unwritten.pop(address, ())}
        if not due:
            return
        # Each gradient is measured as its own weight is written: a loop may clip or reduce them one at a time.
        waiting, self._unwritten, self._is_stepping = self._unwritten, {}, True
        self._observer.before_update(self._adapter, due)
        self._unwritten = waiting
