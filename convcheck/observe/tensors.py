"""Walks the lists, tuples and dicts in which programs pass tensors around."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from convcheck.core.formats import HALF_DTYPES


def leaves(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple)):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_leaves(change, item)
        return changed
    if isinstance(value, (list, tuple)):
        items = [map_leaves(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return change(value)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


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


def in_fake_mode() -> bool:
    """Whether operators now run on fake tensors, as they do while a DTensor works out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


HALF = tuple(getattr(torch, dtype) for dtype in HALF_DTYPES)


def is_dense(x: torch.Tensor) -> bool:
    """Whether it has values, a shape and strides. A nested tensor may call its layout strided, and has no shape."""
    return x.layout == torch.strided and not x.is_nested and not x.is_meta


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def storage_checksum(flat: torch.Tensor) -> int:
    """A checksum that costs one read. `flat` is a whole storage."""
    widest = next(x for x in (torch.int64, torch.int32, torch.int16, torch.int8) if not flat.nbytes % x.itemsize)
    return int(flat.view(widest).sum())


def whole_storage(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def view_like(flat: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """What x would hold, if `flat` were its storage."""
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())


def is_plain(x: object) -> bool:
    """A tensor whose storage holds its values. Forward-mode AD makes zero tensors that have no memory."""
    if not isinstance(x, torch.Tensor) or type(x) not in (torch.Tensor, nn.Parameter):
        return False
    return is_dense(x) and x.numel() > 0 and not x._is_zerotensor()
