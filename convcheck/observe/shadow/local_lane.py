"""The local lane finds a source line that loses precision outside matmuls.

Its shadows restart from the real result of every matmul, so errors stay local. Each value has two shadows. `exact` is
what fp32 computes from those results. `noisy` is what fp32 computes after rounding-sized noise has been added to them,
so its distance from `exact` is the error that any mixed-precision program would have.

An error is measured at a *sink*, where it starts to affect training: a matmul's operand, the loss, a gradient, a weight
update, a conversion to integers, a discrete choice, or a value that the program reads. Each shadow carries a `Blame`,
which names the operator that rounded and the operator that magnified the error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from convcheck.core.formats import FORMATS, name_of
from convcheck.observe.dispatch_mode import OperatorCall, Substitute
from convcheck.observe.graph import Site, SiteMap
from convcheck.observe.measure import norm
from convcheck.observe.numerics.operators import Operator, find_operator
from convcheck.observe.shadow.samples import Sample, Samples
from convcheck.observe.shadow.store import Blame, Finish, MemoryBudget, Shadow, Store, shadow_error
from convcheck.observe.tensors import HALF, dtype_name, is_float, is_plain, leaves, widen
from convcheck.trace.run_plan import SHADOW_OVER_MATMULS, SHADOW_ROUNDOFFS
from convcheck.trace.shadow_events import Deviation, Sink

InputShadows = dict[int, Shadow]
"""The shadows of an operator's inputs, by the `id` of the input."""

_CHOICES = {"argmax", "argmin", "topk", "sort", "multinomial"}
_SELECTIONS = {"argmax", "argmin", "topk", "max", "min"}
_CLIPS = {"clamp", "clamp_min", "clamp_max"}
_FLIPPABLE = _SELECTIONS | _CLIPS | {"lt", "le", "gt", "ge"}
_MIN_FLIPS = 8
"""Fewer flipped choices than this say nothing about how often they flip."""
_NOISE_PERIOD = 8191
_NOISE_ROUNDOFFS = 0.75
"""Uniform noise within this many unit roundoffs (half of the dtype's eps) is as large as a real rounding error."""
_TYPICAL_ROUNDOFFS = 0.75
"""One rounding moves a tensor by about 0.4 roundoffs, and a few operators in a row by this many."""
_MAGNIFYING_FACTOR = 3
"""An operator has magnified an error if its output's error is this many times that of its inputs."""
_ROUNDING_FACTOR = 1.1
"""An operator has added a rounding error of its own if its output's error is this many times that of its inputs."""
_DROWNING_ROUNDOFFS = 2
"""Beside an inherited error of this many roundoffs, one more rounding is negligible."""
_MASKED_ROUNDOFFS = 0.25
"""A sum with a smaller error owes its norm to a mask's large constant, beside which any term looks small."""
_CREEPING_FACTOR = 1.5
"""An error that has grown by this factor in small steps comes from those steps, as in a long sum."""
_DOMINANT_FACTOR = 2
"""The operator that magnified an error stays blamed while the error is this many times that of other inputs."""


