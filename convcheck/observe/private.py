"""torch's private names that convcheck uses, by what needs them. One that a release drops costs only that."""

from __future__ import annotations

import functools
import pkgutil
from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    names: tuple[str, ...]
    cost: str
    """What happens without them."""


_MODES = "torch.utils._python_dispatch"
_FRAMES = "torch._C._dynamo.eval_frame"
_FAKE_MODE = ("torch._C:_get_dispatch_mode", "torch._C:_TorchDispatchModeKey.FAKE")

NEEDS = {
    "kernels": Need(
        ("torch._C:_dispatch_keyset_full_after", "torch._C:DispatchKey.BackendSelect"),
        "precision and underflow are not checked, and no baseline can be recorded",
    ),
    "by hand": Need(("torch._C:_dispatch_has_kernel",), "a program with no optimizer cannot be judged"),
    "twins": Need(
        ("torch._C:_current_graph_task_id", "torch._C:_current_autograd_node", "torch.autograd:_get_sequence_nr"),
        "no baseline can be recorded",
    ),
    "modules": Need((f"{_MODES}:_disable_current_modes",), "modules are not compared with their fp32 copies"),
    "origin": Need(
        (
            f"{_MODES}:TorchDispatchMode",
            f"{_MODES}:_disable_current_modes",
            *_FAKE_MODE,
            "torch._C:_current_autograd_node",
            "torch.autograd:_get_sequence_nr",
        ),
        "the operator that made an inf or NaN is not named",
    ),
    "shadow": Need(
        (
            f"{_MODES}:TorchDispatchMode",
            *_FAKE_MODE,
            "torch._C:_current_autograd_node",
            "torch.autograd:_get_sequence_nr",
        ),
        "low-precision operators are not held to an fp32 shadow",
    ),
    "graphs": Need(("torch._dynamo.utils:counters",), "whether torch.compile compiled a graph is not checked"),
    "inductor": Need(
        ("torch._inductor.config:fallback_random",), "inductor may draw other random numbers than eager mode"
    ),
    "attention": Need(
        ("torch:_fused_sdp_choice", "torch._C:_set_deterministic_algorithms"),
        "an attention kernel that determinism replaced is not named",
    ),
    "cudnn flag": Need(
        ("torch._C:_get_cudnn_allow_tf32",), "a program that mixes torch's older and newer TF32 flags may raise"
    ),
    "foreach": Need(
        ("torch:_foreach_norm", "torch:_foreach_copy_", "torch:_foreach_sub_"), "watching a GPU's step is slower"
    ),
    "quick start": Need(
        (
            "torch._C:_set_deterministic_algorithms",
            f"{_FRAMES}:set_code_exec_strategy",
            f"{_FRAMES}:_FrameAction.SKIP",
            f"{_FRAMES}:_FrameExecStrategy",
        ),
        "each run starts seconds later",
    ),
}


@functools.cache
def find_missing(need: str) -> str | None:
    """The first of its names that this torch lacks."""
    for name in NEEDS[need].names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return name.replace(":", ".")
    return None


def explain_missing(need: str) -> str | None:
    return f"this torch has no {name}" if (name := find_missing(need)) else None


def list_lost_features() -> list[str]:
    """For `convcheck doctor`."""
    return [f"{name} is gone, so {need.cost}" for key, need in NEEDS.items() if (name := find_missing(key))]
