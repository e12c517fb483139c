"""Makes random operators draw the same numbers in half precision as in fp32, so that the two runs stay comparable.

Each replacement is an interceptor: it takes the operator's own kernel first, and then the operator's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from convcheck.observe.numerics.memory import without_nan_fill
from convcheck.observe.tensors import HALF, is_dense

Kernel = Callable[..., Any]
_VECTOR_BYTES = 16


def dtype_dependent_draws() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Yield each affected overload with its replacement. `rand`, `randn` and similar call the in-place ones."""
    aten = torch.ops.aten
    yield aten.native_dropout.default, _dropout
    yield aten.uniform_.default, _uniform
    yield aten.normal_.default, _fill_in_fp32
    for overload in (aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor):
        yield overload, _normal


def _is_half(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in HALF and is_dense(x)


def _dropout(kernel: Kernel, x: torch.Tensor, *args: Any) -> Any:
    """Draw the mask as for a new, contiguous fp32 tensor.

    On CUDA each thread draws for 16 bytes of memory, or for fewer if the tensor is strided or misaligned, and autocast
    changes dtype and layout. The output equals the half-precision kernel's, which also scales in fp32 and rounds once.
    """
    if not x.is_cuda or not is_dense(x) or x.dtype not in (torch.float32, *HALF):
        return kernel(x, *args)
    if x.dtype == torch.float32 and x.is_contiguous() and x.data_ptr() % _VECTOR_BYTES == 0:
        return kernel(x, *args)
    with without_nan_fill():
        output, mask = kernel(x.to(torch.float32, memory_format=torch.contiguous_format, copy=True), *args)
        # The kernel returns both in the input's layout, and a compiled graph relies on that.
        if not x.is_contiguous():
            mask = torch.empty_like(x, dtype=torch.bool).copy_(mask)
        return torch.empty_like(x).copy_(output), mask


def _fill_in_fp32(kernel: Kernel, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Draw in fp32 and round. A CPU builds a half-precision number from different random bits than an fp32 one."""
    if not _is_half(x):
        return kernel(x, *args, **kwargs)
    return x.copy_(kernel(x.new_empty_strided(x.shape, x.stride(), dtype=torch.float32), *args, **kwargs))


def _uniform(kernel: Kernel, x: torch.Tensor, low: float = 0.0, high: float = 1.0, **kwargs: Any) -> Any:
    result = _fill_in_fp32(kernel, x, low, high, **kwargs)
    if _is_half(x):
        # As in torch, a value that rounds up to the excluded upper bound becomes the lower bound. The resulting zeros
        # break logarithms in real training, so they must occur here too.
        x.masked_fill_(x == torch.tensor(high, dtype=x.dtype, device="cpu").item(), low)
    return result


def _normal(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    lead = next(x for x in args if isinstance(x, torch.Tensor))
    if not _is_half(lead):
        return kernel(*args, **kwargs)
    return kernel(*(x.float() if _is_half(x) else x for x in args), **kwargs).to(lead.dtype)
