"""Linear layers that multiply in fp8: e4m3 in the forward pass, e5m2 for gradients, and a scale for each tensor."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_TILE = 16
"""CUDA's fp8 kernels accept only sizes that are multiples of this."""
Scaled = tuple[torch.Tensor, torch.Tensor]
"""Values in fp8, and the inverse scale that dequantizes them."""


def convert(model: nn.Module, wrong_scale: float | None) -> None:
    """Switch the model's linear layers to fp8, except the last (as is usual) and any with unsupported sizes.

    `wrong_scale` plants a fault: it multiplies every tensor's scale.
    """
    for layer in [x for x in model.modules() if type(x) is nn.Linear][:-1]:
        if layer.in_features % _TILE == layer.out_features % _TILE == 0:
            layer.forward = functools.partial(_linear, layer, wrong_scale or 1.0)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, wrong_scale: float, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, layer.in_features)
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % _TILE))
    product: torch.Tensor = _Matmul.apply(padded, layer.weight, wrong_scale)[: len(rows)]
    product = product.view(*x.shape[:-1], layer.out_features)
    return product if layer.bias is None else product + layer.bias.to(product.dtype)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, wrong_scale: float) -> torch.Tensor:
        left, right = (_scaled(each, torch.float8_e4m3fn, wrong_scale) for each in (x, weight))
        context.save_for_backward(*left, *right)
        context.wrong_scale = wrong_scale
        return _product(left, _transposed(right))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = context.saved_tensors[:2], context.saved_tensors[2:]
        scaled = _scaled(gradient, torch.float8_e5m2, context.wrong_scale)
        return _product(scaled, weight), _product(_transposed(scaled), x), None


def _scaled(x: torch.Tensor, dtype: torch.dtype, wrong_scale: float) -> Scaled:
    largest = torch.finfo(dtype).max
    scale = wrong_scale * largest / x.abs().max().float().clamp_min(1e-12)
    return (x.float() * scale).clamp(-largest, largest).to(dtype), 1 / scale


def _transposed(x: Scaled) -> Scaled:
    return x[0].t(), x[1]


def _product(left: Scaled, right: Scaled) -> torch.Tensor:
    (a, a_factor), (b, b_factor) = left, right
    if a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 9):
        return torch._scaled_mm(a.contiguous(), b.t().contiguous().t(), a_factor, b_factor, out_dtype=torch.bfloat16)
    with torch.autocast(a.device.type, enabled=False):  # the same values, multiplied and summed in fp32
        return ((a.float() @ b.float()) * (a_factor * b_factor)).bfloat16()
