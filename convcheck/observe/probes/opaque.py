"""Finds matmuls that bypass torch's kernels, such as a Triton kernel's or a CUDA extension's.

However such a kernel is written, it trains through an autograd function of its own. One that returns gradients for
several matrices, and ran no kernel that the observer knows, has done that work out of sight.
"""

from __future__ import annotations

from typing import Any

import torch

from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.tensors import dtype_name
from convcheck.trace.events import Opaque
from convcheck.trace.watch import Watch


class OpaqueKernels(Probe):
    name = "opaque"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._kernels = 0
        self._handles: list[Any] = []
        self._found: dict[str, Opaque] = {}

    def kernel_ran(self) -> None:
        self._kernels += 1

    def backward_begins(self, backward: Backward) -> None:
        is_due = backward.step in (*self.plan.steps[:1], self.plan.opaque_step)
        for node in nodes_of(backward.roots) if is_due else ():
            custom = isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()
            # A compiled graph need hold no matmul. Its eager rerun shows what it does hold.
            if custom and not node.name().startswith("CompiledFunction"):
                self._watch_node(node)

    def backward_ends(self, backward: Backward) -> None:
        while self._handles:
            self._handles.pop().remove()
        while self._found:
            self.emit(self._found.popitem()[1])

    def _watch_node(self, node: Any) -> None:
        name = node.name().removeprefix("GeneratedBackwardFor_").removesuffix("Backward")
        kernels_before = 0

        def before(_: Any) -> None:
            nonlocal kernels_before
            kernels_before = self._kernels

        def after(of_inputs: Any, of_outputs: Any) -> None:
            if self._kernels == kernels_before and (kernel := _as_matmul(name, of_inputs, of_outputs)):
                self._found.setdefault(name, kernel)

        self._handles += [node.register_prehook(before), node.register_hook(after)]


def _as_matmul(name: str, of_inputs: Any, of_outputs: Any) -> Opaque | None:
    given = [x for x in of_outputs if x is not None]
    # A function that only hooks into backward hands on the gradients that it was given.
    made = [x for x in of_inputs if x is not None and all(x is not y for y in given)]
    matrices = [x for x in made if not x.is_nested and sum(size > 1 for size in x.shape) > 1]
    reshapes = any(all(x.shape != y.shape for y in given) for x in matrices)
    # Two inputs of the output's shape are a gated activation. Three are attention.
    if len(matrices) < (2 if reshapes else 3):
        return None
    return Opaque(name=name, dtypes=sorted({dtype_name(x.dtype) for x in [*matrices, *given]}), reshapes=reshapes)