class LocalLane:
    def __init__(self, sites: SiteMap, budget: MemoryBudget) -> None:
        self.is_on = True
        self.max_elements = math.inf
        """A larger tensor gets no shadow."""
        self.store, self._sites = Store(budget), sites
        self.sinks, self.samples = Sinks(self.store, sites), Samples(sites)
        self._weight_names: dict[int, str] = {}
        """While an optimizer steps, the names of its tensors by the `id` of their storage."""

    def switch(self, on: bool) -> None:
        if self.is_on and not on:
            self.store.drop_all_but_constants()
        self.is_on = on

    def begin_update(self, weights: dict[str, torch.Tensor]) -> None:
        """Restart from the real weights and gradients, so that only the optimizer's own arithmetic is measured."""
        self.store.drop_all_but_constants()
        self.store.drop(weights.values())
        self._weight_names = {id(x.untyped_storage()): name for name, x in weights.items() if is_plain(x)}

    def end_step(self) -> None:
        self.store.drop_all_but_constants()
        self.sinks.end_step()
        self._weight_names = {}

    def applies_to(self, call: OperatorCall) -> bool:
        return self.is_on and (call.involves(HALF) or any(is_float(x) and self.store.has(x) for x in call.inputs))

    def prepare(self, call: OperatorCall) -> Finish:
        if not call.is_aten:  # a collective or a custom kernel may write to any of its inputs, at any time
            return lambda _: self.store.drop(call.inputs)
        if (matmul := find_operator(call.operator)) and not self._is_outer_product(call):
            return self._prepare_matmul(call, matmul)
        if any(x.numel() > self.max_elements for x in call.inputs):
            return lambda _: self.store.drop(call.written)
        self._measure_sinks(call)
        if call.name == "native_dropout":
            return self._prepare_dropout(call)
        # A fused optimizer computes in fp32, and rounds only what it stores. `lost_updates.py` measures that.
        if call.is_random or call.is_weight_cast or call.has_no_arithmetic or call.is_fused_optimizer:
            return lambda _: self.store.drop(call.written)
        shadows = {id(x): shadow for x in call.smooth_inputs if (shadow := self.store.get(x))}
        if not shadows and call.is_cast_to_fp32:
            return lambda _: None  # widening is exact, and every weight's gradient passes through here
        if call.family in _FLIPPABLE and self._is_training_choice(call):
            self._measure_flips(call, shadows)
        if call.is_discontinuous:
            return self._prepare_discontinuous(call, shadows)
        exact = call.recompute(lambda x: shadows[id(x)].exact if id(x) in shadows else widen(x))
        noisy = call.recompute(lambda x: shadows[id(x)].noisy if id(x) in shadows else widen(x)) if shadows else exact
        term_norm = self._largest_term_norm(call)  # now, because an in-place operator overwrites one of the terms
        return lambda result: self._store_outputs(call, shadows, call.outputs(result), exact, noisy, term_norm)

    def _is_outer_product(self, call: OperatorCall) -> bool:
        """Detect an outer product, such as rotary angles. It sums nothing, so it is shadowed as a multiplication."""
        return call.name in ("mm", "bmm") and call.args[0].shape[-1] == 1 and self._sites.phase != "backward"

    def _largest_term_norm(self, call: OperatorCall) -> float:
        """Return the largest input norm of a reduction or a sum of gradients, whose terms may cancel. Otherwise 0."""
        if call.name in ("sum", "mean") or (call.name in ("add", "add_") and self._sites.phase == "backward"):
            return max(float(norm(x)) for x in call.inputs)
        return 0.0

    def _measure_sinks(self, call: OperatorCall) -> None:
        if call.is_read:
            self.sinks.measure(call.inputs[0], "read")
        elif call.family in _CHOICES:
            self.sinks.measure(call.inputs[0], "choice", f"aten.{call.name}")
        elif self._weight_names:
            for written in call.written:
                if is_plain(written) and (name := self._weight_names.get(id(written.untyped_storage()))):
                    for operand in call.inputs:
                        if operand is not written:
                            self.sinks.measure(operand, "update", name)

    def _is_training_choice(self, call: OperatorCall) -> bool:
        """Leave out evaluation, and the metrics that a program computes from detached outputs."""
        return self._sites.phase == "forward" and (bool(self._sites.modules) or call.inputs[0].requires_grad)

    def _measure_flips(self, call: OperatorCall, shadows: InputShadows) -> None:
        """Count the choices that differ from fp32's, and those that the rounding of matmuls would change."""
        blamed = max((x for x in shadows.values() if x.blame), key=lambda x: x.error, default=None)
        if blamed is None or not 0 < blamed.error < math.inf:
            return
        exact = _choose(call, lambda x: shadows[id(x)].exact if id(x) in shadows else widen(x))
        if exact is None or (flips := _count_flips(call, _choose(call, widen), exact)) < _MIN_FLIPS:
            return
        noisy = _choose(call, lambda x: shadows[id(x)].noisy if id(x) in shadows else widen(x))
        explained = min(_count_flips(call, noisy, exact) + 1, exact.numel())  # a count of 0 is not a rate of 0
        self.sinks.record(blamed, "choice", f"aten.{call.name}", flips / exact.numel(), explained / exact.numel())

    def _store_outputs(
        self,
        call: OperatorCall,
        shadows: InputShadows,
        outputs: list[torch.Tensor],
        exact_outputs: list[torch.Tensor],
        noisy_outputs: list[torch.Tensor],
        term_norm: float = 0.0,
    ) -> None:
        find_site = functools.cache(lambda: self._sites.current_site(call.name))
        for index, (output, exact, noisy) in enumerate(zip(outputs, exact_outputs, noisy_outputs, strict=True)):
            # A norm layer's further outputs are statistics for its backward, or sums that cancel, for its parameters.
            is_auxiliary = index > 0 and "_norm" in call.name
            if not is_float(output) or output.shape != exact.shape or is_auxiliary:
                self.store.drop([output])
                continue
            if term_norm:
                share = output.numel() / call.inputs[0].numel() if call.name == "mean" else 1
                exact, noisy = _discount_cancellation(term_norm * share, output, exact, noisy)
            if output.dtype == torch.float16 and self._sites.phase == "backward":
                exact, noisy = _discount_fp16_range(output, exact, noisy)
            inputs = [shadows[id(x)] for x in call.inputs if id(x) in shadows]
            error = shadow_error(output, exact)
            is_half_sum = call.family == "add" and output.dtype in HALF and "alpha" not in call.kwargs
            if is_half_sum and error > _MASKED_ROUNDOFFS * _roundoff(output.dtype):
                inputs = [_dilute(x, exact) if x.blame else x for x in inputs]
            explained, sample = functools.partial(shadow_error, noisy, exact), self.samples.rounded_by(call, output)
            blame = _assign_blame(output.dtype, error, explained, inputs, find_site, sample)
            if blame or inputs:
                self.store.put(output, Shadow((exact, noisy), error, blame), is_constant=self._sites.phase == "set-up")
            else:
                self.store.drop([output])

    def _prepare_matmul(self, call: OperatorCall, matmul: Operator) -> Finish:
        for operand in leaves([call.args[index] for index in matmul.operands]):
            self.sinks.measure(operand, "operand", f"aten.{call.name}")
        if matmul.added and any(x is call.args[0] and x.dtype in HALF for x in call.written):
            return self._prepare_accumulation(call)

        def restart(result: Any) -> None:
            self.store.drop(call.written)
            output = leaves(result)[0]
            if not is_float(output) or output.dtype not in HALF or output.numel() > self.max_elements:
                return
            exact, blame = output.float(), None
            can_overflow = output.dtype == torch.float16 and self._sites.phase != "backward"
            if can_overflow and not (call.written or call.is_random) and not exact.sum().isfinite():
                exact = call.recompute(widen)[0]
                blame = Blame(output.dtype, self._sites.current_site(call.name), is_non_finite=True)
            noisy = _noise_factors(output).mul_(exact)
            self.store.put(output, Shadow((exact, noisy), shadow_error(output, exact) if blame else 0.0, blame))

        return restart

    def _prepare_accumulation(self, call: OperatorCall) -> Finish:
        """Shadow a matmul that adds its product to a buffer, as `addmm_` does. Only the product starts afresh."""
        buffer = call.args[0]
        shadow = self.store.get(buffer)
        shadows = {id(buffer): shadow} if shadow else {}
        before, noisy_before = shadow.versions if shadow else (widen(buffer), widen(buffer))
        exact = call.recompute(lambda x: before if x is buffer else widen(x))[0]
        beta = call.kwargs.get("beta", 1)
        product = exact - beta * before if beta else exact
        noisy = product * _noise_factors(buffer) + (beta * noisy_before if beta else 0)
        return lambda _: self._store_outputs(call, shadows, [buffer], [exact], [noisy])

    def _prepare_dropout(self, call: OperatorCall) -> Finish:
        x, rate, train = call.args
        shadow = self.store.get(x)

        def apply_real_mask(result: Any) -> None:
            if shadow and train is not False and rate < 1:
                output, mask = result
                exact, noisy = (version * mask / (1 - rate) for version in shadow.versions)
                self._store_outputs(call, {id(x): shadow}, [output], [exact], [noisy])

        return apply_real_mask

    def _prepare_discontinuous(self, call: OperatorCall, shadows: InputShadows) -> Finish:
        """Check only inputs that are whole numbers in fp32. For others, rounding may validly change the result."""
        inputs = list(shadows.values())
        inexact = next((x for x in inputs if x.blame and 0 < x.error < math.inf), None)
        # A tensor of zeros and ones, such as a ratio of equal probabilities, holds no indices or counts.
        if inexact is None or not all(_is_whole(x.exact) for x in inputs) or not (inexact.exact.abs() > 1).any():
            return lambda _: self.store.drop(call.written)
        exact = call.recompute(lambda x: shadows[id(x)].exact if id(x) in shadows else widen(x))[0]

        def count_differences(result: Any) -> None:
            self.store.drop(call.written)
            share = float((call.outputs(result)[0] != exact).float().mean())
            self.sinks.record(inexact, "integer", f"aten.{call.name}", share, 0.0)

        return count_differences


