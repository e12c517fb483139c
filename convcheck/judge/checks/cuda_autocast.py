"""Tells the user when a fault that was measured on a CPU may be absent on a GPU, because the two autocasts differ."""

from __future__ import annotations

from convcheck.core.formats import HALF_DTYPES
from convcheck.judge.checks.places import describe_operator
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import FORCED_AMP
from convcheck.trace.shadow_events import Place

FP32_ONLY_ON_CUDA = frozenset(
    {
        *("exp", "expm1", "log", "log10", "log1p", "log2", "pow", "reciprocal", "rsqrt", "softplus"),
        *("acos", "asin", "cosh", "erfinv", "sinh", "tan"),
        *("cumprod", "cumsum", "linalg_vector_norm", "logsumexp", "sum", "_log_softmax", "_softmax"),
        *("native_group_norm", "native_layer_norm"),
    }
)
"""The ATen operators that CUDA's autocast runs in fp32, and the CPU's does not. A test checks this against torch."""


def describe_cuda_autocast(place: Place, dtype: str, evidence: Evidence) -> str:
    """Return a sentence to append to a finding if CUDA's autocast would have run the operator in fp32, or else ""."""
    is_half_on_cpu = dtype in HALF_DTYPES and evidence.trace.environment.get("device") == "cpu"
    # The autocast that convcheck forces already follows CUDA's lists.
    can_be_autocast = place.phase not in ("backward", "optimizer") and FORCED_AMP not in evidence.trace.notes
    if not (is_half_on_cpu and can_be_autocast and place.operator.removeprefix("aten.") in FP32_ONLY_ON_CUDA):
        return ""
    return (
        f" This was measured on a CPU. Unlike the CPU's autocast, CUDA's runs {describe_operator(place.operator)} in "
        "fp32, so a GPU run may not have this fault if that line is under autocast."
    )
