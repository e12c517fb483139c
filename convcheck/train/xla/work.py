"""Count a graph's convolution and matmul work, which no torch hook sees once XLA does it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from convcheck.observe.numerics.operators import find_operator


def multiply_adds(graph: Graph) -> dict[str, float]:
    """Multiply-adds in one execution, by the operands' dtype ("float16"), counted as in eager mode."""
    totals: defaultdict[str, float] = defaultdict(float)
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and (operator := find_operator(node.target)):
            args: Any = map_arg(node.args, lambda source: source.meta.get("val"))
            dtype = str(args[operator.operands[0]].dtype).removeprefix("torch.")
            totals[dtype] += operator.multiply_adds(args, node.meta.get("val"))
    return dict(totals)
