"""The local lane: it carries an fp32 shadow beside each value that half precision has touched.

A matmul's result is taken as it is, and masks and indices come from the real values. Errors then stay local, and the
chaos of training never enters.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import nn

from convcheck.observe.measure import norm
from convcheck.observe.numerics.operators import Operator, find_operator
from convcheck.observe.shadow.call import Call, Finish, is_float, widened
from convcheck.observe.shadow.errors import blamed, distance, roundoff
from convcheck.observe.shadow.sinks import Sinks
from convcheck.observe.shadow.sites import Sites
from convcheck.observe.shadow.store import Blame, Budget, Shadow, Store
from convcheck.observe.tensors import HALF, is_plain, leaves

Shadows = dict[int, Shadow]
"""Of a call's inputs, by their identity."""

_CHOICES = {"argmax", "argmin", "topk", "sort", "multinomial"}
_NO_ARITHMETIC = ("empty", "resize", "set_", "_amp_", "record_stream", "fake_quantize", "unique", "_fused_")
"""Fused optimizers compute in fp32 inside."""
_NOISE_PERIOD = 8191
_NOISE = 0.75
"""Roundoffs. Noise that is uniform within this has the size of a rounding's."""


class Values:
    def __init__(self, sites: Sites, budget: Budget) -> None:
        self.store, self._sites = Store(budget), sites
        self.sinks = Sinks(self.store, sites)
        self.weights: dict[int, str] = {}
        """While an optimizer steps, the names of its tensors by the identity of their storage."""

    def concerns(self, call: Call) -> bool:
        return call.has_any(HALF) or any(is_float(x) and self.store.holds(x) for x in call.inputs)

    def forget(self, tensors: list[torch.Tensor]) -> None:
        self.store.drop(*tensors)

    def before(self, call: Call) -> Finish:
        if call.operator.namespace != "aten":  # a collective or a custom kernel, which may write when it likes
            return lambda _: self.forget(call.inputs)
        if (operator := find_operator(call.operator)) and not self._is_outer_product(call):
            return self._matmul(call, operator)
        if call.name == "_local_scalar_dense":
            self.sinks.reach(call.inputs[0], "read")
        elif call.family in _CHOICES:
            self.sinks.reach(call.inputs[0], "choice", f"aten.{call.name}")
        elif self.weights:
            self._update(call)

        is_cast_of_weights = call.name == "_to_copy" and isinstance(call.inputs[0], nn.Parameter)
        if call.name == "native_dropout":
            return self._dropout(call)
        if call.is_random or is_cast_of_weights or any(word in call.name for word in _NO_ARITHMETIC):
            return lambda _: self.forget(call.written)
        shadows = {id(x): shadow for x in call.smooth_inputs if (shadow := self.store.get(x))}
        if not shadows and call.name == "_to_copy" and call.kwargs.get("dtype") == torch.float32:
            return lambda _: None  # widening is exact, and every weight's gradient passes here
        if call.is_discontinuous:
            return self._discontinuous(call, shadows)
        exact = call.again(lambda x: shadows[id(x)].exact if id(x) in shadows else widened(x))
        noisy = call.again(lambda x: shadows[id(x)].noisy if id(x) in shadows else widened(x)) if shadows else exact
        terms = self._size_of_terms(call)  # before an in-place operator overwrites one
        return lambda result: self._keep(call, shadows, call.outputs(result), exact, noisy, terms=terms)

    def _is_outer_product(self, call: Call) -> bool:
        """It sums nothing, and is a multiplication like any other. Rotary angles are often written as one."""
        return call.name in ("mm", "bmm") and call.args[0].shape[-1] == 1 and self._sites.phase != "backward"

    def _size_of_terms(self, call: Call) -> float:
        """Of a sum whose terms may rightly cancel: a reduction, or gradients that are added up. Else 0."""
        if call.name in ("sum", "mean") or (call.name in ("add", "add_") and self._sites.phase == "backward"):
            return max(float(norm(x)) for x in call.inputs)
        return 0.0

    def _keep(
        self, call: Call, shadows: Shadows, real: list[torch.Tensor], *lanes: list[torch.Tensor], terms: float = 0.0
    ) -> None:
        here = functools.cache(lambda: self._sites.here(call.name))
        for at, (output, exact, noisy) in enumerate(zip(real, *lanes, strict=True)):
            # A norm's further results are statistics for its own backward, or sums that cancel, for its parameters.
            is_side_result = at > 0 and "_norm" in call.name and not call.name.startswith("_foreach_")
            if not is_float(output) or output.shape != exact.shape or is_side_result:
                self.forget([output])
                continue
            if terms:
                share = output.numel() / call.inputs[0].numel() if call.name == "mean" else 1
                exact, noisy = _without_cancellation(terms * share, output, exact, noisy)
            if output.dtype == torch.float16 and self._sites.phase == "backward":
                exact, noisy = _within_range(output, exact, noisy)
            inputs = [shadows[id(x)] for x in call.inputs_of(at) if id(x) in shadows]
            error = distance(output, exact)
            blame = blamed(output.dtype, error, functools.partial(distance, noisy, exact), inputs, here)
            if blame or inputs:
                self.store.put(output, Shadow((exact, noisy), error, blame), self._sites.phase == "set-up")
            else:
                self.forget([output])

    def _matmul(self, call: Call, operator: Operator) -> Finish:
        for operand in leaves([call.args[at] for at in operator.operands]):
            self.sinks.reach(operand, "operand", f"aten.{call.name}")

        def finish(result: Any) -> None:
            self.forget(call.written)
            output = leaves(result)[0]
            if not is_float(output) or output.dtype not in HALF:
                return
            exact, blame = output.float(), None
            can_overflow = output.dtype == torch.float16 and self._sites.phase != "backward"
            if can_overflow and not (call.written or call.is_random) and not exact.sum().isfinite():
                exact, blame = call.again()[0], Blame(output.dtype, self._sites.here(call.name))
            noisy = _noise(output).mul_(exact)
            self.store.put(output, Shadow((exact, noisy), distance(output, exact) if blame else 0.0, blame))

        return finish

    def _update(self, call: Call) -> None:
        for at, written in enumerate(call.written):
            if is_plain(written) and (name := self.weights.get(id(written.untyped_storage()))):
                for operand in call.inputs_of(at):
                    if operand is not written:
                        self.sinks.reach(operand, "update", name)

    def _dropout(self, call: Call) -> Finish:
        x, rate, train = call.args
        shadow = self.store.get(x)

        def finish(result: Any) -> None:
            if shadow and train is not False and rate < 1:
                lanes = ([lane * result[1] / (1 - rate)] for lane in (shadow.exact, shadow.noisy))
                self._keep(call, {id(x): shadow}, [result[0]], *lanes)

        return finish

    def _discontinuous(self, call: Call, shadows: Shadows) -> Finish:
        """Near a step, rounding may rightly give either side. Only what was a whole number must stay that number."""
        inputs = list(shadows.values())
        wrong = next((x for x in inputs if x.blame and 0 < x.error < math.inf), None)
        if wrong is None or not all(torch.equal(x.exact, x.exact.round()) for x in inputs):
            return lambda _: self.forget(call.written)
        exact = call.again(lambda x: shadows[id(x)].exact if id(x) in shadows else widened(x))[0]

        def finish(result: Any) -> None:
            self.forget(call.written)
            share = float((call.outputs(result)[0] != exact).float().mean())
            self.sinks.record(wrong, "integer", f"aten.{call.name}", share, 0.0)

        return finish


