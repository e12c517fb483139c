"""Stands in front of every matmul, convolution and attention kernel in the process.

The stand-ins are registered with torch's dispatcher just above the devices' own kernels. Unlike a dispatch mode,
that costs other operators nothing, holds in every thread, and is invisible to torch.compile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from convcheck.numerics import tf32
from convcheck.numerics.memory import overwritten_at_once
from convcheck.numerics.operators import Arguments, Operator, tensor_core_operators
from convcheck.numerics.twins import Twin
from convcheck.numerics.uncompiled import uncompiled

HALF = (torch.float16, torch.bfloat16)
WorkListener = Callable[[str, float, list[torch.Tensor]], None]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Kernels:
    def __init__(self, native_half: bool, twin: Twin | None, forbid_tf32: bool) -> None:
        self.on_work: WorkListener | None = None
        self.overrode_tf32 = False
        self._native_half = native_half
        self.twin = twin
        self._forbid_tf32 = forbid_tf32
        self._library = torch.library.Library("aten", "IMPL")  # the registrations last as long as this object
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for overload, operator in tensor_core_operators():
            self._library.impl(overload, self._stand_in(overload, operator), "BackendSelect", with_keyset=True)
        if twin:
            self._library.impl("sum.dim_IntList", self._noisy_sum(twin), "BackendSelect", with_keyset=True)

    def _noisy_sum(self, twin: Twin) -> Callable[..., Any]:
        """A linear layer's bias gets the sum of its output's gradient, which half precision has rounded.

        Before BatchNorm the true sum is zero, so that rounding is all that the bias is trained on.
        """

        @uncompiled
        def kernel(keys: Any, terms: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch._C._current_graph_task_id() != -1 and terms.layout == torch.strided and not terms.is_meta:
                terms = twin.round(terms)
            return torch.ops.aten.sum.dim_IntList.redispatch(keys & self._below, terms, *args, **kwargs)

        return kernel

    def _stand_in(self, overload: Any, operator: Operator) -> Callable[..., Any]:
        @uncompiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            keys = keys & self._below
            operands = [args[at] for at in operator.operands if args[at] is not None]
            lead = operands[0]
            if lead.is_meta or not lead.is_floating_point() or any(x.layout != torch.strided for x in operands):
                return overload.redispatch(keys, *args, **kwargs)
            if self._forbid_tf32 and tf32.coarse_fp32_allowed():
                tf32.set_tf32(False)
                self.overrode_tf32 = True

            def below(*inputs: Any, **options: Any) -> Any:
                target = overload if "out" in options else overload.overloadpacket.default
                return target.redispatch(keys, *inputs, **options)

            # Operands of mixed dtypes go to torch untouched, so that the program gets the error it would get anyway.
            run: Callable[..., Any] = below
            uniform = all(x.dtype == lead.dtype for x in operands)
            if uniform and lead.dtype in HALF and lead.is_cpu and not self._native_half:
                run = functools.partial(_accumulated_in_fp32, run, operator, lead.dtype)
            result = _rounded(run, operator, args, kwargs, self.twin) if self.twin else run(*args, **kwargs)
            self._report(operator, args, operands, result)
            return result

        return kernel

    def _report(self, operator: Operator, args: Arguments, operands: list[torch.Tensor], result: Any) -> None:
        first = next((x for x in result if x is not None), None) if isinstance(result, tuple) else result
        if self.on_work and first is not None:
            lead = operands[0]
            as_tf32 = lead.dtype == torch.float32 and tf32.runs_as_tf32(lead.device, operator.family)
            self.on_work("tf32" if as_tf32 else dtype_name(lead.dtype), operator.multiply_adds(args, first), operands)


def _accumulated_in_fp32(
    run: Callable[..., Any], operator: Operator, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    """What tensor cores do: half operands, fp32 sums, one rounding of the result."""

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    with overwritten_at_once():
        inputs, options = list(map(widen, args)), {name: widen(x) for name, x in kwargs.items() if name != "out"}
    result = run(*inputs, **options)
    with overwritten_at_once():
        return _finish(result, operator, kwargs.get("out"), lambda x: x.to(dtype))


def _rounded(run: Callable[..., Any], operator: Operator, args: Arguments, kwargs: dict[str, Any], twin: Twin) -> Any:
    inputs = [twin.round(x) if at in operator.operands and x is not None else x for at, x in enumerate(args)]
    result = run(*inputs, **{name: value for name, value in kwargs.items() if name != "out"})
    return _finish(result, operator, kwargs.get("out"), twin.round)


def _finish(result: Any, operator: Operator, out: Any, narrow: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(narrow(x) if at in operator.results and x is not None else x for at, x in enumerate(result))
    return narrow(result) if out is None else out.resize_(result.shape).copy_(narrow(result))
