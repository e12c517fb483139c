"""Two probes for programs whose precision cannot be read from torch's matmul kernels.

The observer normally learns a program's precision from the dtypes of its matmuls. These probes inspect the gradients
in the autograd graph instead, for matmuls in custom kernels and for programs that have no matmul at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.tensors import dtype_name
from convcheck.trace.events import Opaque
from convcheck.trace.run_plan import RunPlan


class OpaqueKernelsProbe(Probe):
    """Finds matmuls that bypass torch's kernels, such as those in a Triton kernel or a CUDA extension.

    Any such kernel trains through a custom autograd function. If that function returns gradients for several matrices
    without running an operator from `numerics/operators.py`, it has multiplied them by other means.
    """

    name = "opaque"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._matmul_count = 0
        self._hooks: list[Any] = []
        self._found: dict[str, Opaque] = {}

    def kernel_ran(self, dtype: str) -> None:
        self._matmul_count += 1

    def backward_begins(self, backward: Backward) -> None:
        if backward.step not in self.plan.steps[:1]:
            return
        for node in nodes_of(backward.roots):
            is_custom = isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()
            # A compiled graph need not contain a matmul. The eager rerun shows what it does contain.
            if is_custom and not node.name().startswith("CompiledFunction"):
                self._hook_node(node)

    def backward_ends(self, backward: Backward) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._found:
            self.emit(self._found.popitem()[1])

    def _hook_node(self, node: Any) -> None:
        name = node.name().removeprefix("GeneratedBackwardFor_").removesuffix("Backward")
        count_before = 0

        def before(_: Any) -> None:
            nonlocal count_before
            count_before = self._matmul_count

        def after(grad_inputs: Any, grad_outputs: Any) -> None:
            if self._matmul_count == count_before and (kernel := _detect_matmul(name, grad_inputs, grad_outputs)):
                self._found.setdefault(name, kernel)

        self._hooks += [node.register_prehook(before), node.register_hook(after)]


class TensorDtypesProbe(Probe):
    """In a step without any matmul, counts the elements of the computed tensors by dtype."""

    name = "tensor dtypes"
    _hooks: Sequence[Any] = ()

    def backward_begins(self, backward: Backward) -> None:
        if backward.pending.compute:
            return
        nodes = nodes_of(backward.roots)
        if any(node.name().startswith(("CompiledFunction", "CheckpointFunction")) for node in nodes):
            return  # only their outputs would be counted; the eager rerun counts everything

        def count(gradients: Any) -> None:
            for gradient in gradients:
                if gradient is not None:  # a gradient has the dtype and the shape of its tensor
                    backward.pending.elements[dtype_name(gradient.dtype)] += gradient.numel()

        # Parameters are left out: under autocast they are fp32, whatever is computed from them.
        self._hooks = [node.register_prehook(count) for node in nodes if not hasattr(node, "variable")]

    def backward_ends(self, backward: Backward) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = ()


def _detect_matmul(name: str, grad_inputs: Any, grad_outputs: Any) -> Opaque | None:
    """Return an event if the shapes of a custom function's gradients are those of a matmul or of attention."""
    received = [x for x in grad_outputs if x is not None]
    # A function that only hooks into backward returns the gradients that it received.
    computed = [x for x in grad_inputs if x is not None and all(x is not y for y in received)]
    matrices = [x for x in computed if not x.is_nested and sum(size > 1 for size in x.shape) > 1]
    reshapes = any(all(x.shape != y.shape for y in received) for x in matrices)
    # Two inputs with the shape of the output are a gated activation. Three are attention.
    if len(matrices) < (2 if reshapes else 3):
        return None
    return Opaque(name=name, dtypes=sorted({dtype_name(x.dtype) for x in [*matrices, *received]}), reshapes=reshapes)
