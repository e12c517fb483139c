"""Count a graph's convolution and matmul work, which no torch hook sees once XLA does it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

aten = torch.ops.aten


def multiply_adds(graph: Graph) -> dict[str, int]:
    """Multiply-adds in one execution, by the operands' dtype ("float16")."""
    totals: Counter[str] = Counter()
    for node in graph.nodes:
        if node.op == "call_function":
            args = map_arg(node.args, lambda source: source.meta.get("val"))
            if work := _work(node.target, args, node.meta.get("val")):
                operand, count = work
                totals[str(operand.dtype).removeprefix("torch.")] += count
    return dict(totals)


def _work(op: Any, args: Any, result: Any) -> tuple[torch.Tensor, int] | None:
    if op in (aten.mm.default, aten.bmm.default):
        return args[0], result.numel() * args[0].shape[-1]
    if op is aten.addmm.default:
        return args[1], result.numel() * args[1].shape[-1]
    if op is aten.convolution.default:
        return args[1], result.numel() * args[1].shape[1:].numel()
    if op is aten.convolution_backward.default:
        grad, _, weight, *_, wanted = args
        return weight, grad.numel() * weight.shape[1:].numel() * sum(wanted[:2])
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return args[0], 2 * args[0].numel() * args[1].shape[-2]
    if op is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return args[1], 5 * args[1].numel() * args[2].shape[-2]  # four gradients, and the scores again
    return None
