"""Lists the private torch names that the observer uses, by the feature that needs them.

A torch release may remove any of them. Code calls `find_missing` before it uses one, so a missing name disables only
that feature, and `convcheck doctor` reports it. A probe is checked automatically if its `name` is a key of `NEEDS`. An
attribute that is read by `getattr` with a default needs no entry.
"""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    names: tuple[str, ...]
    """Each name has the form `module:attribute.path`. A class followed by `()` means an instance of that class."""
    cost: str
    """What the user loses if one of the names is missing."""


_MODES = "torch.utils._python_dispatch"
_FRAMES = "torch._C._dynamo.eval_frame"
_SCHEMA = "torch:ops.aten.mm.default._schema"
_KERNELS = ("torch._C:_dispatch_keyset_full_after", "torch._C:DispatchKey.BackendSelect", _SCHEMA)
_NODE_NUMBERS = ("torch.autograd:_get_sequence_nr", "torch._C:_FunctionBase._sequence_nr")
_NODE_INPUTS = "torch._C:_FunctionBase._input_metadata"
_NODES = ("torch._C:_current_autograd_node", *_NODE_NUMBERS)
_DISPATCH_MODE = (
    f"{_MODES}:TorchDispatchMode",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_get_dispatch_mode",
    "torch._C:_TorchDispatchModeKey.FAKE",
    "torch:ops.aten.mm.default._op_dk",
    _SCHEMA,
    *_NODES,
)

NEEDS = {
    "observer": Need(
        tuple(f"torch.nn:Module().{x}" for x in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")),
        "no program can be checked",
    ),
    "kernels": Need(_KERNELS, "precision and underflow are not checked, and no baseline can be recorded"),
    "twins": Need(
        ("torch._C:_current_graph_task_id", *_NODES, "torch:Tensor._base", "torch:Tensor._version"),
        "no baseline can be recorded",
    ),
    "manual updates": Need(
        (*_KERNELS, "torch._C:_dispatch_has_kernel"), "a program with no optimizer cannot be judged"
    ),
    "held-out loss": Need((_SCHEMA,), "the held-out loss is checked only if the program logs it"),
    "forced autocast": Need(
        (*_KERNELS, "torch._C:DispatchKey.AutocastCPU", "torch._C:_dispatch_get_registrations_for_dispatch_key"),
        "mixed precision cannot be forced on an fp32 program",
    ),
    "forced scaling": Need(("torch:Tensor._backward_hooks",), "fp16 cannot be forced on an fp32 program"),
    "kept places": Need(
        ("torch.utils.checkpoint:_CheckpointFrame", "torch:Tensor._version", _SCHEMA), "no place can be kept in fp32"
    ),
    "modules": Need((f"{_MODES}:_disable_current_modes",), "modules are not compared with their fp32 copies"),
    "origin": Need(_DISPATCH_MODE, "the operator that made an inf or NaN is not named"),
    "flow": Need(_DISPATCH_MODE, "the first divergence from the reference gets no module or line"),
    "shadow": Need(
        (
            *_DISPATCH_MODE,
            f"{_MODES}:_get_current_dispatch_mode_stack",
            f"{_MODES}:_disable_current_modes",
            "torch:Tensor._base",
        ),
        "low-precision results are not compared with their fp32 values",
    ),
    "headroom": Need(
        ("torch:Tensor._backward_hooks", "torch._C:_FunctionBase._raw_saved_tensors", _NODE_INPUTS),
        "gradient underflow and safe loss scales are not measured",
    ),
    "uncleared gradients": Need(("torch:Tensor._version",), "a missing zero_grad is not detected"),
    "double softmax": Need((*_NODE_NUMBERS, _NODE_INPUTS), "a softmax before the loss is not detected"),
    "graphs": Need(("torch._dynamo.utils:counters",), "whether torch.compile compiled a graph is not checked"),
    "inductor": Need(
        ("torch._inductor.config:fallback_random",), "inductor may draw different random numbers than eager mode"
    ),
    "attention": Need(
        ("torch:_fused_sdp_choice", "torch._C:_set_deterministic_algorithms"),
        "an attention kernel that deterministic mode replaced is not named",
    ),
    "cudnn flag": Need(
        ("torch._C:_get_cudnn_allow_tf32",), "a program that mixes torch's older and newer TF32 flags may raise"
    ),
    "layer classes": Need(
        ("torch.nn.modules.dropout:_DropoutNd", "torch.nn.modules.batchnorm:_NormBase"),
        "Dropout or BatchNorm in the wrong mode is found only if a signal leaves its band",
    ),
    "work shares": Need(
        ("torch._C:_is_fwd_grad_enabled", "torch._C:_current_autograd_node"),
        "the precision of a program with custom autograd functions or solvers may be misjudged",
    ),
    "transforms": Need(
        ("torch._C:_are_functorch_transforms_active", "torch._C:_DisableFuncTorch"),
        "a program that calls its model under torch.func may not be judged",
    ),
    "zero tensors": Need(("torch:Tensor._is_zerotensor",), "probes may fail on a program that uses forward-mode AD"),
    "dtensor": Need(("torch.distributed.tensor:DTensor._local_tensor",), "observing a sharded model is slower"),
    "foreach": Need(
        ("torch:_foreach_norm", "torch:_foreach_copy_", "torch:_foreach_sub_"), "observing a step on a GPU is slower"
    ),
    "watch": Need(
        (
            *_DISPATCH_MODE,
            *(f"torch._C:_dispatch_{x}" for x in ("key_parse", "keyset_full", "keyset_full_after")),
            "torch._C:_dispatch_get_all_op_names",
            "torch._library.utils:lookup_op",
            *(f"torch._C:_dispatch_tls_{x}" for x in ("local_include_set", "local_exclude_set")),
            "torch._C:_dispatch_tls_set_dispatch_key_included",
            *(f"torch._C:_{x}DispatchKeyGuard" for x in ("Exclude", "SetExclude", "Force")),
            "torch._ops:_compute_keyset",
            "torch.nn.modules.module:_global_forward_hooks_with_kwargs",
            f"{_FRAMES}:set_code_exec_strategy",
        ),
        "`convcheck watch` runs a job without sampling it",
    ),
    "watch compiled code": Need(
        (
            "torch._dynamo.eval_frame:_TorchDynamoContext",
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        ),
        "`convcheck watch` runs a job without sampling it",
    ),
    "quick start": Need(
        (
            "torch._C:_set_deterministic_algorithms",
            f"{_FRAMES}:set_code_exec_strategy",
            f"{_FRAMES}:_FrameAction.SKIP",
            f"{_FRAMES}:_FrameExecStrategy",
        ),
        "each run starts a few seconds later",
    ),
}


@functools.cache
def find_missing(feature: str) -> str | None:
    """Return the first name that the feature needs and this torch lacks."""
    return next((name.replace(":", ".") for name in NEEDS[feature].names if not _exists(name)), None)


def explain_missing(feature: str) -> str | None:
    return f"this torch has no {name}" if (name := find_missing(feature)) else None


def list_lost_features() -> list[str]:
    """Return a sentence for each feature that this torch cannot support, for `convcheck doctor`."""
    return [f"{name} is gone, so {need.cost}" for feature, need in NEEDS.items() if (name := find_missing(feature))]


def _exists(name: str) -> bool:
    module, path = name.split(":")
    try:
        found = importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute[:-2])() if attribute.endswith("()") else getattr(found, attribute)
    except (ImportError, AttributeError):
        return False
    return True
