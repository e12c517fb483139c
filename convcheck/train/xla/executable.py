"""Compiles one ATen graph with XLA, and calls it with torch tensors."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from convcheck.observe.numerics.operators import find_operator
from convcheck.trace.calls import log_compute
from convcheck.train.xla.lowerings import Lowering
from convcheck.train.xla.lowerings.dtypes import jax_dtype
from convcheck.train.xla.runtime import compiler_options
from convcheck.train.xla.strides import inverse, memory_order


class Executable:
    """A compiled graph.

    XLA's arrays have no strides, but AOTAutograd relies on the strides that it traced. So tensors are passed with their
    dimensions in memory order, which needs no copy, and a result that is a view is rebuilt in torch from its base.
    """

    def __init__(
        self, module: GraphModule, lowerings: Mapping[Any, Lowering], device: torch.device, jax_device: Any
    ) -> None:
        # Asks AOTAutograd for the arguments as one list. Its wrappers copy only the instance's attributes.
        self._boxed_call = True
        graph = module.graph
        self._nodes = list(graph.nodes)
        self._lowerings = lowerings
        self._device = device
        self._work = _count_multiply_adds(graph)
        self._arguments = graph.find_nodes(op="placeholder")
        self._constants = {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        self._results: Any = graph.output_node().args[0]

        bases = dict.fromkeys(_base(node) for node in graph.output_node().all_input_nodes)
        self._outputs = {node: memory_order(_traced(node).stride()) for node in bases if node.op == "call_function"}
        self._inputs = {
            node: memory_order(_traced(node).stride())
            for node in (*self._arguments, *self._constants)
            if any(user.op != "output" for user in node.users)
        }

        here = jax.sharding.SingleDeviceSharding(jax_device)
        shapes = [
            jax.ShapeDtypeStruct([_traced(node).shape[d] for d in order], jax_dtype(_traced(node).dtype), sharding=here)
            for node, order in self._inputs.items()
        ]
        with unset_fake_temporarily(), jax.default_device(jax_device):
            self._compiled = jax.jit(self._interpret).lower(*shapes).compile(compiler_options(device))

    def __call__(self, arguments: list[torch.Tensor]) -> Any:
        tensors: dict[Node, Any] = dict(zip(self._arguments, arguments, strict=True)) | self._constants
        arguments.clear()
        inputs = [tensors[n].detach().to(self._device).permute(order).contiguous() for n, order in self._inputs.items()]
        # XLA reads torch's own memory, so it must finish before the optimizer can write to that memory.
        arrays = jax.block_until_ready(self._compiled(*map(jax.dlpack.from_dlpack, inputs)))

        addresses = {tensor.data_ptr() for tensor in inputs}
        for node, array in zip(self._outputs, arrays, strict=True):
            tensor = torch.from_dlpack(array)
            # Autograd keeps gradients and adds to them in place, so each needs memory of its own.
            if tensor.data_ptr() in addresses:
                tensor = tensor.clone()
            addresses.add(tensor.data_ptr())
            traced = _traced(node)
            # Detached, because autograd restricts writing to a view made inside one of its functions.
            tensors[node] = tensor.to(traced.device).as_strided(traced.shape, traced.stride()).detach()

        for dtype, count in self._work.items():
            log_compute(dtype, count)
        return list(map_arg(self._results, lambda node: _rebuild_view(node, tensors)))

    def _interpret(self, *arrays: jax.Array) -> list[jax.Array]:
        values: dict[Node, Any] = {
            node: array.transpose(inverse(order))
            for (node, order), array in zip(self._inputs.items(), arrays, strict=True)
        }
        for node in self._nodes:
            if node.op != "call_function":
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is operator.getitem:
                values[node] = operator.getitem(*args)
            else:
                result = self._lowerings[node.target](*args, **kwargs)
                values[node] = _conform(result, node.meta.get("val"), node)
        return [values[node].transpose(order) for node, order in self._outputs.items()]


def _conform(result: Any, traced: Any, node: Node) -> Any:
    """Cast a lowering's result to the dtype that torch traced. This is where half precision rounds and overflows."""
    if result is None or traced is None:
        return None
    if isinstance(traced, tuple | list):
        return [_conform(part, like, node) for part, like in zip(result, traced, strict=True)]
    if result.shape != tuple(traced.shape):
        raise ValueError(f"The lowering of {node.target} gave shape {result.shape}, not {tuple(traced.shape)}.")
    return jax.lax.convert_element_type(result, jax_dtype(traced.dtype))


def _traced(node: Node) -> torch.Tensor:
    traced: torch.Tensor = node.meta["val"]
    return traced


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _rebuild_view(node: Node, tensors: dict[Node, Any]) -> Any:
    if node not in tensors:
        assert callable(node.target)
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: _rebuild_view(source, tensors))
        tensors[node] = node.target(*args, **kwargs)
    return tensors[node]


def _count_multiply_adds(graph: Graph) -> dict[str, float]:
    """Count one execution's multiply-adds by operand dtype, since no torch hook observes what XLA computes."""
    totals: defaultdict[str, float] = defaultdict(float)
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and (matmul := find_operator(node.target)):
            args: Any = map_arg(node.args, lambda source: source.meta.get("val"))
            dtype = str(args[matmul.operands[0]].dtype).removeprefix("torch.")
            totals[dtype] += matmul.multiply_adds(args, node.meta.get("val"))
    return dict(totals)
