"""Matrix products, attention and convolution. Half precision accumulates in fp32, as on tensor cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from convcheck.train.xla.lowerings.dtypes import is_half, on_cpu, widen
from convcheck.train.xla.runtime import NotLowered

aten = torch.ops.aten

Sizes = Sequence[int]


def _matmul(a: Array, b: Array) -> Array:
    if on_cpu():  # few CPUs have half-precision units, and fp32 holds each product exactly
        a, b = widen(a), widen(b)
    return jnp.matmul(a, b, preferred_element_type=jnp.float32 if is_half(a) else None)


def _addmm(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Any:
    product = alpha * _matmul(a, b)
    return product + beta * widen(bias) if beta else product


def _attend(
    query: Array, key: Array, value: Array, is_causal: bool, mask: Array | None, scale: float | None
) -> tuple[Array, Array]:
    key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))  # for GQA
    scores = _matmul(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += widen(mask)
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    # A fully masked query gives zeros in torch, not NaN.
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    fully_masked = peak == -jnp.inf
    peak = jnp.where(fully_masked, 0, peak)
    weights = jnp.exp(scores - peak)
    total = jnp.where(fully_masked, 1, weights.sum(-1, keepdims=True))
    return _matmul(weights / total, value), (peak + jnp.log(total))[..., 0]


def _attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    """torch selects this operator only without dropout, and after converting a boolean mask to an additive one."""
    return _attend(widen(query), widen(key), widen(value), is_causal, attn_mask, scale)


def _attention_backward(
    grad: Array, query: Array, key: Array, value: Array, out: Array, logsumexp: Array, *args: Any, **kwargs: Any
) -> Any:
    _, backward = jax.vjp(lambda *qkv: _attention(*qkv, *args, **kwargs)[0], query, key, value)
    return backward(widen(grad))


def _convolve(x: Array, weight: Array, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation = (list(sizes) * (rank // len(sizes)) for sizes in (stride, padding, dilation))
    if on_cpu():  # on a GPU, cuDNN accepts half operands directly
        x, weight = widen(x), widen(weight)
    if on_cpu() and groups == 1:
        return _as_matmul(x, weight, stride, padding, dilation)
    return lax.conv_general_dilated(
        x, weight, stride, [(p, p) for p in padding], rhs_dilation=dilation, feature_group_count=groups
    )


def _as_matmul(x: Array, weight: Array, stride: Sizes, padding: Sizes, dilation: Sizes) -> Array:
    """Unfold the input and multiply: XLA's own CPU convolution makes a ResNet's step three times as slow."""
    x = jnp.moveaxis(x, 1, -1)
    x = jnp.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)])
    reads = []
    live = []
    for size, k, s, p, d in zip(x.shape[1:-1], weight.shape[2:], stride, padding, dilation, strict=True):
        span = (size - d * (k - 1) - 1) // s * s + 1
        # On small images, the kernel's outer taps read only padding, so they are skipped.
        taps = [t for t in range(k) if t * d + span > p and t * d < size - p] or [0]
        live.append(slice(taps[0], taps[-1] + 1))
        reads.append([slice(t * d, t * d + span, s) for t in taps])
    patches = jnp.stack([x[:, *read] for read in itertools.product(*reads)], axis=-1)
    kernel = weight[:, :, *live].reshape(len(weight), -1)
    y = patches.reshape(-1, kernel.shape[1]) @ kernel.T
    return jnp.moveaxis(y.reshape(*patches.shape[:-2], len(weight)), -1, 1)


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    if transposed:
        raise NotLowered("No XLA lowering for aten.convolution.default with transposed=True.")
    y = _convolve(x, weight, stride, padding, dilation, groups)
    return y if bias is None else widen(y) + jnp.expand_dims(widen(bias), range(1, x.ndim - 1))


def _convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> list[Array | None]:
    y, backward = jax.vjp(lambda x, weight: _convolve(x, weight, stride, padding, dilation, groups), x, weight)
    grads = (*backward(grad.astype(y.dtype)), widen(grad).sum((0, *range(2, grad.ndim))))
    return [g if want else None for g, want in zip(grads, wanted, strict=True)]


TABLE: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten.addmm.default: _addmm,
    aten.bmm.default: _matmul,
    aten.mm.default: _matmul,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
