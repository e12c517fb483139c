"""Matrix products and attention. Half precision accumulates in fp32, as on tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from convcheck.train.xla.lowerings.dtypes import is_half, on_cpu, widen

aten = torch.ops.aten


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
    key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))  # grouped queries
    scores = _matmul(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += widen(mask)
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    # A query that may see nothing gives zeros in torch, not NaN.
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    blind = peak == -jnp.inf
    peak = jnp.where(blind, 0, peak)
    weights = jnp.exp(scores - peak)
    total = jnp.where(blind, 1, weights.sum(-1, keepdims=True))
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
    """torch picks this operator only where there is no dropout, and has made a boolean mask additive by then."""
    return _attend(widen(query), widen(key), widen(value), is_causal, attn_mask, scale)


def _attention_backward(
    grad: Array, query: Array, key: Array, value: Array, out: Array, logsumexp: Array, *args: Any, **kwargs: Any
) -> Any:
    _, backward = jax.vjp(lambda *qkv: _attention(*qkv, *args, **kwargs)[0], query, key, value)
    return backward(widen(grad))


TABLE: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten.addmm.default: _addmm,
    aten.bmm.default: _matmul,
    aten.mm.default: _matmul,
}
