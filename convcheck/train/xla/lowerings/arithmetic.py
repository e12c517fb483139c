"""Operators that work element by element, or reduce along dimensions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from convcheck.train.xla.lowerings.dtypes import jax_dtype, widen

aten = torch.ops.aten

Dims = int | Sequence[int] | None


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(widen, args), **kwargs)


def _add(a: Array, b: Any, alpha: float = 1) -> Array:
    return jnp.add(a, b if alpha == 1 else alpha * b)


def _sub(a: Array, b: Any, alpha: float = 1) -> Array:
    return jnp.subtract(a, b if alpha == 1 else alpha * b)


def _div(a: Array, b: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    if rounding_mode is None:
        return jnp.true_divide(a, b)
    if jnp.issubdtype(jnp.result_type(a, b), jnp.integer):
        return jnp.floor_divide(a - jnp.fmod(a, b), b)
    return jnp.trunc(a / b)


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    return jnp.clip(x, min, max)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs.default": jnp.abs,
    "add.Scalar add.Tensor": _add,
    "ceil.default": jnp.ceil,
    "clamp.default clamp.Tensor": _clamp,
    "cos.default": jnp.cos,
    "div.Scalar div.Tensor div.Tensor_mode": _div,
    "erf.default": lax.erf,
    "exp.default": jnp.exp,
    "expm1.default": jnp.expm1,
    "floor.default": jnp.floor,
    "log.default": jnp.log,
    "log1p.default": jnp.log1p,
    "maximum.default": jnp.maximum,
    "minimum.default": jnp.minimum,
    "mul.Scalar mul.Tensor": jnp.multiply,
    "neg.default": jnp.negative,
    "pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor": jnp.power,
    "reciprocal.default": jnp.reciprocal,
    "relu.default": lambda x: jnp.maximum(x, 0),
    "remainder.Scalar remainder.Tensor": jnp.remainder,
    "round.default": jnp.round,
    "rsqrt.default": lambda x: 1 / jnp.sqrt(x),
    "sigmoid.default": jax.nn.sigmoid,
    "sign.default": lambda x: jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "sin.default": jnp.sin,
    "sqrt.default": jnp.sqrt,
    "sub.Scalar sub.Tensor": _sub,
    "tanh.default": jnp.tanh,
}

# These are not upcast to fp32, since torch compares a half tensor with a scalar that is rounded to half.
_EXACT: dict[str, Callable[..., Any]] = {
    "bitwise_and.Tensor": jnp.bitwise_and,
    "bitwise_not.default": jnp.bitwise_not,
    "bitwise_or.Tensor": jnp.bitwise_or,
    "eq.Scalar eq.Tensor": jnp.equal,
    "ge.Scalar ge.Tensor": jnp.greater_equal,
    "gt.Scalar gt.Tensor": jnp.greater,
    "isinf.default": jnp.isinf,
    "isnan.default": jnp.isnan,
    "le.Scalar le.Tensor": jnp.less_equal,
    "logical_and.default": jnp.logical_and,
    "logical_not.default": jnp.logical_not,
    "logical_or.default": jnp.logical_or,
    "lt.Scalar lt.Tensor": jnp.less,
    "ne.Scalar ne.Tensor": jnp.not_equal,
    "where.self": jnp.where,
}


def _overloads(names: str) -> list[Any]:
    return [operator.attrgetter(name)(aten) for name in names.split()]


def _axes(x: Array, dim: Dims) -> tuple[int, ...]:
    """Convert `dim` to axes. In torch, an empty list means every dimension, and a scalar tensor accepts `dim=0`."""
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
    return jnp.any(x, dim, keepdims=keepdim)  # for this operator only, an empty list means no dimension


def _argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmax(x, dim, keepdims=keepdim)


def _max_along(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return jnp.max(x, dim, keepdims=keepdim), _argmax(x, dim, keepdim)


TABLE: dict[Any, Callable[..., Any]] = {
    **{op: _widened(function) for names, function in _ARITHMETIC.items() for op in _overloads(names)},
    **{op: function for names, function in _EXACT.items() for op in _overloads(names)},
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
