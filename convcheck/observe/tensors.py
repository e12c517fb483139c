"""Reads the program's tensors, whether they are nested in containers, quantised, or views of a larger storage."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from convcheck.core.formats import HALF_DTYPES
from convcheck.observe import private

HALF = tuple(getattr(torch, dtype) for dtype in HALF_DTYPES)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(x: torch.Tensor) -> bool:
    """Return whether the tensor has values, a shape and strides. A nested tensor may be `strided` without a shape."""
    return x.layout == torch.strided and not x.is_nested and not x.is_meta and unwrap_transforms(x) is x


def unwrap_transforms(x: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside the wrappers of `torch.func.vmap` or `grad`. A wrapper has no memory of its own."""
    return torch.func.debug_unwrap(x)


def is_plain(x: object) -> bool:
    """Return whether `x` is a non-empty, dense tensor whose values are in its own memory.

    That includes subclasses that only carry metadata, as fastai's and torchvision's do.
    """
    if not isinstance(x, torch.Tensor) or not stores_values_directly(x) or nn.parameter.is_lazy(x):
        return False
    if not is_dense(x) or not x.numel():
        return False
    # Forward-mode AD makes zero tensors that have no memory.
    return bool(private.find_missing("zero tensors")) or not x._is_zerotensor()


def is_float(x: object) -> bool:
    """Return whether `x` is a plain floating-point tensor of at least 16 bits."""
    return isinstance(x, torch.Tensor) and x.dtype in (*HALF, torch.float32, torch.float64) and is_plain(x)


def widen(x: torch.Tensor, narrow: tuple[torch.dtype, ...] = HALF) -> torch.Tensor:
    """Return `x` in fp32 if it has one of the narrow dtypes, and otherwise `x` itself."""
    return x.float() if x.dtype in narrow else x


def in_fake_mode() -> bool:
    """Return whether operators now run on fake tensors, as they do while a DTensor computes a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


# Containers


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def leaves(value: Any) -> list[Any]:
    """Flatten nested lists, tuples and dicts, including their subclasses."""
    if isinstance(value, (dict, list, tuple)):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of nested lists, tuples and dicts, with the function applied to each leaf."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if isinstance(value, (list, tuple)):
        items = [map_leaves(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def has_half_tensor(value: Any) -> bool:
    return any(torch.is_tensor(x) and x.dtype in HALF for x in leaves(value))


# Subclasses

_DECODERS = (
    lambda x: x.dequantize(),
    lambda x: x.to(torch.float32),
    lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x),
    lambda x: x.reshape(-1).float() + 0,
)
"""There is no standard way to read the values of a tensor subclass, so these are tried in order."""


def stores_values_directly(tensor: torch.Tensor) -> bool:
    """Return False for a subclass that keeps its values in inner tensors, as a quantised weight does."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def read_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the values as a plain tensor, sharing memory if possible, or None if a subclass cannot be decoded."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return tensor.detach()
    if stores_values_directly(tensor):
        return tensor.as_subclass(torch.Tensor).detach()
    inner = inner_tensors(tensor)
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):  # only a wrapper
        return inner[0].detach()
    for decode in _DECODERS:
        with contextlib.suppress(Exception), torch.no_grad():
            if type(values := decode(tensor)) is torch.Tensor and values.numel() == tensor.numel():
                return values.reshape(tensor.shape)
    return None


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Return the plain tensors in which a subclass stores its data."""
    if stores_values_directly(tensor):
        return [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else list(vars(tensor))
    return [x for name in names if torch.is_tensor(inner := getattr(tensor, name)) for x in inner_tensors(inner)]


def describe_quantisation(tensor: torch.Tensor) -> str | None:
    """Return the name of the tensor's class or dtype if it stores at most one byte for each value, or else None."""
    largest = max(inner_tensors(tensor), key=torch.Tensor.numel, default=None)
    if largest is None or largest.element_size() > 1 or largest.dtype == torch.bool:
        return None
    return dtype_name(tensor.dtype) if type(tensor) in (torch.Tensor, nn.Parameter) else type(tensor).__name__


# Storages


def whole_storage(x: torch.Tensor) -> torch.Tensor:
    """Return a flat view of all of the storage that `x` is a view of."""
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def view_like(flat: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Return a view of `flat` with the shape, strides and offset of `x`."""
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())


def storage_checksum(flat: torch.Tensor) -> int:
    """Return a checksum of a whole storage that costs only one pass over it."""
    widest = next(x for x in (torch.int64, torch.int32, torch.int16, torch.int8) if not flat.nbytes % x.itemsize)
    return int(flat.view(widest).sum())
