"""The dtypes that a program with no matmul computes in, going by the gradients that flow through its graph."""

from __future__ import annotations

from collections import Counter
from typing import Any

from convcheck.numerics.kernels import dtype_name
from convcheck.observe.probes.graph import nodes_of


def count_elements(roots: list[Any], elements: Counter[str]) -> list[Any]:
    """Call before backward, and remove the hooks that it returns afterwards. A gradient has its tensor's dtype."""
    nodes = nodes_of(roots)
    if any(node.name().startswith(("CompiledFunction", "CheckpointFunction")) for node in nodes):
        return []  # only their outputs would show; the eager rerun shows it all

    def count(gradients: Any) -> None:
        for gradient in gradients:
            if gradient is not None:
                elements[dtype_name(gradient.dtype)] += gradient.numel()

    # Parameters are left out: under autocast they are fp32, whatever is computed from them.
    return [node.register_prehook(count) for node in nodes if not hasattr(node, "variable")]
