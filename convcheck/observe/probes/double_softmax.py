"""Probabilities that go into a loss which makes its own, as the autograd graph behind the loss shows."""

from __future__ import annotations

from typing import Any, Literal

import torch

from convcheck.observe import private
from convcheck.observe.dispatch import OperatorTap
from convcheck.observe.listener import Backward
from convcheck.observe.probes.base import Emit, NeedsRerun, Probe
from convcheck.observe.source import find_running_lines
from convcheck.trace.flaw_events import DoubleSoftmax
from convcheck.trace.watch import Watch

Function = Literal["softmax", "sigmoid"]
Edge = tuple[Any, int]

_KEEP_PROBABILITIES = frozenset(
    {"Alias", "AsStrided", "Clone", "Expand", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
    | {"Cat", "Permute", "Stack", "T", "Transpose"}
    | {"Index", "IndexSelect", "MaskedSelect", "Select", "Slice", "Split", "SplitWithSizes", "Unbind"}
    | {"Mean", "UpsampleBilinear2D", "UpsampleNearest2D"}
)
"""They cast, move, pick or average their inputs. Probabilities that are multiplied may be meant as logits."""
_PASS_THROUGH = frozenset({"_DDPSink", "BackwardHookFunction"})
"""Functions of torch's that return their several inputs as they are."""
_LAYERS = frozenset({"Addmm", "Baddbmm", "Bmm", "Convolution", "Linear", "Mm"})
"""The loss is what lies between the last of these and the root. A softmax before one is part of the model."""
_OPAQUE = frozenset({"CompiledFunction", "CheckpointFunction"})


class DoubleSoftmaxes(Probe):
    name = "double softmax"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        # A further optimizer's first backward comes when the first optimizer has ended step 1.
        self._steps = {*self.plan.steps, 2} if self.plan.steps else set()
        self._tap: OperatorTap | None = None
        self._lines: dict[int, tuple[str | None, str | None]] = {}
        """By the sequence number of the autograd node."""
        self._found = False

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        super().give_up(step, reason, rerun, due)
        self._steps, self._tap = set(), None

    def backward_begins(self, backward: Backward) -> None:
        if self._tap or (backward.step in self._steps and not self._found):
            with self.running(backward.step):
                self._look(backward)

    def _look(self, backward: Backward) -> None:
        doubled, has_opaque = _doubled(backward.roots)
        if doubled is None:
            if has_opaque and not self._found:
                raise NeedsRerun("the loss, or what goes into it, is compiled or checkpointed")
            return
        function, node = doubled
        source, caller = self._lines.get(node._sequence_nr(), (None, None))
        self.emit(DoubleSoftmax(step=backward.step, function=function, source=source, caller=caller))
        self._tap = None
        # A node does not know its line, so the next forward is asked. A healthy program never pays for that.
        if not self._found and not private.find_missing("kernels") and not private.find_missing("origin"):
            self._tap = OperatorTap([torch.ops.aten._softmax.default, torch.ops.aten.sigmoid.default], self._hear)
        self._found = True

    def _hear(self, overload: Any, args: Any, kwargs: Any) -> None:
        if args[0].requires_grad and torch.is_grad_enabled():  # autograd has just made its node
            self._lines[torch.autograd._get_sequence_nr() - 1] = find_running_lines()


def _kind(node: Any) -> str:
    return str(node.name()).rstrip("0123456789").removesuffix("Backward")


def _doubled(roots: list[Any]) -> tuple[tuple[Function, Any] | None, bool]:
    """The node that made probabilities too early, if any did; and whether part of the loss cannot be read."""
    seen, has_opaque = set(), False
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        kind = _kind(node)
        if (function := _applied_by(node, kind)) and (maker := _made_by(node.next_functions[0], function)):
            return (function, maker), has_opaque
        if kind in _OPAQUE:
            has_opaque = True
        elif kind not in _LAYERS:
            waiting.extend(child for child, _ in node.next_functions)
    return None, has_opaque


def _applied_by(node: Any, kind: str) -> Function | None:
    """What the node does to its first input, which it takes for logits."""
    if kind == "BinaryCrossEntropyWithLogits":
        return "sigmoid"
    if kind == "LogSoftmax":
        return "softmax"
    if kind == "Sub":  # x - logsumexp(x), as Categorical(logits=x) has it
        (first, _), (second, _) = (*node.next_functions, (None, 0))[:2]
        if second is not None and _kind(second) == "Logsumexp" and second.next_functions[0][0] is first:
            return "softmax"
    return None


def _made_by(edge: Edge, function: Function) -> Any:
    """A node of that function, if all of the tensor comes from such nodes."""
    makers, seen, waiting = [], set(), [edge]
    while waiting:
        if (edge := waiting.pop()) in seen:
            continue
        seen.add(edge)
        node = edge[0]
        kind = "" if node is None else _kind(node)
        if kind.lower() == function:
            makers.append(node)
        elif kind in _KEEP_PROBABILITIES:
            waiting += node.next_functions
        elif kind in _PASS_THROUGH:
            waiting += _passed_through(edge)
        else:
            return None
    return makers[0] if makers else None


def _passed_through(edge: Edge) -> list[Edge]:
    """The inputs that this output may be. Outputs that are no tensors shift the numbers, so shapes decide."""

    def shape(node: Any, output: int) -> list[int]:
        return list(node._input_metadata[output].shape)

    return [x for x in edge[0].next_functions if x[0] is not None and shape(*x) == shape(*edge)] or [(None, 0)]
