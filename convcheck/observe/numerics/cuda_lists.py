"""Makes the CPU's autocast keep in fp32 what CUDA's does.

CUDA's autocast runs `exp`, `softmax`, `sum`, LayerNorm and others in fp32, and returns fp32 to the lines after them.
The CPU's leaves them in half precision, which can harm a model that a GPU would train well.
"""

from __future__ import annotations

from typing import Any

import torch

from convcheck.observe.dispatch import NextKernel, intercept_cpu_autocast, new_library
from convcheck.observe.tensors import HALF, leaves, map_tensors
from convcheck.observe.wrapping import pass_through

_IN_FP32 = {
    *("exp", "expm1", "log", "log10", "log1p", "log2", "pow", "reciprocal", "rsqrt", "softplus"),
    *("acos", "asin", "cosh", "erfinv", "sinh", "tan"),
    *("cumprod", "cumsum", "logsumexp", "log_softmax", "softmax", "sum"),
    *("group_norm", "layer_norm", "native_layer_norm", "rms_norm"),
    *("frobenius_norm", "linalg_matrix_norm", "linalg_vector_norm", "norm", "nuclear_norm", "renorm"),
    *("cosine_similarity", "dist", "pdist"),
}
"""With the `upsample` operators, these are the entries of CUDA's fp32 lists that the CPU's lack."""


def follow_cuda_lists() -> torch.library.Library:
    """Intercept the operators that only CUDA's autocast casts, for as long as the result is alive."""
    library, registered = new_library(), torch._C._dispatch_get_registrations_for_dispatch_key
    for full_name in set(registered("AutocastCUDA")) - set(registered("AutocastCPU")):
        if full_name.startswith("aten::"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            interceptor = _run_in_fp32 if name in _IN_FP32 or "upsample" in name else _run_in_widest_dtype
            intercept_cpu_autocast(library, getattr(getattr(torch.ops.aten, name), overload or "default"), interceptor)
    return library


def _run_in_fp32(kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
    # As on CUDA, a dtype that the program asks for is kept.
    if not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
        args, kwargs = map_tensors(_widen, (args, kwargs))
    torch.set_autocast_enabled("cpu", False)
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _run_in_widest_dtype(kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
    """Let an operator such as `dot` or `scatter_add` take an fp32 result beside a half-precision one, as on CUDA."""
    if any(torch.is_tensor(x) and x.dtype == torch.float32 for x in leaves((args, kwargs))):
        args, kwargs = map_tensors(_widen, (args, kwargs))
    return kernel(*args, **kwargs)


def _widen(x: torch.Tensor) -> Any:
    # `pass_through` makes the cast count as the program's, so that the shadow step follows the values through it.
    return pass_through(x.float) if x.dtype in HALF else x
