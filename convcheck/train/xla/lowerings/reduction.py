"""Operators that reduce along dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from convcheck.train.xla.lowerings.dtypes import jax_dtype, widen

aten = torch.ops.aten

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> tuple[int, ...]:
    """To torch, an empty list means every dimension, and a scalar has a dimension 0."""
    dims = (dim,) if isinstance(dim, int) else tuple(dim or ())
    return dims if dims and x.ndim else tuple(range(x.ndim))


def _operand(x: Array, dtype: torch.dtype | None) -> Any:
    return widen(x if dtype is None else x.astype(jax_dtype(dtype)))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
        return function(_operand(x, dtype), axis=_axes(x, dim), keepdims=keepdim)

    return reduce


def _var_mean(
    x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    x, axes = widen(x), _axes(x, dim)
    variance = jnp.var(x, axes, correction=1 if correction is None else correction, keepdims=keepdim)
    return variance, jnp.mean(x, axes, keepdims=keepdim)


def _any_along(x: Array, dim: Sequence[int] | None = None, keepdim: bool = False) -> Array:
    return jnp.any(x, dim, keepdims=keepdim)  # here alone, an empty list means no dimension


def _argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmax(x, dim, keepdims=keepdim)


def _max_along(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return jnp.max(x, dim, keepdims=keepdim), _argmax(x, dim, keepdim)


TABLE: dict[Any, Callable[..., Any]] = {
    aten.amax.default: _reduction(jnp.max),
    aten.amin.default: _reduction(jnp.min),
    aten.any.default: _reduction(jnp.any),
    aten.any.dim: _reduction(jnp.any),
    aten.any.dims: _any_along,
    aten.argmax.default: _argmax,
    aten.cumsum.default: lambda x, dim, dtype=None: jnp.cumsum(_operand(x, dtype), dim),
    aten.max.default: _reduction(jnp.max),
    aten.max.dim: _max_along,
    aten.mean.default: _reduction(jnp.mean),
    aten.mean.dim: _reduction(jnp.mean),
    aten.sum.dim_IntList: _reduction(jnp.sum),
    aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.var_mean.correction: _var_mean,
}
