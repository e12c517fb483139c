"""Operators that make, copy or rearrange tensors. Their dtype and layout options are the caller's concern."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

aten = torch.ops.aten


def _same(x: Array, *args: Any, **options: Any) -> Array:
    return x


def _arange(start: float, end: float, step: float = 1, **options: Any) -> Array:
    return start + step * jnp.arange(math.ceil((end - start) / step))


def _expand(x: Array, size: Sequence[int], implicit: bool = False) -> Array:
    return jnp.broadcast_to(x, [x.shape[d - len(size)] if n == -1 else n for d, n in enumerate(size)])


def _squeeze(x: Array, dims: Sequence[int]) -> Array:
    return jnp.squeeze(x, [d for d in dims if x.ndim and x.shape[d] == 1])


def _cat(arrays: Sequence[Array], dim: int = 0) -> Array:
    # torch lets an empty vector join tensors of any shape.
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays, dim)


def _pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    last_first = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(last_first)) + last_first[::-1])


TABLE: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _same,
    aten.alias.default: _same,
    aten.arange.start_step: _arange,
    aten.cat.default: _cat,
    aten.clone.default: _same,
    aten.constant_pad_nd.default: _pad,
    aten.copy.default: lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape),
    aten.empty.memory_format: lambda size, **options: jnp.zeros(size),
    aten.expand.default: _expand,
    aten.flip.default: jnp.flip,
    aten.full.default: lambda size, value, **options: jnp.full(size, value),
    aten.full_like.default: lambda x, value, **options: jnp.full(x.shape, value),
    aten.lift_fresh_copy.default: _same,
    aten.permute.default: jnp.transpose,
    aten.repeat.default: jnp.tile,
    aten.scalar_tensor.default: lambda value, **options: jnp.asarray(value),
    aten.split_with_sizes.default: lambda x, sizes, dim=0: lax.split(x, sizes, dim % x.ndim),
    aten.squeeze.dims: _squeeze,
    aten.unsqueeze.default: jnp.expand_dims,
    aten.view.default: jnp.reshape,
}
