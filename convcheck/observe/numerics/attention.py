"""The choice among CUDA's attention kernels: what dropout demands of it, and what deterministic mode rules out."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from convcheck.observe import private
from convcheck.observe.numerics.operators import Arguments

_NAMES = {
    SDPBackend.MATH.value: "math",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "memory-efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
}
_HALF_ALIGNMENT = 8
"""The memory-efficient kernel takes head sizes that are multiples of this in half precision, and of 4 in fp32."""
_switches = threading.RLock()
"""Those that enable each kernel belong to the process, and DataParallel attends in several threads."""


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @classmethod
    def of_kernel(cls, overload: Any, args: Arguments) -> Call:
        """The call that would have led to a fused kernel's forward."""
        given = {argument.name: value for argument, value in zip(overload._schema.arguments, args, strict=False)}
        query, key, value = args[:3]
        mask, dropout, causal = given.get("attn_bias"), given.get("dropout_p", 0.0), given.get("is_causal", False)
        return cls(query, key, value, mask, dropout, causal, enable_gqa=query.shape[-3] != key.shape[-3])


class Attended(NamedTuple):
    kernel: str
    replaced: str | None
    """The kernel that deterministic mode kept from running."""
    drew: bool
    """Whether it drew a dropout mask on a GPU, where each kernel does so in its own way."""


@contextmanager
def same_masks_in_any_precision(call: Call) -> Iterator[None]:
    """With dropout, leaves torch only a kernel that fp32 and half precision both have, of those that are enabled."""
    with _switches:
        kernel = _common_kernel(call) if call.dropout_p else None
        with nullcontext() if kernel is None else sdpa_kernel(kernel):
            yield


def _common_kernel(call: Call) -> SDPBackend | None:
    cuda = torch.backends.cuda
    asked = cuda.SDPAParams(*call[:6], call.enable_gqa)
    if cuda.can_use_efficient_attention(asked) and all(x.shape[-1] % _HALF_ALIGNMENT == 0 for x in call[:3]):
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH if cuda.math_sdp_enabled() else None


def replaced_kernel(kernel: str, call: Call) -> str | None:
    """The kernel that torch chooses for the same call without deterministic mode, if that is another."""
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    if not strict or not call.query.is_cuda or private.find_missing("attention"):
        return None

    def choice() -> str | None:
        return _NAMES.get(torch._fused_sdp_choice(*call[:6], enable_gqa=call.enable_gqa))

    try:
        if choice() != kernel:  # the kernel was settled elsewhere, as in a compiled graph
            return None
        torch._C._set_deterministic_algorithms(False, warn_only=False)
        return None if (free := choice()) == kernel else free
    except RuntimeError:  # torch has padded the operands since it chose, and no kernel takes them so
        return None
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=False)
