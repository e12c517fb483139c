"""Finds a softmax or a sigmoid that is applied twice: probabilities are passed to a loss that expects logits.

The probe reads the autograd graph between the loss and the model's last layer, so it needs no arithmetic.
"""

from __future__ import annotations

from typing import Any, Literal

import torch

from convcheck.observe import private
from convcheck.observe.dispatch import OperatorTap
from convcheck.observe.graph import SiteMap
from convcheck.observe.listener import Backward
from convcheck.observe.probes.base import Emit, NeedsRerun, Probe
from convcheck.trace.events import DoubleSoftmax
from convcheck.trace.run_plan import RunPlan

Function = Literal["softmax", "sigmoid"]
Edge = tuple[Any, int]
"""An autograd node and the index of one of its forward outputs, as in `next_functions`."""

_KEEP_PROBABILITIES = frozenset(
    {"Alias", "AsStrided", "Clone", "Expand", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
    | {"Cat", "Permute", "Stack", "T", "Transpose"}
    | {"Index", "IndexSelect", "MaskedSelect", "Select", "Slice", "Split", "SplitWithSizes", "Unbind"}
    | {"Mean", "UpsampleBilinear2D", "UpsampleNearest2D"}
)
"""Nodes that only cast, move, select or average. Mul is left out: scaled probabilities may be meant as logits."""
_IDENTITIES = frozenset({"_DDPSink", "BackwardHookFunction"})
"""Autograd functions of torch that return several inputs unchanged."""
_LAYERS = frozenset({"Addmm", "Baddbmm", "Bmm", "Convolution", "Linear", "Mm"})
"""The search ends at these nodes. A softmax before the last layer is part of the model."""
_UNREADABLE = frozenset({"CompiledFunction", "CheckpointFunction"})


class DoubleSoftmaxProbe(Probe):
    name = "double softmax"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        # A second optimizer's first backward comes after the first optimizer has ended step 1.
        self._steps = {*self.plan.steps, 2} if self.plan.steps else set()
        self._tap: OperatorTap | None = None
        self._sites = SiteMap()
        self._has_found = False

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        super().give_up(step, reason, rerun, due)
        self._steps, self._tap = set(), None

    def backward_begins(self, backward: Backward) -> None:
        if self._tap or (backward.step in self._steps and not self._has_found):
            with self.isolated(backward.step):
                self._inspect_loss(backward)

    def _inspect_loss(self, backward: Backward) -> None:
        doubled, is_partly_unreadable = _find_doubled_function(backward.roots)
        if doubled is None:
            if is_partly_unreadable and not self._has_found:
                raise NeedsRerun("the loss or the model's last layer is compiled or checkpointed")
            return
        function, node = doubled
        event = DoubleSoftmax(step=backward.step, function=function)
        if site := self._sites.forward_site(node):
            event.source, event.caller = site.place.source, site.place.caller
        self.emit(event)
        self._tap = None
        # Recording source lines has a cost, so it starts only after a finding. The next step then reports the line.
        if not self._has_found and not private.find_missing("kernels") and not private.find_missing("origin"):
            operators = [torch.ops.aten._softmax.default, torch.ops.aten.sigmoid.default]
            self._tap = OperatorTap(operators, self._record_site)
        self._has_found = True

    def _record_site(self, overload: Any, args: Any, kwargs: Any) -> None:
        if args[0].requires_grad and torch.is_grad_enabled():
            self._sites.record_node(overload.overloadpacket.__name__)


def _node_type(node: Any) -> str:
    """Return `Softmax` for a node that is named `SoftmaxBackward0`."""
    return str(node.name()).rstrip("0123456789").removesuffix("Backward")


def _find_doubled_function(roots: list[Any]) -> tuple[tuple[Function, Any] | None, bool]:
    """Return the doubled function and the node of its first use, if any, and whether the search met compiled code."""
    visited, is_partly_unreadable = set(), False
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        if (node := waiting.pop()) is None or node in visited:
            continue
        visited.add(node)
        if (function := _function_applied_by(node)) and (first := _find_producer(node.next_functions[0], function)):
            return (function, first), is_partly_unreadable
        if _node_type(node) in _UNREADABLE:
            is_partly_unreadable = True
        elif _node_type(node) not in _LAYERS:
            waiting.extend(child for child, _ in node.next_functions)
    return None, is_partly_unreadable


def _function_applied_by(node: Any) -> Function | None:
    """Return the function that the node applies to its first input, if it treats that input as logits."""
    node_type = _node_type(node)
    if node_type == "BinaryCrossEntropyWithLogits":
        return "sigmoid"
    if node_type == "LogSoftmax":
        return "softmax"
    if node_type == "Sub":  # Categorical(logits=x) computes x - logsumexp(x)
        (first, _), (second, _) = (*node.next_functions, (None, 0))[:2]
        if second is not None and _node_type(second) == "Logsumexp" and second.next_functions[0][0] is first:
            return "softmax"
    return None


def _find_producer(edge: Edge, function: Function) -> Any:
    """Return a node of `function` if every element of the tensor at `edge` comes from such nodes, or else None."""
    producers, visited, waiting = [], set(), [edge]
    while waiting:
        if (edge := waiting.pop()) in visited:
            continue
        visited.add(edge)
        node = edge[0]
        node_type = "" if node is None else _node_type(node)
        if node_type.lower() == function:
            producers.append(node)
        elif node_type in _KEEP_PROBABILITIES:
            waiting += node.next_functions
        elif node_type in _IDENTITIES:
            waiting += _matching_inputs(edge)
        else:
            return None
    return producers[0] if producers else None


def _matching_inputs(edge: Edge) -> list[Edge]:
    """Return the inputs that may be this output of an identity node, by shape: non-tensor outputs shift the indices."""

    def shape(node: Any, index: int) -> list[int]:
        return list(node._input_metadata[index].shape)

    return [x for x in edge[0].next_functions if x[0] is not None and shape(*x) == shape(*edge)] or [(None, 0)]
