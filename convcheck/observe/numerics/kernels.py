"""Intercepts every matmul, convolution and attention kernel in the process, and the draws that depend on precision.

The interceptors are registered with torch's dispatcher just above the devices' own kernels. Unlike a dispatch mode,
that costs other operators nothing, holds in every thread, and is invisible to torch.compile.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convcheck.observe import private
from convcheck.observe.dispatch import autograd_keys, intercept
from convcheck.observe.numerics import tf32
from convcheck.observe.numerics.attention import Attended, Call, replaced_kernel, same_masks_in_any_precision
from convcheck.observe.numerics.draws import dtype_dependent_draws
from convcheck.observe.numerics.generators import count_rnn_dropout
from convcheck.observe.numerics.memory import without_nan_fill
from convcheck.observe.numerics.operators import Arguments, Operator, tensor_core_operators
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.tensors import HALF, dtype_name, is_dense
from convcheck.observe.wrapping import entry_point, pass_through, uncompiled

WorkListener = Callable[[str, float], None]
"""Hears the operands' dtype, and the multiply-adds."""
_SUMMED_IN_HALF_ON_A_CPU = (
    torch.ops.aten.native_layer_norm_backward.default,
    torch.ops.aten.embedding_dense_backward.default,
)
"""They add up a weight's gradient sample by sample, in the activations' dtype. CUDA's kernels sum in fp32."""


class _Thread(threading.local):
    in_kernel = False
    attention: Call | None = None
    emulated: str | None = None


_THREAD = _Thread()


@contextmanager
def count_work_as(dtype: str | None) -> Iterator[None]:
    """For a matmul whose operands have been widened from that dtype."""
    _THREAD.emulated = dtype
    try:
        yield
    finally:
        _THREAD.emulated = None


