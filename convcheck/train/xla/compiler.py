"""Turns the graph that Dynamo captures into forward and backward ATen graphs whose operators all have lowerings."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from convcheck.trace.calls import note
from convcheck.train.xla.executable import Executable
from convcheck.train.xla.lowerings import LOWERINGS, Lowering
from convcheck.train.xla.runtime import NotLowered
from convcheck.train.xla.strides import DECOMPOSITIONS

aten = torch.ops.aten

# Core ATen keeps these operators whole, but torch has decompositions for them.
_ALSO_DECOMPOSED = [
    aten._log_softmax,
    aten._softmax,
    aten.cudnn_batch_norm,
    aten.cudnn_batch_norm_backward,
    aten.gelu,
    aten.hardtanh,
    aten.leaky_relu,
    aten.native_group_norm,
    aten.native_group_norm_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
]

_graphs_compiled = itertools.count(1)


class Backend:
    """What torch.compile calls with each graph that it captures."""

    def __init__(self, device: torch.device, jax_device: Any, overrides: Mapping[Any, Lowering]) -> None:
        for op in overrides:
            if not isinstance(op, torch._ops.OpOverload):
                raise TypeError(f"A lowering's key must be an overload, such as aten.relu.default; got {op!r}.")
        self.__name__ = "xla"  # for Dynamo's messages
        self._device = device
        self._jax_device = jax_device
        self._lowerings = {**LOWERINGS, **overrides}
        known = dict(core_aten_decompositions().items()) | get_decompositions(_ALSO_DECOMPOSED) | DECOMPOSITIONS
        self._decompositions: dict[Any, Any] = {op: rule for op, rule in known.items() if op not in self._lowerings}
        # Either of these would let Dynamo carry on in eager mode with only a warning.
        torch._dynamo.config.suppress_errors = False
        torch._dynamo.config.fail_on_recompile_limit_hit = True

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        to_aten = aot_autograd(
            fw_compiler=self._compile,
            bw_compiler=self._compiler_of_backward(),
            partition_fn=self._partition,
            decompositions=self._decompositions,
            keep_inference_input_mutations=False,  # XLA returns new buffers, and AOTAutograd copies them in
        )
        # CUDA's fused attention operators have no lowering; the plain formula does.
        with sdpa_kernel(SDPBackend.MATH) if self._device.type == "cuda" else contextlib.nullcontext():
            return to_aten(module, example_inputs)

    def _compiler_of_backward(self) -> Callable[..., Executable]:
        # aot_autograd sets attributes on the backward compiler, which a bound method does not allow.
        return lambda module, example_inputs: self._compile(module, example_inputs)

    def _partition(self, joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        # The backward graph is compiled at its first use. Checking it here names every missing lowering up front.
        forward, backward = default_partition(joint, *args, **kwargs)
        self._require_lowerings(forward, backward)
        return forward, backward

    def _compile(self, module: GraphModule, example_inputs: Sequence[Any]) -> Executable:
        self._require_lowerings(module)
        executable = Executable(module, self._lowerings, self._device, self._jax_device)
        note(xla_platform=self._device.type, xla_graphs=next(_graphs_compiled))
        return executable

    def _require_lowerings(self, *modules: GraphModule) -> None:
        nodes = [node for module in modules for node in module.graph.nodes]
        if any(isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat) for node in nodes):
            raise NotLowered("XLA needs static shapes. Pass dynamic=False, and let no shape depend on the data.")
        called = {node.target for node in nodes if node.op.startswith("call_")} - {operator.getitem}
        if missing := sorted(str(op) for op in called if op not in self._lowerings):
            raise NotLowered(f"No XLA lowering for {', '.join(missing)}.")
