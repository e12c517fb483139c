"""BatchNorm. torch can decompose it, but tracing the pieces is slow, and on a CPU they round the statistics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from convcheck.train.xla.lowerings.dtypes import is_half, on_cpu, widen

aten = torch.ops.aten


def _other_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _per_channel(values: Array, x: Array) -> Any:
    return jnp.expand_dims(widen(values), _other_axes(x))


def _statistics(x: Array) -> tuple[Array, Array]:
    mean = x.mean(_other_axes(x))
    return mean, jnp.square(x - _per_channel(mean, x)).mean(_other_axes(x))


def _inverse_std(variance: Array, eps: float) -> Array:
    return 1 / jnp.sqrt(widen(variance) + eps)


def _normalize(x: Array, weight: Array | None, bias: Array | None, mean: Array, inverse_std: Array) -> Any:
    gain = inverse_std if weight is None else inverse_std * widen(weight)
    y = (x - _per_channel(mean, x)) * _per_channel(gain, x)
    return y if bias is None else y + _per_channel(bias, x)


def _without_running_stats(
    x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: float, eps: float
) -> tuple[Array, Array, Array]:
    mean, variance = _statistics(widen(x))
    inverse_std = _inverse_std(variance, eps)
    return _normalize(widen(x), weight, bias, mean, inverse_std), mean, inverse_std


def _in_eval_mode(
    x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, Array, Array]:
    inverse_std = _inverse_std(variance, eps)
    saved = 0 if on_cpu() else len(mean)  # as torch's kernels do
    return _normalize(widen(x), weight, bias, mean, inverse_std), mean[:saved], inverse_std[:saved]


def _with_running_stats(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    if not training:
        return *_in_eval_mode(x, weight, bias, running_mean, running_var, momentum, eps), running_mean, running_var
    mean, variance = _statistics(widen(x))
    inverse_std = _inverse_std(variance, eps)
    count = x.size // x.shape[1]
    return (
        _normalize(widen(x), weight, bias, mean, inverse_std),
        mean,
        inverse_std,
        (1 - momentum) * widen(running_mean) + momentum * mean,
        (1 - momentum) * widen(running_var) + momentum * count / (count - 1) * variance,
    )


def _backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    inverse_std: Array,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Array | None]:
    grad, x = widen(grad), widen(x)
    if not training:
        mean, inverse_std = running_mean, _inverse_std(running_var, eps)
    elif is_half(mean):  # on a CPU the saved statistics are traced as half, although the real kernel saves fp32
        mean, variance = _statistics(x)
        inverse_std = _inverse_std(variance, eps)
    normalized = _normalize(x, None, None, mean, inverse_std)
    grad_weight, grad_bias = (grad * normalized).sum(_other_axes(x)), grad.sum(_other_axes(x))
    if training:
        count = x.size // x.shape[1]
        grad = grad - _per_channel(grad_bias / count, x) - normalized * _per_channel(grad_weight / count, x)
    grad_x = grad * _per_channel(inverse_std if weight is None else inverse_std * widen(weight), x)
    return [g if want else None for g, want in zip((grad_x, grad_weight, grad_bias), wanted, strict=True)]


TABLE: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit.no_stats: _without_running_stats,
    aten._native_batch_norm_legit_functional.default: _with_running_stats,
    aten._native_batch_norm_legit_no_training.default: _in_eval_mode,
    aten.native_batch_norm_backward.default: _backward,
}