class Sinks:
    """Measures the errors that reach a sink, and keeps the worst one for each source line that causes any."""

    def __init__(self, store: Store, sites: SiteMap) -> None:
        self._store, self._sites = store, sites
        self._worst: dict[tuple[object, ...], tuple[bool, float]] = {}
        self._unreported: dict[object, tuple[Blame, dict[str, Any]]] = {}

    def measure(self, x: torch.Tensor, sink: Sink, subject: str | None = None, min_norm: float = 0.0) -> None:
        if (shadow := self._store.get(x)) is None or shadow.blame is None:
            return
        error = shadow_error(x, shadow.exact, min_norm)
        # Flips are counted separately, and -inf masks an option. So only +inf and NaN count as errors here.
        if sink == "choice" and not (math.isinf(error) and (x.isnan() | x.isposinf()).any()):
            return
        self.record(shadow, sink, subject, error, shadow_error(shadow.noisy, shadow.exact, min_norm))

    def record(self, shadow: Shadow, sink: Sink, subject: str | None, error: float, explained: float) -> None:
        blame, phase = shadow.blame, self._sites.phase
        assert blame is not None
        place = blame.rounded.place
        key = (sink, place.source, place.caller, blame.magnified is None, blame.sample is None, phase)
        severity = (error > SHADOW_OVER_MATMULS * explained, error)
        if error and severity > self._worst.get(key, (False, 0.0)):
            self._worst[key] = severity
            fields = {"phase": phase, "sink": sink, "subject": subject, "error": error, "explained": explained}
            self._unreported[key] = blame, fields

    def end_step(self) -> None:
        """Report flips again in the next shadowed step, since those of a freshly initialised model may not last."""
        self._worst = {key: severity for key, severity in self._worst.items() if key[0] != "choice"}

    def forget(self) -> None:
        """Report every error again, even if it is no worse than before."""
        self._worst.clear()

    @property
    def has_events(self) -> bool:
        return bool(self._unreported)

    def take_events(self, step: int) -> Iterator[Deviation]:
        """Yield the errors that are worse than any that was reported before for the same line and sink."""
        unreported, self._unreported = self._unreported, {}
        for blame, fields in unreported.values():
            unrounded_use = blame.sample.other_use() if blame.sample else None
            yield Deviation(
                step=step - 1 if fields["phase"] in ("evaluation", "after the step") else step,
                dtype=dtype_name(blame.dtype),
                rounded=self._sites.to_place(blame.rounded),
                magnified=self._sites.to_place(blame.magnified) if blame.magnified else None,
                peak=blame.peak,
                is_sample=blame.sample is not None,
                was_non_finite=blame.is_non_finite,
                unrounded_use=self._sites.to_place(unrounded_use) if unrounded_use else None,
                **fields,
            )


