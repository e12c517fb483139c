"""Operators that create, copy, rearrange or index tensors.

The caller applies their dtype and layout options. Where torch raises on an index out of range, a read gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from convcheck.train.xla.lowerings.dtypes import widen
from convcheck.train.xla.runtime import NotLowered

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
    # torch.cat accepts a tensor of shape (0,) alongside tensors of any shape.
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays, dim)


def _pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    last_first = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(last_first)) + last_first[::-1])


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return x[_along(x, dim, slice(start, end, step))]


def _slice_scatter(
    x: Array, source: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x.at[_along(x, dim, slice(start, end, step))].set(source.astype(x.dtype))


def _read(x: Array, where: Any) -> Array:
    return x.at[where].get(mode="fill")


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == bool for index in indices):
        raise NotLowered("No XLA lowering for aten.index or aten.index_put with a boolean mask. Use torch.where.")
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Any:
    chosen = widen(x).at[_subscript(indices)]
    return chosen.add(widen(values)) if accumulate else chosen.set(widen(values))


def _positions(index: Array, dim: int) -> tuple[Array, ...]:
    """Return the subscript of a gather or scatter: `index` along `dim`, and each element's own position elsewhere."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _corner(source: Array, index: Array) -> Array:
    return source[tuple(slice(n) for n in index.shape)]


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
    aten.embedding.default: lambda weight, indices, *for_backward: _read(weight, indices),
    aten.gather.default: lambda x, dim, index, sparse_grad=False: _read(x, _positions(index, dim)),
    aten.index.Tensor: lambda x, indices: _read(x, _subscript(indices)),
    aten.index_put.default: _index_put,
    aten._unsafe_index_put.default: _index_put,
    aten.index_select.default: lambda x, dim, index: _read(x, _along(x, dim, index.reshape(-1))),
    aten.scatter.src: lambda x, dim, index, source: x.at[_positions(index, dim)].set(_corner(source, index)),
    aten.scatter.value: lambda x, dim, index, value: x.at[_positions(index, dim)].set(jnp.asarray(value, x.dtype)),
    aten.scatter_add.default: lambda x, dim, index, source: (
        widen(x).at[_positions(index, dim)].add(widen(_corner(source, index)))
    ),
    aten.select.int: lambda x, dim, index: x[_along(x, dim, index)],
    aten.select_scatter.default: lambda x, source, dim, index: x.at[_along(x, dim, index)].set(source.astype(x.dtype)),
    aten.slice.Tensor: _slice,
    aten.slice_scatter.default: _slice_scatter,
}
