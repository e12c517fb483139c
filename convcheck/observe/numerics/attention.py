"""Controls and reports torch's choice of an attention kernel on CUDA.

Each kernel draws dropout masks in its own way, and the choice depends on the dtype. So with dropout, a case and its
reference must be held to the same kernel. Deterministic mode also rules out some kernels, which the report mentions.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from convcheck.observe import private
from convcheck.observe.numerics.determinism import strict_determinism
from convcheck.observe.numerics.operators import Arguments

_KERNEL_NAMES = {
    SDPBackend.MATH.value: "math",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "memory-efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
}
_HALF_ALIGNMENT = 8
"""The memory-efficient kernel takes head sizes that are multiples of this in half precision, and of 4 in fp32."""
_backend_lock = threading.RLock()
"""The flags that enable each kernel are process-wide, and DataParallel runs attention in several threads."""


class AttentionCall(NamedTuple):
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
    def of_kernel(cls, overload: Any, args: Arguments) -> AttentionCall:
        """Reconstruct the call from the arguments of a fused kernel's forward."""
        given = {argument.name: value for argument, value in zip(overload._schema.arguments, args, strict=False)}
        query, key, value = args[:3]
        mask, dropout, causal = given.get("attn_bias"), given.get("dropout_p", 0.0), given.get("is_causal", False)
        return cls(query, key, value, mask, dropout, causal, enable_gqa=query.shape[-3] != key.shape[-3])


class AttentionChoice(NamedTuple):
    kernel: str
    replaced: str | None
    """The kernel that would have run without deterministic mode, if that is a different one."""
    drew_dropout: bool
    """Whether the kernel drew a dropout mask on a GPU."""


@contextmanager
def enable_fp32_kernels() -> Iterator[None]:
    """Enable the kernels that have fp32, since a program may have allowed only flash or cuDNN attention."""
    with _backend_lock:
        has_fallback = torch.backends.cuda.math_sdp_enabled()
        with nullcontext() if has_fallback else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield


@contextmanager
def same_masks_in_any_precision(call: AttentionCall) -> Iterator[None]:
    """With dropout, restrict torch to an enabled kernel that supports both fp32 and half precision."""
    with _backend_lock:
        kernel = _find_common_kernel(call) if call.dropout_p else None
        with nullcontext() if kernel is None else sdpa_kernel(kernel):
            yield


def _find_common_kernel(call: AttentionCall) -> SDPBackend | None:
    cuda = torch.backends.cuda
    asked = cuda.SDPAParams(*call[:6], call.enable_gqa)
    if cuda.can_use_efficient_attention(asked) and all(x.shape[-1] % _HALF_ALIGNMENT == 0 for x in call[:3]):
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH if cuda.math_sdp_enabled() else None


def prefer_deterministic_kernel(attend: Callable[[], Any]) -> Any:
    """Run attention in a deterministic kernel, unless the program has disabled all of those."""
    try:
        with strict_determinism():
            return attend()
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
    return attend()


def find_replaced_kernel(kernel: str, call: AttentionCall) -> str | None:
    """Return the kernel that torch would choose without deterministic mode, if that is not `kernel`."""
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    if not strict or not call.query.is_cuda or private.find_missing("attention"):
        return None

    def choice() -> str | None:
        return _KERNEL_NAMES.get(torch._fused_sdp_choice(*call[:6], enable_gqa=call.enable_gqa))

    try:
        if choice() != kernel:  # the kernel was chosen elsewhere, as in a compiled graph
            return None
        torch._C._set_deterministic_algorithms(False, warn_only=False)
        return None if (unrestricted := choice()) == kernel else unrestricted
    except RuntimeError:  # torch padded the operands after choosing, and no kernel accepts the padded ones
        return None
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=False)