def _without_cancellation(size: float, output: torch.Tensor, *lanes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Where a sum's terms cancel, as for a bias before BatchNorm, its error counts against the terms' size."""
    left = float(norm(lanes[0]))
    if not left < size < math.inf or not output.isfinite().all():
        return lanes
    return tuple(torch.lerp(output.to(lane.dtype), lane, left / size) for lane in lanes)


def _within_range(output: torch.Tensor, exact: torch.Tensor, noisy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In backward, underflow and overflow are the loss scale's business. There the shadows take the real values."""
    real, is_normal = output.to(exact.dtype), exact.abs().ge_(torch.finfo(output.dtype).tiny)
    if (real.sum() + exact.sum() + noisy.sum()).isfinite():  # then lerp selects, many times faster than `where`
        return real.lerp(exact, is_normal), real.lerp_(noisy, is_normal)
    in_range = is_normal.bool() & output.isfinite()
    return exact.where(in_range, output), noisy.where(in_range, output)


def _noise(like: torch.Tensor) -> torch.Tensor:
    """Factors that are as far from 1 as a rounding to its dtype would put them."""
    period, (whole, rest) = _noise_period(like.device, like.dtype), divmod(like.numel(), _NOISE_PERIOD)
    return torch.cat([*[period] * whole, period[:rest]]).view(like.shape)


@functools.cache
def _noise_period(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    draws = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return ((2 * draws - 1) * _NOISE * roundoff(dtype) + 1).to(device)
