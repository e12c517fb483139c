"""Pooling over the last two dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from convcheck.train.xla.lowerings.dtypes import widen

aten = torch.ops.aten

Sizes = Sequence[int]


def _pair(sizes: Sizes) -> tuple[int, int]:
    return sizes[0], sizes[-1]


def _taps(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Any:
    """Return the position, possibly in the padding, that each kernel tap reads for each output along one dimension."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    outputs = (-(-room // stride) if ceil_mode else room // stride) + 1
    if (outputs - 1) * stride >= size + padding:
        outputs -= 1
    return np.arange(kernel)[:, None] * dilation + np.arange(outputs) * stride - padding


def _windows(
    x: Array, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Any, Any]:
    """Return the positions from `_taps` for the rows and for the columns."""
    sizes = zip(x.shape[-2:], _pair(kernel), _pair(stride or kernel), _pair(padding), _pair(dilation), strict=True)
    rows, columns = (_taps(*along, ceil_mode) for along in sizes)
    return rows, columns


def _max_pool(
    x: Array, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False
) -> tuple[Array, Array]:
    height, width = x.shape[-2:]
    steps = _pair(stride or kernel)
    rows, columns = _windows(x, kernel, stride, padding, dilation, ceil_mode)
    top, left = _pair(padding)
    edges = [(top, max(0, rows.max() + 1 - height)), (left, max(0, columns.max() + 1 - width))]
    padded = jnp.pad(widen(x), [(0, 0)] * (x.ndim - 2) + edges, constant_values=-jnp.inf)

    best, where = jnp.asarray(-jnp.inf, padded.dtype), jnp.asarray(-1, jnp.int32)
    for row, column in itertools.product(rows, columns):
        seen = padded[
            ..., row[0] + top : row[-1] + top + 1 : steps[0], column[0] + left : column[-1] + left + 1 : steps[1]
        ]
        inside = ((row >= 0) & (row < height))[:, None] & (column >= 0) & (column < width)
        # As in torch, a tie goes to the first position, and NaN counts as the maximum.
        wins = ((seen > best) | jnp.isnan(seen) | (where < 0)) & inside
        best = jnp.where(wins, seen, best)
        where = jnp.where(wins, (row[:, None] * width + column).astype(np.int32), where)
    return best, where


def _max_pool_backward(
    grad: Array,
    x: Array,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Array,
) -> Array:
    """Sum over the kernel's taps. On a GPU, deterministic XLA would run a scatter-add one element at a time."""
    height, width = x.shape[-2:]
    steps, grad = _pair(stride or kernel), widen(grad)
    total = jnp.zeros(x.shape, grad.dtype)
    for row, column in itertools.product(*_windows(x, kernel, stride, padding, dilation, ceil_mode)):
        won = jnp.where(indices == row[:, None] * width + column, grad, 0)
        # Spread the gradients to the positions that this tap read. A negative edge drops those in the padding.
        edges = [(row[0], height - 1 - row[-1], steps[0] - 1), (column[0], width - 1 - column[-1], steps[1] - 1)]
        total += lax.pad(won, jnp.zeros((), grad.dtype), [(0, 0, 0)] * (x.ndim - 2) + edges)
    return total


def _adaptive_weights(size: int, outputs: int) -> Any:
    """Return the weight of each input position in each output's average, along one dimension."""
    weights = np.zeros((outputs, size))
    for i in range(outputs):
        start, end = i * size // outputs, -(-(i + 1) * size // outputs)
        weights[i, start:end] = 1 / (end - start)
    return weights


def _weighted_sums(x: Array, weights: Any, axis: int) -> Array:
    # A matmul would multiply an inf by the zero weights, and so put NaN in the other outputs.
    x = jnp.moveaxis(widen(x), axis, -1)[..., None, :]
    return jnp.moveaxis(jnp.where(weights != 0, x * weights.astype(x.dtype), 0).sum(-1), -1, axis)


def _adaptive_avg_pool(x: Array, size: Sizes) -> Array:
    for axis in (-1, -2):
        x = _weighted_sums(x, _adaptive_weights(x.shape[axis], size[axis]), axis)
    return x


def _adaptive_avg_pool_backward(grad: Array, x: Array) -> Array:
    for axis in (-2, -1):
        grad = _weighted_sums(grad, _adaptive_weights(x.shape[axis], grad.shape[axis]).T, axis)
    return grad


TABLE: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool2d.default: _adaptive_avg_pool,
    aten._adaptive_avg_pool2d_backward.default: _adaptive_avg_pool_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
}