def _is_whole(x: torch.Tensor) -> bool:
    return torch.equal(x, x.round())


def _choose(call: OperatorCall, substitute: Substitute) -> torch.Tensor | None:
    """Return what the operator chooses in fp32: indices, a comparison's result, or which elements it clips."""
    output = call.recompute(substitute)[-1]
    if call.family in _CLIPS:
        return output != substitute(call.inputs[0])
    return None if output.is_floating_point() else output  # the `max` of a whole tensor has no index


def _count_flips(call: OperatorCall, choices: Any, exact: torch.Tensor) -> int:
    if call.family != "topk":
        return int((choices != exact).sum())
    # The order among the chosen does not matter.
    is_chosen, dim = torch.zeros_like(call.inputs[0], dtype=torch.bool), call.arguments.get("dim", -1)
    return int((~is_chosen.scatter_(dim, exact, True).gather(dim, choices)).sum())


def _assign_blame(
    dtype: torch.dtype,
    error: float,
    explained_error: Callable[[], float],
    inputs: list[Shadow],
    find_site: Callable[[], Site],
    sample: Sample | None,
) -> Blame | None:
    """Decide whether the running operator or an earlier one is responsible for the error of an output.

    `explained_error` returns the error that the rounding of matmuls' results causes in the same output. It and
    `find_site` are functions because both are costly and seldom needed.
    """
    inputs = sorted(inputs, key=lambda x: -x.error)
    inherited, input_error = (inputs[0].blame, inputs[0].error) if inputs else (None, 0.0)
    if inherited is None:
        if dtype not in HALF or not error:
            return None
        inherited, input_error = Blame(dtype, find_site(), sample=sample), 0.0
    if math.isinf(error):
        if math.isinf(input_error):
            return inherited
        return Blame(dtype if dtype in HALF else inherited.dtype, find_site(), is_non_finite=True)

    roundoff = _roundoff(inherited.dtype)
    # A value that has overflowed can become finite again, and is then simply wrong.
    has_grown = error > _MAGNIFYING_FACTOR * max(input_error, roundoff) or math.isinf(input_error)
    is_new_peak = has_grown and error > max(SHADOW_ROUNDOFFS * roundoff, inherited.peak)
    if is_new_peak and error > SHADOW_OVER_MATMULS * explained_error():
        return replace(inherited, magnified=find_site(), peak=error, settled=error)
    other_errors = (x.error for x in inputs[1:] if x.blame and not x.blame.magnified)
    if inherited.magnified and error > _DOMINANT_FACTOR * max([_TYPICAL_ROUNDOFFS * roundoff, *other_errors]):
        return inherited
    has_jumped = error > _ROUNDING_FACTOR * input_error
    if dtype in HALF:
        is_own = has_jumped and input_error < _DROWNING_ROUNDOFFS * _roundoff(dtype)
        has_crept = not has_jumped and error > _CREEPING_FACTOR * inherited.settled
        if is_own or has_crept or inherited.magnified or math.isinf(input_error):
            return Blame(dtype, find_site(), settled=error, sample=sample)
    settled = error if has_jumped or dtype not in HALF else min(error, inherited.settled)
    return Blame(inherited.dtype, inherited.rounded, settled=settled, sample=inherited.sample)


