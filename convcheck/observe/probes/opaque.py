"""Finds matmuls that bypass torch's kernels, such as a Triton kernel's or a CUDA extension's.

However such a kernel is written, it trains through an autograd function of its own. One that returns gradients for
several matrices, and ran no kernel that the observer knows, has done that work out of sight.
"""

from __future__ import annotations

from typing import Any

import torch

from convcheck.numerics.kernels import dtype_name
from convcheck.observe.probes.graph import nodes_of


class OpaqueKernels:
    def __init__(self) -> None:
        self._kernels = 0
        self._kernels_before: dict[int, int] = {}
        self._handles: list[Any] = []
        self._found: dict[str, dict[str, Any]] = {}
        self._told = 0

    def kernel_ran(self) -> None:
        self._kernels += 1

    def watch(self, roots: list[Any]) -> None:
        """Call before backward."""
        for at, node in enumerate(nodes_of(roots)):
            custom = isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()
            # A compiled graph need hold no matmul. Its eager rerun shows what it does hold.
            if custom and not node.name().startswith("CompiledFunction"):
                self._watch_node(at, node)

    def newly_found(self) -> list[dict[str, Any]]:
        """Call after backward."""
        while self._handles:
            self._handles.pop().remove()
        new, self._told = list(self._found.values())[self._told :], len(self._found)
        return new

    def _watch_node(self, key: int, node: Any) -> None:
        name = node.name().removeprefix("GeneratedBackwardFor_").removesuffix("Backward")

        def before(_: Any) -> None:
            self._kernels_before[key] = self._kernels

        def after(of_inputs: Any, of_outputs: Any) -> None:
            if self._kernels == self._kernels_before[key] and (kernel := _as_matmul(of_inputs, of_outputs)):
                self._found.setdefault(name, {"name": name, **kernel})

        self._handles += [node.register_prehook(before), node.register_hook(after)]


def _as_matmul(of_inputs: Any, of_outputs: Any) -> dict[str, Any] | None:
    given = [x for x in of_outputs if x is not None]
    # A function that only hooks into backward hands on the gradients that it was given.
    made = [x for x in of_inputs if x is not None and all(x is not y for y in given)]
    matrices = [x for x in made if not x.is_nested and sum(size > 1 for size in x.shape) > 1]
    reshapes = any(all(x.shape != y.shape for y in given) for x in matrices)
    # Two inputs of the output's shape are a gated activation. Three are attention.
    if len(matrices) < (2 if reshapes else 3):
        return None
    return {"dtypes": sorted({dtype_name(x.dtype) for x in [*matrices, *given]}), "reshapes": reshapes}