class Kernels:
    def __init__(self, native_half: bool, twin: Twin | None, forbid_tf32: bool) -> None:
        self.on_work: WorkListener | None = None
        self.on_attention: Callable[[Attended], None] | None = None
        self.overrode_tf32 = False
        self.ran_rnn_in_fp16 = False
        self.twin = twin
        self._native_half = native_half
        self._forbid_tf32 = forbid_tf32
        self._thread = _THREAD
        self._replaced: dict[object, str | None] = {}
        self._library = torch.library.Library("aten", "IMPL")  # the registrations last as long as this object
        if private.find_missing("kernels"):
            return
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for overload, plain, operator in tensor_core_operators():
            self._intercept(overload, self._tensor_core(overload, plain, operator))
        if hasattr(torch.ops.aten, "_safe_softmax"):
            self._intercept(torch.ops.aten._safe_softmax.default, self._math_attention)
        if torch.backends.cuda.is_built():
            self._intercept_attention("AutogradCUDA")
        for overload, draw in dtype_dependent_draws():
            self._intercept(overload, functools.partial(_drawn, overload, draw))
        for overload in () if native_half else _SUMMED_IN_HALF_ON_A_CPU:
            self._intercept(overload, functools.partial(_gradients_summed_in_fp32, overload))
        if twin:
            self._intercept(torch.ops.aten.sum.dim_IntList, functools.partial(self._noisy_sum, twin))
            for key in autograd_keys():
                intercept(self._library, torch.ops.aten.linear.default, key, functools.partial(_linear, twin))

    def _intercept(self, overload: Any, interceptor: Callable[..., Any]) -> None:
        below, thread = self._below, self._thread

        @uncompiled
        @entry_point
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if thread.in_kernel:  # one kernel may call another, as mv calls addmv_, and the work is the same
                return pass_through(overload.redispatch, keys & below, *args, **kwargs)
            thread.in_kernel = True
            try:
                return interceptor(keys & below, args, kwargs)
            finally:
                thread.in_kernel = False

        self._library.impl(overload, kernel, "BackendSelect", with_keyset=True)

    def _intercept_attention(self, key: str) -> None:
        """torch chooses the kernel above autograd, which is also where torch.compile traces the choice."""
        thread = self._thread

        def attend(choose_and_run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            thread.attention = Call(*args, **kwargs)
            try:
                with same_masks_in_any_precision(thread.attention):
                    return choose_and_run(*args, **kwargs)
            finally:
                thread.attention = None

        intercept(self._library, torch.ops.aten.scaled_dot_product_attention.default, key, attend)

    def _noisy_sum(self, twin: Twin, keys: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """A linear layer's bias gets the sum of its output's gradient, which half precision has rounded.

        Before BatchNorm the true sum is zero, so that rounding is all that the bias is trained on.
        """
        terms = args[0]
        if torch._C._current_graph_task_id() != -1 and terms.layout == torch.strided and not terms.is_meta:
            terms = twin.round(terms)
        return pass_through(torch.ops.aten.sum.dim_IntList.redispatch, keys, terms, *args[1:], **kwargs)

    def _math_attention(self, keys: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """torch's unfused attention is known by its softmax, which nothing else uses."""
        if not args[0].is_meta:
            self._attended("math", self._thread.attention)
        return pass_through(torch.ops.aten._safe_softmax.default.redispatch, keys, *args, **kwargs)

    def _tensor_core(self, overload: Any, plain: Any, operator: Operator) -> Callable[..., Any]:
        is_cudnn_rnn = overload.__name__.startswith("_cudnn_rnn.")
        added = [plain._schema.arguments[at].name for at in operator.added]

        def run(keys: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
            operands = [x for at in operator.operands for x in _tensors(args[at])]
            lead = operands[0]
            if not lead.is_floating_point() or not all(map(is_dense, operands)):
                return pass_through(overload.redispatch, keys, *args, **kwargs)
            if self._forbid_tf32 and tf32.coarse_fp32_allowed():
                tf32.set_tf32(False)
                self.overrode_tf32 = True
            if is_cudnn_rnn and args[11] and args[12]:  # it has dropout, and trains
                count_rnn_dropout()
            if is_cudnn_rnn and lead.dtype == torch.float16:
                self.ran_rnn_in_fp16 = True

            # Operands of mixed dtypes go to torch untouched, so that the program gets the error it would get anyway.
            widened = lead.is_cpu and lead.dtype in HALF and not self._native_half
            widened = widened and all(x.dtype == lead.dtype for x in operands)
            fp8 = self.twin.in_fp8(operands) if self.twin else None
            if widened or self.twin:
                compute = functools.partial(pass_through, plain.redispatch, keys)
                if widened:
                    compute = functools.partial(_accumulated_in_fp32, compute, operator, lead.dtype)
                if self.twin:
                    compute = functools.partial(_rounded, compute, operator, added, self.twin, fp8)
                result = compute(*args, **{name: value for name, value in kwargs.items() if name != "out"})
                if overload is not plain:
                    target = kwargs["out"].resize_(result.shape) if "out" in kwargs else args[0]
                    result = target.copy_(result)
            else:
                result = pass_through(overload.redispatch, keys, *args, **kwargs)
            self._report(overload, operator, args, lead, result, fp8[0] if fp8 else self._thread.emulated)
            return result

        return run

    def _report(
        self, overload: Any, operator: Operator, args: Arguments, lead: torch.Tensor, result: Any, emulated: str | None
    ) -> None:
        if self.on_work:
            as_tf32 = lead.dtype == torch.float32 and tf32.runs_as_tf32(lead.device, operator.family)
            self.on_work(
                emulated or ("tf32" if as_tf32 else dtype_name(lead.dtype)), operator.multiply_adds(args, result)
            )
        if operator.kernel and len(operator.results) == 1:  # a forward
            chosen_by_torch = overload.__name__.startswith("_scaled_dot_product")
            self._attended(operator.kernel, Call.of_kernel(overload, args), chosen_by_torch)

    def _attended(self, kernel: str, call: Call | None, chosen_by_torch: bool = True) -> None:
        if not self.on_attention:
            return
        if call is None or not call.query.is_cuda:
            self.on_attention(Attended(kernel, None, drew=False))
            return
        kind = (kernel, call.query.dtype, call.query.shape[-1], call.attn_mask is None, bool(call.dropout_p))
        if chosen_by_torch and kind not in self._replaced:
            self._replaced[kind] = replaced_kernel(kernel, call)
        self.on_attention(Attended(kernel, self._replaced.get(kind), drew=bool(call.dropout_p)))


def _drawn(overload: Any, draw: Callable[..., Any], keys: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return draw(functools.partial(pass_through, overload.redispatch, keys), *args, **kwargs)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _each(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_each(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _accumulated_in_fp32(
    compute: Callable[..., Any], operator: Operator, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    """What tensor cores do: half operands, fp32 sums, one rounding of the result."""

    def widen(value: Any) -> Any:
        if value is dtype:  # the result's, which a grouped matmul wants equal to the operands'
            return torch.float32
        return _each(value, lambda x: x.float() if x.dtype == dtype else x)

    with without_nan_fill():
        inputs, options = list(map(widen, args)), {name: widen(x) for name, x in kwargs.items()}
    result = compute(*inputs, **options)
    with without_nan_fill():
        return _narrowed(result, operator, lambda x: x.to(dtype))


def _gradients_summed_in_fp32(overload: Any, keys: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    floats = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
    dtype = floats[0].dtype
    if dtype not in HALF or not all(x.is_cpu and is_dense(x) for x in floats):
        return pass_through(overload.redispatch, keys, *args, **kwargs)
    with without_nan_fill():
        inputs = [_each(x, lambda x: x.float() if x.dtype == dtype else x) for x in args]
    result = pass_through(overload.redispatch, keys, *inputs, **kwargs)
    with without_nan_fill():
        if not isinstance(result, tuple):
            return result.to(dtype)
        # Under autocast a norm's weights, which are its last arguments, stay in fp32.
        return _each(result[0], lambda x: x.to(dtype)), *_each(list(result[1:]), lambda x: x.to(floats[-1].dtype))


def _rounded(
    compute: Callable[..., Any],
    operator: Operator,
    added: list[str],
    twin: Twin,
    fp8: list[str] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`added` names the operator's added arguments, since some come only by keyword."""
    dtypes = iter(fp8 or ())
    inputs = [
        _each(x, lambda x: twin.round_operand(x, next(dtypes, None))) if at in operator.operands else x
        for at, x in enumerate(args)
    ]
    inputs = [_each(x, twin.round_added) if at in operator.added else x for at, x in enumerate(inputs)]
    options = {name: _each(x, twin.round_added) if name in added else x for name, x in kwargs.items()}
    return _narrowed(compute(*inputs, **options), operator, twin.round)


def _linear(twin: Twin, linear: Callable[..., Any], x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    """Given a transposed batch of sequences, torch adds the bias after the matmul, where no tensor core sees it."""
    is_plain = type(x) is torch.Tensor and type(bias) in (torch.Tensor, torch.nn.Parameter) and is_dense(x)
    if is_plain and x.ndim != 2 and not (x.ndim == 3 and x.is_contiguous()):
        bias = bias + (twin.round_added(bias.detach()) - bias.detach())
    return linear(x, weight, bias)


def _narrowed(result: Any, operator: Operator, narrow: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(_each(x, narrow) if at in operator.results else x for at, x in enumerate(result))
    return _each(result, narrow)