def _dilute(term: Shadow, total: torch.Tensor) -> Shadow:
    """Make a term's error relative to the sum, so that a small term is not blamed for the rounding of a large sum."""
    term_norm = float(norm(term.exact)) * math.sqrt(total.numel() / max(term.exact.numel(), 1))
    total_norm = float(norm(total))
    return replace(term, error=term.error * term_norm / total_norm) if 0 < term_norm < total_norm < math.inf else term


def _discount_cancellation(
    term_norm: float, output: torch.Tensor, exact: torch.Tensor, noisy: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Move the shadows of a sum towards the real value, so that its error counts relative to the size of its terms.

    Terms that cancel are normal: the true gradient of a bias before BatchNorm is zero.
    """
    sum_norm = float(norm(exact))
    if not sum_norm < term_norm < math.inf or not output.isfinite().all():
        return exact, noisy
    real = output.to(exact.dtype)
    return real.lerp(exact, sum_norm / term_norm), real.lerp(noisy, sum_norm / term_norm)


def _discount_fp16_range(
    output: torch.Tensor, exact: torch.Tensor, noisy: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Copy the real values into the shadows where a gradient leaves fp16's range, which the headroom probe checks."""
    real, is_normal = output.to(exact.dtype), exact.abs().ge_(torch.finfo(output.dtype).tiny)
    if (real.sum() + exact.sum() + noisy.sum()).isfinite():  # on finite values, lerp is a much faster `where`
        return real.lerp(exact, is_normal), real.lerp_(noisy, is_normal)
    in_range = is_normal.bool() & output.isfinite()
    return exact.where(in_range, output), noisy.where(in_range, output)


def _noise_factors(like: torch.Tensor) -> torch.Tensor:
    """Return factors that differ from 1 by as much as rounding to the tensor's dtype changes a value."""
    period, (repeats, rest) = _noise_period(like.device, like.dtype), divmod(like.numel(), _NOISE_PERIOD)
    return torch.cat([*[period] * repeats, period[:rest]]).view(like.shape)


@functools.cache
def _noise_period(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    draws = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return ((2 * draws - 1) * _NOISE_ROUNDOFFS * _roundoff(dtype) + 1).to(device)


def _roundoff(dtype: torch.dtype) -> float:
    return FORMATS[name_of(dtype_name(dtype))].roundoff
