"""Kernels and compilers that get the arithmetic wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

aten = torch.ops.aten


class BF16Linear(nn.Linear):
    """A library's layer that picks its own precision."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


class CachingLinear(nn.Linear):
    """Casts its parameters once for each update, as autocast does. Under no_grad the casts it keeps have no graph."""

    cast_at = -1

    def forward(self, x: Tensor) -> Tensor:
        if self.cast_at != self.weight._version:
            self.cast_at = self.weight._version
            self.casts = [p.to(torch.get_autocast_dtype(x.device.type)) for p in (self.weight, self.bias)]
        return F.linear(x, *self.casts)


def without_last_tile(x: Tensor) -> Tensor:
    """What a kernel leaves when its loop over eight tiles of rows stops one short."""
    x = x.clone()
    x[-max(len(x) // 8, 1) :] = 0
    return x


class ShortLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = (saved.to(grad.dtype) for saved in ctx.saved_tensors)  # as autocast cast them in the forward
        rows = grad.flatten(0, -2)
        return grad @ weight, without_last_tile(rows).T @ x.flatten(0, -2), rows.sum(0)


class ShortLinear(nn.Linear):
    """Its forward is right. Its weight gradient misses the last tile of the batch."""

    def forward(self, x: Tensor) -> Tensor:
        return ShortLinearFunction.apply(x, self.weight, self.bias)


def swap_kernels(model: nn.Module, fault: str) -> None:
    if fault == "bf16_layer":
        model.head.__class__ = BF16Linear
    elif fault == "no_grad_fills_layer_cache":
        model.head.__class__ = CachingLinear
    elif fault == "custom_backward":
        model.head.__class__ = ShortLinear


def backend(name: str, fault: str) -> str | Callable[..., Any]:
    if fault not in ("miscompiled_forward", "miscompiled_backward"):
        return name
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def right(graph: fx.GraphModule, _: list[Tensor]) -> Callable[..., Any]:
        return make_boxed_func(graph.forward)

    def wrong(graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        products = (aten.convolution.default, aten.addmm.default, aten.mm.default)
        nodes = [node for node in graph.graph.nodes if node.target in products]
        node = nodes[len(nodes) // 2]
        with graph.graph.inserting_after(node):
            short = graph.graph.call_function(without_last_tile, (node,))
        node.replace_all_uses_with(short, delete_user_cb=lambda user: user is not short)
        graph.recompile()
        return right(graph, inputs)

    if fault == "miscompiled_forward":
        return aot_autograd(fw_compiler=wrong, bw_compiler=right)
    return aot_autograd(fw_compiler=right, bw_compiler=wrong)
