"""torch's dtypes in jax, and the wider ones in which half precision is computed."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import torch


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def is_half(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype in (jnp.float16, jnp.bfloat16)


def widen(value: Any) -> Any:
    """Convert a half-precision array to fp32, in which torch's kernels compute. Anything else is unchanged."""
    return value.astype(jnp.float32) if is_half(value) else value


def on_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")
