"""Whether deterministic mode is why torch chose an attention kernel. It rules out cuDNN's, a default on an H100."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend

from convcheck.numerics import private
from convcheck.numerics.operators import Arguments

_NAMES = {
    SDPBackend.MATH.value: "math",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "memory-efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
}


def replaced_kernel(overload: Any, kernel: str, args: Arguments) -> str | None:
    """The kernel that torch chooses for the same call without deterministic mode, if that is another."""
    chosen_by_torch = overload.__name__.startswith("_scaled_dot_product")
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    if not chosen_by_torch or not strict or not args[0].is_cuda or private.gone("attention"):
        return None
    given = {argument.name: value for argument, value in zip(overload._schema.arguments, args, strict=False)}

    def choice() -> str | None:
        query, key, value = args[:3]
        mask, dropout, causal = given.get("attn_bias"), given.get("dropout_p", 0.0), given.get("is_causal", False)
        grouped = query.shape[-3] != key.shape[-3]
        return _NAMES.get(torch._fused_sdp_choice(query, key, value, mask, dropout, causal, enable_gqa=grouped))

    try:
        if choice() != kernel:  # the kernel was settled elsewhere, as in a compiled graph
            return None
        torch._C._set_deterministic_algorithms(False, warn_only=False)
        return None if (free := choice()) == kernel else free
    except RuntimeError:  # torch has padded the operands since it chose, and no kernel takes them so
        return None
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=False)
