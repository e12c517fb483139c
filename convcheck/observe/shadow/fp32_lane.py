"""The fp32 lane measures the loss gap: the real loss minus the loss that fp32 computes from the same weights and batch.

Its shadows stay in fp32 through the whole forward and backward pass, matmuls included. Masks, indices and random draws
come from the real run, so the two losses differ only by what the format rounds.

`GapAttribution` divides the gap among the source lines that round. A rounding error `e` in a tensor moves the loss by
`e . (g + g32) / 2`, where `g` and `g32` are the gradients of the loss with respect to that tensor in the real run and
in the lane. This is the trapezoid rule, and it is exact for a quadratic loss. One part of it, `e . g32`, has a random
sign. The rest, `e . (g - g32) / 2`, comes from the curvature of the loss. It does not average out and training cannot
remove it, so it is called the *floor*.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from convcheck.observe.dispatch_mode import OperatorCall, Substitute, without_modes
from convcheck.observe.graph import SiteMap, running_node
from convcheck.observe.measure import sample_evenly
from convcheck.observe.numerics.generators import has_rnn_dropout, preserve_rng_state
from convcheck.observe.numerics.operators import OPERATORS, find_operator
from convcheck.observe.numerics.tf32 import exact_fp32
from convcheck.observe.shadow.store import (
    LOW_PRECISION,
    Blame,
    Finish,
    MemoryBudget,
    Shadow,
    Store,
    shadow_error,
)
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import dtype_name, is_plain, widen
from convcheck.observe.wrapping import Probing
from convcheck.trace.shadow_events import LossInFp32, RoundingCost

_SMOOTH_RANDOM_OPERATORS = ("native_dropout", "normal")
"""These random operators are smooth in their inputs, and `numerics/draws.py` makes them draw alike in any dtype."""
_CROSS_ENTROPY_OPERATORS = {"_log_softmax", "logsumexp", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_MAX_REPORTED_LINES = 12
_SAMPLE_SIZE = 2**18
"""A rounding error with more elements than this is kept until backward only as an evenly spaced sample."""
_ERROR_SHARE = 1 / 6
"""The part of the memory budget that rounding errors may use. Beyond it, those of the earliest layers are dropped."""


class Fp32Lane:
    def __init__(self, sites: SiteMap, budget: MemoryBudget) -> None:
        self.is_on = False
        self.measures_floor = True
        """If not, the lane leaves out the backward pass and the attribution."""
        self._sites, self._budget, self._store = sites, budget, Store(budget)
        self._attribution = GapAttribution(sites, budget, self._shadow_of)
        self._losses: list[tuple[float, float | None]] = []
        """For each backward pass of this step, the real loss and the lane's loss."""
        self._forward_operators: set[str] = set()
        self._restarts: set[str] = set()
        """The forward operators after which the lane had to restart from the real values."""
        self._needed_evicted_shadow = False

    def prepare(self, call: OperatorCall) -> Finish | None:
        in_backward = self._sites.phase == "backward"
        if in_backward and (not self.measures_floor or _ends_at_leaves(running_node())):
            return lambda _: self.drop(call.written)
        if self._sites.phase == "forward":
            self._forward_operators.add(call.name)
            storages = (x.untyped_storage() for x in call.inputs if is_plain(x))
            self._needed_evicted_shadow |= any(storage in self._store.evicted for storage in storages)
        if not call.involves(LOW_PRECISION) and not any(map(self._store.has, call.inputs)):
            return None
        if not call.is_aten:  # a collective may write to any of its inputs, at any time
            self.restart_after(call)
            return lambda _: self.drop(call.inputs if call.is_collective else call.written)
        if _has_hidden_state(call):
            return lambda _: self.restart_after(call)
        if _uses_real_result(call, in_backward):
            return lambda _: self.drop(call.written)
        if call.is_random and has_rnn_dropout():  # its draws could not be repeated without changing the training
            return lambda _: self.restart_after(call)
        shadows = self._shadows_of(call.smooth_inputs)
        if not shadows and call.is_cast_to_fp32:
            return None  # widening is exact
        exact = _recompute_in_fp32(call, lambda x: shadows.get(id(x), x))
        # A weight has no error yet, so the attribution would only make a second fp32 copy of it.
        unrounded = exact if call.is_weight_cast and not shadows else None
        size = sum(x.nbytes for x in exact)
        is_large = size > self._budget.max_bytes
        if is_large and not call.written:  # free the inputs' shadows before the real result needs memory too
            shadows.clear()
            self._budget.make_room(size)
        attribute = self._attribution.prepare(call, unrounded) if self.measures_floor and not in_backward else None

        def store_outputs(result: Any) -> None:
            if attribute:  # runs first, so that its older shadows are evicted before the lane's if memory is short
                attribute(result)
            for output, values in zip(call.outputs(result), exact, strict=True):
                if not (is_plain(output) and output.shape == values.shape and _as_real(output).is_floating_point()):
                    self.drop([output])
                elif is_large and not call.written and output.dtype == values.dtype and torch.equal(output, values):
                    self._store.drop([output])  # it has no error, like the gradient of a large vocabulary's loss
                else:
                    self._store.put(_as_real(output), Shadow((_as_real(values),)))

        return store_outputs

    def restart_after(self, call: OperatorCall) -> None:
        """Continue from the real result of an operator that cannot be recomputed, and note that for the report."""
        # A loss that is gathered from all ranks only to be logged is not part of the forward pass.
        is_in_model = bool(self._sites.modules) or any(x.requires_grad for x in call.inputs)
        if self._sites.phase == "forward" and is_in_model and any(map(self._store.has, call.inputs)):
            self._restarts.add(f"{call.operator.namespace}.{call.name}")
        self.drop(call.written)

    def drop(self, tensors: list[torch.Tensor]) -> None:
        self._store.drop(tensors)
        self._attribution.drop(tensors)

    def add_loss(self, loss: torch.Tensor, weight: float) -> None:
        """Record a tensor on which backward is about to be called. The weighted losses add up to the step's loss."""
        self._attribution.add_loss(loss, weight)
        real = local_tensor(loss).detach()
        shadow = self._shadow_of(real)
        self._losses.append((weight * float(real), None if shadow is None else weight * float(shadow)))

    def begin_update(self) -> None:
        """The kept errors are in bf16, and must not be taken for half-precision copies of the weights."""
        self.is_on = False
        self._attribution.drop_errors()

    def collect_events(self, step: int, optimizer: int) -> Iterator[LossInFp32]:
        if all(in_fp32 is None for _, in_fp32 in self._losses):  # the lane never reached a loss
            return
        costs = sorted(self._attribution.collect_costs(), key=lambda x: -max(abs(x.gap), x.floor))
        # A KL divergence (xlogy) subtracts the target's entropy, so unlike a cross-entropy it can reach zero.
        operators = self._forward_operators
        yield LossInFp32(
            step=step,
            optimizer=optimizer,
            loss=sum(loss for loss, _ in self._losses),
            in_fp32=sum(loss if in_fp32 is None else in_fp32 for loss, in_fp32 in self._losses),
            floor=sum(x.floor for x in costs) if self.measures_floor else None,
            costs=costs[:_MAX_REPORTED_LINES],
            is_cross_entropy="xlogy" not in operators and not operators.isdisjoint(_CROSS_ENTROPY_OPERATORS),
            restarts=sorted(self._restarts),
            evicted=self._needed_evicted_shadow,
        )

    def end_step(self) -> None:
        self._store.drop_all_but_constants()
        self._attribution.end_step()
        self._losses, self._forward_operators, self._restarts, self._needed_evicted_shadow = [], set(), set(), False

    def _shadows_of(self, tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        return {id(x): shadow for x in tensors if (shadow := self._shadow_of(x)) is not None}

    def _shadow_of(self, x: torch.Tensor) -> torch.Tensor | None:
        """Return the fp32 value of x, or None if no rounding error has reached x."""
        if (shadow := self._store.get(_as_real(x))) is None:
            return None
        return torch.view_as_complex(shadow.exact) if x.is_complex() else shadow.exact


class _Cost(NamedTuple):
    gap: float
    floor: float
    blame: Blame


class GapAttribution:
    """Keeps each forward operator's own rounding error, and multiplies it by the output's gradient in backward.

    A tensor that autograd does not track has no gradient. Its error is carried on to the first tensor that has one.
    """

    def __init__(
        self, sites: SiteMap, budget: MemoryBudget, shadow_of: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> None:
        self._sites, self._budget, self._shadow_of = sites, budget, shadow_of
        self._untracked = Store(budget)
        """For each tensor that autograd does not track, its fp32 value computed from the nearest tracked tensors."""
        self._errors: dict[object, torch.Tensor] = {}
        """Samples of the rounding errors, oldest first."""
        self._awaiting_hook: WeakKeyDictionary[torch.UntypedStorage, tuple[object, Blame]] = WeakKeyDictionary()
        """The outputs that have no autograd node yet, with the keys of their errors."""
        self._terms: defaultdict[Blame, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        """What each operator has added to the gap and to the floor."""

    def prepare(self, call: OperatorCall, unrounded: list[torch.Tensor] | None) -> Finish:
        """`unrounded` is the operator's result before its own rounding, if that is known already."""
        for x in call.inputs:
            self.attach_hook(x)
        carried = {id(x): shadow for x in call.inputs if (shadow := self._untracked.get(x))}
        if not carried and (call.is_cast_to_fp32 or not call.involves(LOW_PRECISION)):
            return lambda _: self.drop(call.written)
        if unrounded is None:
            unrounded = _recompute_in_fp32(call, lambda x: carried[id(x)].exact if id(x) in carried else x)
        inherited = max(carried.values(), key=lambda x: x.error).blame if carried else None
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)

        def keep_errors(result: Any) -> None:
            for output, values in zip(call.outputs(result), unrounded, strict=True):
                if not (is_plain(output) and output.is_floating_point() and output.shape == values.shape):
                    continue
                gets_gradient = is_tracked and output._base is None
                error = _estimate_error(output, values) if inherited or not gets_gradient else 0.0
                blame = inherited
                # An error that is larger than one rounding has been inherited from an input.
                if output.dtype in LOW_PRECISION and (not blame or error < torch.finfo(output.dtype).eps):
                    blame = Blame(output.dtype, self._sites.current_site(call.name))
                if blame and gets_gradient:
                    self._keep_error(output, values, blame)
                elif blame and error:
                    self._untracked.put(output, Shadow((values,), error, blame))
                else:
                    self.drop([output])

        return keep_errors

    def attach_hook(self, x: torch.Tensor) -> None:
        """Hook the gradient of x on its first use. An output gets its `grad_fn` only after the operator returns."""
        base = x if x._base is None else x._base
        if not is_plain(base) or base.grad_fn is None:
            return
        # The output of a custom autograd function was untracked while it was being computed.
        if (shadow := self._untracked.get(base)) and shadow.blame:
            self._keep_error(base, shadow.exact, shadow.blame)
        if waiting := self._awaiting_hook.pop(base.untyped_storage(), None):
            base.grad_fn.register_prehook(functools.partial(self._add_terms, *waiting, base.output_nr))

    def add_loss(self, loss: torch.Tensor, weight: float) -> None:
        """A loss from a side pass has no backward. Its whole error goes to the rounding that has been carried to it."""
        self.attach_hook(loss)
        if loss.grad_fn is None and (shadow := self._untracked.get(loss)) and shadow.blame:
            gap = weight * (loss.float() - shadow.exact).sum()
            self._terms[shadow.blame].append((gap, torch.zeros_like(gap)))

    def collect_costs(self) -> Iterator[RoundingCost]:
        """Yield one cost for each module and source line, under the name of the operator with the largest floor."""
        by_line: defaultdict[object, list[_Cost]] = defaultdict(list)
        for blame, terms in self._terms.items():
            gap, floor = (sum(map(float, column)) for column in zip(*terms, strict=True))
            by_line[id(blame.rounded.module), blame.rounded.place.source].append(_Cost(gap, floor, blame))
        for costs in by_line.values():
            worst = max(costs, key=lambda cost: cost.floor).blame
            yield RoundingCost(
                place=self._sites.to_place(worst.rounded),
                dtype=dtype_name(worst.dtype),
                gap=sum(cost.gap for cost in costs),
                floor=sum(cost.floor for cost in costs),
                has_matmul=any(cost.blame.rounded.place.operator.removeprefix("aten.") in OPERATORS for cost in costs),
            )

    def drop(self, tensors: list[torch.Tensor]) -> None:
        self._untracked.drop(tensors)
        for x in filter(is_plain, tensors):
            self._awaiting_hook.pop(x.untyped_storage(), None)

    def end_step(self) -> None:
        self._untracked.drop_all_but_constants()
        self._awaiting_hook.clear()
        self._terms.clear()
        self.drop_errors()

    def drop_errors(self) -> None:
        self._errors.clear()
        self._budget.reserved = 0

    def _keep_error(self, x: torch.Tensor, unrounded: torch.Tensor, blame: Blame) -> None:
        self._untracked.drop([x])
        real, exact = sample_evenly(x, _SAMPLE_SIZE), sample_evenly(unrounded, _SAMPLE_SIZE)
        key, error = object(), (real.to(exact.dtype) - exact).bfloat16()
        self._errors[key] = error.nan_to_num_(0, 0, 0)  # a mask's -inf has no rounding error
        self._awaiting_hook[x.untyped_storage()] = key, blame
        self._budget.reserved += error.nbytes
        while self._budget.reserved > _ERROR_SHARE * self._budget.max_bytes:
            self._budget.reserved -= self._errors.pop(next(iter(self._errors))).nbytes

    def _add_terms(self, key: object, blame: Blame, output_index: int, gradients: tuple[Any, ...]) -> None:
        gradient, error = gradients[output_index], self._errors.get(key)
        # The forward pass and other probes may take derivatives too, and those are not the gradients of the loss.
        if self._sites.phase != "backward" or Probing.active or error is None or not is_plain(gradient):
            return
        with Probing(), torch.no_grad(), without_modes():
            shadow = self._shadow_of(gradient)
            real = sample_evenly(gradient, _SAMPLE_SIZE).float()
            exact = real if shadow is None else sample_evenly(shadow, _SAMPLE_SIZE).float()
            error, scale = error.float(), gradient.numel() / len(error)
            floor = error.dot(real - exact) * (scale / 2)
            self._terms[blame].append((error.dot(exact) * scale + floor, floor))


def _estimate_error(real: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the relative error of a sample. All elements are read only to make sure that there is no error."""
    error = shadow_error(sample_evenly(real, _SAMPLE_SIZE).to(exact.dtype), sample_evenly(exact, _SAMPLE_SIZE))
    return error if error or real.numel() <= _SAMPLE_SIZE else shadow_error(real.to(exact.dtype), exact)


def _recompute_in_fp32(call: OperatorCall, substitute: Substitute) -> list[torch.Tensor]:
    """Recompute the operator, and restore the random generators so that the real call draws the same numbers."""
    with preserve_rng_state() if call.is_random else nullcontext(), exact_fp32() if call.is_matmul else nullcontext():
        if call.name == "_scaled_mm":  # its kernel accepts only fp8
            left, right, left_scale, right_scale = (widen(substitute(x), LOW_PRECISION) for x in call.args[:4])
            product, bias = (left * left_scale) @ (right * right_scale), call.arguments.get("bias")
            return [product if bias is None else product + substitute(bias)]
        return call.recompute(lambda x: widen(substitute(x), LOW_PRECISION), LOW_PRECISION)


def _ends_at_leaves(node: Any) -> bool:
    """Return whether a node computes only the gradients of weights, to which no rounding error is attributed."""
    return node is not None and all(x is None or hasattr(x, "variable") for x, _ in node.next_functions)


def _has_hidden_state(call: OperatorCall) -> bool:
    """Detect RNN kernels that cannot be rerun: they advance a dropout state or read a dtype-specific workspace."""
    operator = find_operator(call.operator)
    return operator is not None and operator.family == "rnn" and call.name != "mkldnn_rnn_layer"


def _uses_real_result(call: OperatorCall, in_backward: bool) -> bool:
    """Return whether the lane takes the operator's result from the real run: a random draw, a mask or an index."""
    if call.is_random and not call.is_matmul:
        return call.name not in _SMOOTH_RANDOM_OPERATORS or call.arguments.get("generator") is not None
    # In backward, a sign is the derivative of an absolute value, and must follow the lane's own value.
    is_mask = call.is_discontinuous and not (in_backward and call.family in ("sign", "sgn"))
    return is_mask or call.has_no_arithmetic or call.is_read


def _as_real(x: torch.Tensor) -> torch.Tensor:
    """View a complex tensor as real, so that it shares a shadow with the real tensor it views, as in RoPE."""
    return torch.view_as_real(x) if x.is_complex() and not x.is_conj() else x
