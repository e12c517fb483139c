"""The dtypes that a program with no matmul computes in, going by the gradients that flow through its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward
from convcheck.observe.probes.base import Probe
from convcheck.observe.tensors import dtype_name


class TensorDtypes(Probe):
    name = "tensor dtypes"
    _handles: Sequence[Any] = ()

    def backward_begins(self, backward: Backward) -> None:
        if backward.pending.compute:
            return
        nodes = nodes_of(backward.roots)
        if any(node.name().startswith(("CompiledFunction", "CheckpointFunction")) for node in nodes):
            return  # only their outputs would show; the eager rerun shows it all

        def count(gradients: Any) -> None:
            for gradient in gradients:
                if gradient is not None:  # it has its tensor's dtype
                    backward.pending.elements[dtype_name(gradient.dtype)] += gradient.numel()

        # Parameters are left out: under autocast they are fp32, whatever is computed from them.
        self._handles = [node.register_prehook(count) for node in nodes if not hasattr(node, "variable")]

    def backward_ends(self, backward: Backward) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = ()
