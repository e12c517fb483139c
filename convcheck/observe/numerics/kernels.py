"""Intercepts every matmul, convolution and attention kernel in the process.

The interceptors have three jobs:

- They count multiply-adds by dtype, which shows the precision that the program really ran in.
- On a CPU they emulate tensor cores, by accumulating half-precision operands in fp32.
- In a twin they add rounding noise to operands and results.

The replacements from `draws.py` and `attention.py` are registered here too.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from convcheck.observe import private
from convcheck.observe.dispatch import (
    Interceptor,
    NextKernel,
    intercept_above_autograd,
    intercept_below_autograd,
    new_library,
)
from convcheck.observe.numerics import tf32
from convcheck.observe.numerics.attention import (
    AttentionCall,
    AttentionChoice,
    enable_fp32_kernels,
    find_replaced_kernel,
    prefer_deterministic_kernel,
    same_masks_in_any_precision,
)
from convcheck.observe.numerics.determinism import strict_determinism
from convcheck.observe.numerics.draws import dtype_dependent_draws
from convcheck.observe.numerics.generators import count_rnn_dropout
from convcheck.observe.numerics.memory import without_nan_fill
from convcheck.observe.numerics.operators import Arguments, Operator, tensor_core_operators
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.tensors import HALF, dtype_name, is_dense, is_plain
from convcheck.observe.wrapping import pass_through

WorkListener = Callable[[str, float], None]
"""Receives the dtype of the operands and the number of multiply-adds."""
_SAMPLING_ROUNDINGS = 8
"""A twin's probabilities get this many times one rounding's error, since a case also rounds their logarithms."""
_SUMMED_IN_HALF_ON_A_CPU = (
    torch.ops.aten.native_layer_norm_backward.default,
    torch.ops.aten.embedding_dense_backward.default,
)
"""On a CPU these sum a weight's gradient over samples in half precision, whereas CUDA's kernels sum in fp32."""
_ONEDNN_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_MIN_ONEDNN_ELEMENTS = 2**18
"""A smaller matrix is cheap to widen, and torch may not pass it to oneDNN."""


class _ThreadState(threading.local):
    in_kernel = False
    attention: AttentionCall | None = None
    emulated: str | None = None


_THREAD = _ThreadState()


@contextmanager
def count_work_as(dtype: str | None) -> Iterator[None]:
    """Count the matmuls within the block as `dtype`, for operands that were widened from that dtype."""
    _THREAD.emulated = dtype
    try:
        yield
    finally:
        _THREAD.emulated = None


class Kernels:
    """Installs the interceptors, which stay registered for as long as this object is alive."""

    def __init__(self, native_half: bool, twin: Twin | None, forbid_tf32: bool, deterministic: bool = True) -> None:
        self.on_work: WorkListener | None = None
        self.on_attention: Callable[[AttentionChoice], None] | None = None
        self.overrode_tf32 = False
        self.ran_rnn_in_fp16 = False
        self.adds_fp32_attention = False
        """Whether attention may use kernels that the program disabled, as a program that is forced into fp32 needs."""
        self.twin = twin
        self._native_half = native_half
        self._forbid_tf32 = forbid_tf32
        self._deterministic = deterministic
        self._replaced: dict[object, str | None] = {}
        self._library = new_library()
        if private.find_missing("kernels"):
            return
        for overload, plain, operator in tensor_core_operators():
            interceptor = self._tensor_core(overload, plain, operator)
            if operator.kernel and deterministic:
                interceptor = strict_determinism()(interceptor)
            self._intercept(overload, interceptor)
        if hasattr(torch.ops.aten, "_safe_softmax"):
            self._intercept(torch.ops.aten._safe_softmax.default, self._math_attention)
        self._intercept_attention("CUDA")
        for overload, draw in dtype_dependent_draws():
            self._intercept(overload, draw)
        for overload in () if native_half else _SUMMED_IN_HALF_ON_A_CPU:
            self._intercept(overload, _sum_gradients_in_fp32)
        if not native_half:
            intercept_above_autograd(self._library, torch.ops.aten.dropout.default, _dropout_scaled_in_fp32, ["CPU"])
        if twin:
            self._intercept(torch.ops.aten.sum.dim_IntList, functools.partial(_sum_rounded_terms, twin))
            self._intercept(torch.ops.aten.multinomial.default, functools.partial(_sample_from_rounded, twin))
            linear = functools.partial(_linear_with_rounded_bias, twin)
            intercept_above_autograd(self._library, torch.ops.aten.linear.default, linear)

    def _intercept(self, overload: Any, interceptor: Interceptor) -> None:
        def intercept_outermost(kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
            if _THREAD.in_kernel:  # one kernel may call another for the same work, as mv calls addmv_
                return kernel(*args, **kwargs)
            _THREAD.in_kernel = True
            try:
                return interceptor(kernel, *args, **kwargs)
            finally:
                _THREAD.in_kernel = False

        intercept_below_autograd(self._library, overload, intercept_outermost)

    def _intercept_attention(self, device: str) -> None:
        """Intercept attention above autograd, where torch chooses the kernel and torch.compile traces that choice."""

        def attend(choose_and_run: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
            _THREAD.attention = AttentionCall(*args, **kwargs)
            try:
                with (
                    enable_fp32_kernels() if self.adds_fp32_attention else nullcontext(),
                    same_masks_in_any_precision(_THREAD.attention),
                ):
                    run = functools.partial(choose_and_run, *args, **kwargs)
                    return prefer_deterministic_kernel(run) if self._deterministic else run()
            finally:
                _THREAD.attention = None

        intercept_above_autograd(self._library, torch.ops.aten.scaled_dot_product_attention.default, attend, [device])

    def _math_attention(self, softmax: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
        """Recognise torch's unfused attention by its softmax operator, which nothing else uses."""
        if not args[0].is_meta:
            self._report_attention("math", _THREAD.attention)
        return softmax(*args, **kwargs)

    def _tensor_core(self, overload: Any, plain: Any, operator: Operator) -> Interceptor:
        """Return the interceptor for one overload. `plain` is its out-of-place form, which may be the same."""
        is_cudnn_rnn = overload.__name__.startswith("_cudnn_rnn.")
        added = [plain._schema.arguments[at].name for at in operator.added]

        def run(kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
            operands = [x for at in operator.operands for x in _list_tensors(args[at])]
            lead = operands[0]
            if not lead.is_floating_point() or not all(map(is_dense, operands)):
                return kernel(*args, **kwargs)
            if self._forbid_tf32 and tf32.coarse_fp32_allowed():
                tf32.set_tf32(False)
                self.overrode_tf32 = True
            if is_cudnn_rnn and args[11] and args[12]:  # the `dropout` and `train` arguments
                count_rnn_dropout()
            if is_cudnn_rnn and lead.dtype == torch.float16:
                self.ran_rnn_in_fp16 = True

            # Operands of mixed dtypes go to torch untouched, so that the program gets the error it would get anyway.
            widened = lead.is_cpu and lead.dtype in HALF and not self._native_half
            widened = widened and all(x.dtype == lead.dtype for x in operands)
            widened = widened and not _cpu_sums_in_fp32(overload, operands)
            twin = self.twin if self.twin and self.twin.rounds_matmul(operands) else None
            fp8 = twin.in_fp8(operands) if twin else None
            if widened or twin:
                compute: Callable[..., Any] = kernel.for_overload(plain)
                if widened:
                    compute = functools.partial(_run_accumulating_in_fp32, compute, operator, lead.dtype)
                if twin:
                    compute = functools.partial(_run_with_twin_rounding, compute, operator, added, twin, fp8)
                result = compute(*args, **{name: value for name, value in kwargs.items() if name != "out"})
                if overload is not plain:
                    target = kwargs["out"].resize_(result.shape) if "out" in kwargs else args[0]
                    result = target.copy_(result)
            else:
                result = kernel(*args, **kwargs)
            self._report_work(overload, operator, args, lead, result, fp8[0] if fp8 else _THREAD.emulated)
            return result

        return run

    def _report_work(
        self, overload: Any, operator: Operator, args: Arguments, lead: torch.Tensor, result: Any, emulated: str | None
    ) -> None:
        if self.on_work:
            as_tf32 = lead.dtype == torch.float32 and tf32.runs_as_tf32(lead.device, operator.family)
            self.on_work(
                emulated or ("tf32" if as_tf32 else dtype_name(lead.dtype)), operator.multiply_adds(args, result)
            )
        if operator.kernel and len(operator.results) == 1:  # a forward
            chosen_by_torch = overload.__name__.startswith("_scaled_dot_product")
            self._report_attention(operator.kernel, AttentionCall.of_kernel(overload, args), chosen_by_torch)

    def _report_attention(self, kernel: str, call: AttentionCall | None, chosen_by_torch: bool = True) -> None:
        if not self.on_attention:
            return
        if call is None or not call.query.is_cuda:
            self.on_attention(AttentionChoice(kernel, None, drew_dropout=False))
            return
        kind = (kernel, call.query.dtype, call.query.shape[-1], call.attn_mask is None, bool(call.dropout_p))
        if chosen_by_torch and kind not in self._replaced:
            self._replaced[kind] = find_replaced_kernel(kernel, call)
        self.on_attention(AttentionChoice(kernel, self._replaced.get(kind), drew_dropout=bool(call.dropout_p)))


def _list_tensors(value: Any) -> list[torch.Tensor]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _map_operand(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_map_operand(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _cpu_sums_in_fp32(overload: Any, operands: list[torch.Tensor]) -> bool:
    """Whether oneDNN will use the CPU's bf16 instructions. They sum in fp32, and are four times as fast as widening."""
    if operands[0].dtype != torch.bfloat16 or overload not in _ONEDNN_MATMULS:
        return False
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    uses_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(has_instructions and uses_onednn and operands[1].numel() >= _MIN_ONEDNN_ELEMENTS)


def _run_accumulating_in_fp32(
    compute: Callable[..., Any], operator: Operator, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    """Compute as tensor cores do, with half-precision operands, fp32 sums and one rounding of the result."""

    def widen(value: Any) -> Any:
        if value is dtype:  # a grouped matmul requires its `out_dtype` to equal the dtype of its operands
            return torch.float32
        return _map_operand(value, lambda x: x.float() if x.dtype == dtype else x)

    with without_nan_fill():
        result = compute(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
        return _narrow_results(result, operator, lambda x: x.to(dtype))


def _sum_gradients_in_fp32(kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
    floats = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
    dtype = floats[0].dtype
    if dtype not in HALF or not all(x.is_cpu and is_dense(x) for x in floats):
        return kernel(*args, **kwargs)
    with without_nan_fill():
        inputs = [_map_operand(x, lambda x: x.float() if x.dtype == dtype else x) for x in args]
        result = kernel(*inputs, **kwargs)
        if not isinstance(result, tuple):
            return result.to(dtype)
        # Under autocast, LayerNorm's weight and bias, which are its last tensor arguments, stay in fp32.
        return _map_operand(result[0], lambda x: x.to(dtype)), *_map_operand(
            list(result[1:]), lambda x: x.to(floats[-1].dtype)
        )


def _dropout_scaled_in_fp32(dropout: NextKernel, x: torch.Tensor, p: float, train: bool) -> Any:
    """Scale in fp32, as CUDA does. A CPU rounds 1 / (1 - p) to half precision, which biases every activation."""
    if train and 0 < p < 1 and x.is_cpu and x.dtype in HALF and is_plain(x):
        return pass_through(dropout(pass_through(x.float), p, train).to, x.dtype)
    return dropout(x, p, train)


def _run_with_twin_rounding(
    compute: Callable[..., Any],
    operator: Operator,
    added: list[str],
    twin: Twin,
    fp8: list[str] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Round inputs and results. `added` names the arguments in `Operator.added`, which may be passed by keyword."""
    dtypes = iter(fp8 or ())
    inputs = [
        _map_operand(x, lambda x: twin.round_operand(x, next(dtypes, None))) if at in operator.operands else x
        for at, x in enumerate(args)
    ]

    def round_added(tensor: torch.Tensor) -> torch.Tensor:
        return twin.round_added(tensor, operator.result_size(args) if operator.result_size else None)

    inputs = [_map_operand(x, round_added) if at in operator.added else x for at, x in enumerate(inputs)]
    options = {name: _map_operand(x, round_added) if name in added else x for name, x in kwargs.items()}
    return _narrow_results(compute(*inputs, **options), operator, twin.round)


def _sum_rounded_terms(twin: Twin, kernel: NextKernel, terms: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Round the terms of a sum in backward. A bias's gradient sums output gradients, which half precision rounds.

    For a bias before BatchNorm the exact sum is zero, so that rounding error is its whole gradient.
    """
    if torch._C._current_graph_task_id() != -1 and terms.layout == torch.strided and not terms.is_meta:
        terms = twin.round(terms)
    return kernel(terms, *args, **kwargs)


def _sample_from_rounded(twin: Twin, kernel: NextKernel, weights: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Round the probabilities that a training forward samples from. In half precision, that changes a few samples.

    Probabilities with no gradient may be constants from which the program draws its data, so they stay exact.
    """
    if weights.requires_grad:
        exact = weights.float()
        weights = exact.lerp(twin.round(exact), _SAMPLING_ROUNDINGS).to(weights.dtype)
    return kernel(weights, *args, **kwargs)


def _linear_with_rounded_bias(
    twin: Twin, linear: Callable[..., Any], x: torch.Tensor, weight: torch.Tensor, bias: Any = None
) -> Any:
    """Round the bias of a non-contiguous batch here, because torch then adds it outside the intercepted matmul."""
    is_simple = type(x) is torch.Tensor and type(bias) in (torch.Tensor, torch.nn.Parameter) and is_dense(x)
    if is_simple and x.ndim != 2 and not (x.ndim == 3 and x.is_contiguous()) and twin.rounds_matmul([x, weight]):
        bias = bias + (twin.round_added(bias.detach(), x.shape[:-1].numel() * len(weight)) - bias.detach())
    return linear(x, weight, bias)


def _narrow_results(result: Any, operator: Operator, narrow: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(_map_operand(x, narrow) if at in operator.results else x for at, x in enumerate(result))
    return _map_operand(result, narrow)
