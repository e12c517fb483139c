"""Operators that read or write chosen elements. Where torch raises on an index out of range, a read gives NaN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from convcheck.train.xla.errors import NotLowered
from convcheck.train.xla.lowerings.dtypes import widen

aten = torch.ops.aten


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
    """The subscript that gather and scatter mean: `index` along `dim`, each element's own place along the rest."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _corner(source: Array, index: Array) -> Array:
    return source[tuple(slice(n) for n in index.shape)]


TABLE: dict[Any, Callable[..., Any]] = {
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
