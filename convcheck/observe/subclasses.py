"""Reads tensors that keep their values in a form of their own, such as quantised ones."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from convcheck.observe.numerics.kernels import dtype_name

_DECODERS = (
    lambda x: x.dequantize(),
    lambda x: x.to(torch.float32),
    lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x),
    lambda x: x.reshape(-1).float() + 0,
)
"""There is no one way to ask a subclass for its values. Each library has at least one of these."""


def holds_its_values(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """As a plain tensor, which shares its memory where it can. None if the subclass does not give them."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return tensor.detach()
    if holds_its_values(tensor):
        return tensor.as_subclass(torch.Tensor).detach()
    inner = inner_tensors(tensor)
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):  # a mere wrapper
        return inner[0].detach()
    for decode in _DECODERS:
        with contextlib.suppress(Exception), torch.no_grad():
            if type(values := decode(tensor)) is torch.Tensor and values.numel() == tensor.numel():
                return values.reshape(tensor.shape)
    return None


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors in which its bits lie."""
    if holds_its_values(tensor):
        return [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else list(vars(tensor))
    return [x for name in names if torch.is_tensor(inner := getattr(tensor, name)) for x in inner_tensors(inner)]


def quantised_as(tensor: torch.Tensor) -> str | None:
    """Its class or its dtype, if it has at most a byte for each value."""
    largest = max(inner_tensors(tensor), key=torch.Tensor.numel, default=None)
    if largest is None or largest.element_size() > 1 or largest.dtype == torch.bool:
        return None
    return dtype_name(tensor.dtype) if type(tensor) in (torch.Tensor, nn.Parameter) else type(tensor).__name__


def is_tracing() -> bool:
    """Whether operators now run on fake tensors, as they do while a DTensor works out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
