"""Supports the flash-attn package, whose kernels refuse fp32 and have a nondeterministic backward by default."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from convcheck.sandbox.importing import after_import

_VERSION_2 = "flash_attn.flash_attn_interface"
_LATER_VERSIONS = ("flash_attn_interface", "flash_attn.cute")
_DETERMINISTIC = "FLASH_ATTENTION_DETERMINISTIC"
_PACKINGS = ("func", "kvpacked_func", "qkvpacked_func")
_UNDERSTOOD = {"q", "k", "v", "kv", "qkv", "softmax_scale", "causal", "window_size", "deterministic"}


def install(force_fp32: bool) -> None:
    if force_fp32:
        after_import(_VERSION_2, _add_fp32_path)
    elif _DETERMINISTIC not in os.environ:
        # Transformers passes this on to any version. Later versions raise on it for some GPUs and head sizes.
        after_import(_VERSION_2, lambda _: _ask_for_determinism())
        for name in _LATER_VERSIONS:
            after_import(name, lambda _: os.environ.update({_DETERMINISTIC: "0"}))


def _ask_for_determinism() -> None:
    os.environ.setdefault(_DETERMINISTIC, "1")


def _add_fp32_path(module: ModuleType) -> None:
    for prefix, packing in itertools.product(("flash_attn", "flash_attn_varlen"), _PACKINGS):
        if original := getattr(module, f"{prefix}_{packing}", None):
            setattr(module, f"{prefix}_{packing}", with_fp32_path(original))


def with_fp32_path(original: Callable[..., Any]) -> Callable[..., Any]:
    """Send fp32 calls to torch's attention. A call with any other option, such as dropout, raises as it did before."""
    signature = inspect.signature(original)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(original)
    def attend(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if "qkv" in given:
            tensors = given["qkv"].unbind(-3)
        else:
            tensors = (given["q"], *(given["kv"].unbind(-3) if "kv" in given else (given["k"], given["v"])))
        others = (x for name, x in given.items() if name not in _UNDERSTOOD and "seqlen" not in name)
        if tensors[0].dtype != torch.float32 or any(isinstance(x, torch.Tensor) or x for x in others):
            return original(*args, **kwargs)
        left, right = given.get("window_size", (-1, -1))
        one = functools.partial(_attend, given.get("softmax_scale"), left, 0 if given.get("causal") else right)
        if tensors[0].ndim == 4:
            return one(*tensors)
        queries, keys = (given["cu_seqlens" if "qkv" in given else f"cu_seqlens_{x}"].diff().tolist() for x in "qk")
        sequences = (x[None].split(lengths, 1) for x, lengths in zip(tensors, (queries, keys, keys), strict=True))
        return torch.cat(list(map(one, *sequences)), 1)[0]

    return attend  # type: ignore[no-any-return]


def _attend(
    scale: float | None, left: int, right: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """The tensors are (batch, position, head, feature). A query sees `left` earlier keys and `right` later ones."""
    (_, rows, heads, _), (_, columns, key_heads, _) = query.shape, key.shape
    # Repeating the shared heads lets torch use its memory-efficient kernel.
    key, value = (x.repeat_interleave(heads // key_heads, 2) for x in (key, value))
    mask, is_causal = None, left < 0 and right == 0 and rows == columns
    if not is_causal and max(left, right) >= 0:  # a negative size is no limit, and the last query meets the last key
        mask = torch.ones(rows, columns, dtype=torch.bool, device=query.device)
        mask = mask.tril(columns - rows + right) if right >= 0 else mask
        mask = mask.triu(columns - rows - left) if left >= 0 else mask
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    result = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    return result.transpose(1, 2).contiguous()
