"""Finds the operator, module and source line at which an inf or a NaN first appears.

This probe runs only after a case has produced one, in a disposable rerun up to that step. It inspects the inputs and
outputs of every operator from the end of the step before, so that it also sees how the batch is prepared, to the end of
the evaluation that follows. An operator in backward is reported at the line of its forward operator.

Healthy models make infs too, as T5 does with the logarithm of a distance of 0. So each non-finite tensor carries its
origin, and the one that reaches the loss, a gradient, an update or a value read into Python goes before any other.
"""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import nn

from convcheck.observe.dispatch_mode import OperatorCall, OperatorMode
from convcheck.observe.graph import SiteMap, running_node
from convcheck.observe.listener import Backward, Update
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import HALF, dtype_name, is_plain, leaves
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import Origin
from convcheck.trace.run_plan import RunPlan

_OVERWRITERS = ("copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_")
"""The operators that overwrite their first argument without reading it."""
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh", "prod", "cumprod")
"""These are defined for every input, and grow fast enough to overflow even fp64."""


class _Values(IntEnum):
    """The worst kind of value that a tensor holds."""

    FINITE = 0
    INF = 1
    NAN = 2


class _Role(IntEnum):
    """How an operator came to output a non-finite value. The most informative role comes first."""

    CREATED_AND_HARMFUL = 0
    CREATED = 1
    CREATED_INF_BEFORE_THE_STEP = 2
    """That inf may be a mask's, which is harmless."""
    INF_TO_NAN = 3
    COPIED_INTO_FINITE_TENSOR = 4
    RECEIVED_NAN = 5
    RECEIVED_INF = 6


class NonFiniteOriginProbe(Probe):
    name = "origin"
    reports_only_harm = False
    """Whether to report an origin only if its value reached the loss, a gradient or an update."""

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._is_tracing = self._has_step_begun = self._is_evaluating = False
        self._sites = SiteMap()
        self._weight_names: dict[int, str] | None = None
        """While an optimizer updates, the names of its tensors by their `id`."""
        self._first: dict[_Role, Origin] = {}
        self._reported: Origin | None = None
        self._origins: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        """The origins of the non-finite tensors. Those from before the step count only if the step uses them."""
        self._auxiliary: dict[int, torch.Tensor] = {}
        """Non-finite tensors that forward kernels saved for backward. Holding them keeps their addresses unique."""
        self._trace_if_due(1)

    def _trace_if_due(self, step: int) -> None:
        """Enter the mode as late as possible, because it can change which kernels torch picks."""
        if step == self.plan.origin_step and not self._is_tracing and self.is_supported(step):
            self._is_tracing = True
            OperatorMode(self._run_operator).__enter__()

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._trace_if_due(step)  # a resumed process has not seen the end of the step before
        self._has_step_begun |= self._is_tracing and model.training
        self._is_evaluating &= not model.training

    def module_entered(self, module: nn.Module) -> None:
        if self._is_tracing:
            self._sites.enter_module(module)

    def module_left(self) -> None:
        self._sites.leave_module()

    def backward_begins(self, backward: Backward) -> None:
        self._has_step_begun, self._is_evaluating = self._is_tracing, False
        self._blame(self._inherit(backward.roots))

    def update_begins(self, update: Update) -> None:
        if self._is_tracing:
            self._weight_names = {id(local_tensor(x.held)): name for name, x in update.trained.items()}

    def step_ends(self, step: int) -> None:
        self._weight_names, self._is_evaluating = None, step == self.plan.origin_step
        self._trace_if_due(step + 1)
        self._report()

    def run_ends(self) -> None:
        if self._has_step_begun:
            self._report()

    def _report(self) -> None:
        if self.reports_only_harm and _Role.CREATED_AND_HARMFUL not in self._first:
            return
        if self._first and (origin := self._first[min(self._first)]) is not self._reported:
            self._reported = origin
            self.emit(origin)

    def _blame(self, origin: Origin | None) -> None:
        if origin and origin.from_finite and self._has_step_begun:
            self._first.setdefault(_Role.CREATED_AND_HARMFUL, origin)

    def _inherit(self, inputs: list[Any]) -> Origin | None:
        """Return the origin of the worst input. If the step has begun, an origin from before it now counts."""
        known = [x for x in inputs if is_plain(x) and x.untyped_storage() in self._origins]
        with Probing():
            # A tensor with only -inf may be a mask.
            worst = max(known, key=lambda x: (_classify(x), bool(x.float().isposinf().any())), default=None)
            if worst is None or (values := _classify(worst)) is _Values.FINITE:
                return None
        origin = self._origins[worst.untyped_storage()]
        if self._has_step_begun and values is _Values.NAN:
            self._first.setdefault(_Role.CREATED if origin.from_finite else _Role.RECEIVED_NAN, origin)
        elif self._has_step_begun and origin.from_finite:
            self._first.setdefault(_Role.CREATED_INF_BEFORE_THE_STEP, origin)
        return origin

    def _run_operator(self, call: OperatorCall) -> Any:
        if _Role.CREATED_AND_HARMFUL in self._first or call.is_captured:
            return call.run()
        if self._weight_names is None:
            self._sites.phase = "backward" if running_node() else "forward"
            self._sites.record_node(call.name)
        # Deterministic mode fills new memory with NaN, and the result of a collective arrives later.
        if call.is_allocation or call.is_collective or call.operator.namespace == "fsdp":
            return call.run()

        keywords = [value for name, value in call.kwargs.items() if name != "out"]
        inputs = leaves((call.args[1:] if call.name in _OVERWRITERS else call.args, keywords))
        before = max((_classify(x) for x in inputs if not self._is_auxiliary(x)), default=_Values.FINITE)
        inherited = self._inherit(inputs) if before else None
        if call.is_read:
            self._blame(inherited)
        written = leaves(call.args[0]) if call.name.endswith("_") else []
        finite_before = [x for x in written if _classify(x) is _Values.FINITE]
        result = call.run()
        outputs = [x for x in [*written, *leaves(self._without_auxiliary(result))] if isinstance(x, torch.Tensor)]
        spoiled = [x for x in finite_before if _classify(x) is not _Values.FINITE]
        if (after := max(map(_classify, outputs), default=_Values.FINITE)) is _Values.FINITE:
            return result

        # Masked attention scores hold -inf by design, and the other scores can still overflow.
        overflows_beside_mask = before is _Values.INF and not written and _has_new_positive_inf(call, outputs)
        if overflows_beside_mask or before is _Values.FINITE:
            role = _Role.CREATED
        elif after > before:
            role = _Role.INF_TO_NAN
        elif spoiled:
            role = _Role.COPIED_INTO_FINITE_TENSOR
        else:
            role = _Role.RECEIVED_NAN if after is _Values.NAN else _Role.RECEIVED_INF
        worst, is_created = spoiled[0] if spoiled else max(outputs, key=_classify), role is _Role.CREATED
        overflow = is_created and (bool(written) or overflows_beside_mask or _is_overflow(call))
        origin = self._describe(call, worst, after, is_created, overflow)
        if self._has_step_begun:
            self._first.setdefault(role, origin)
        if inherited and not is_created and (after <= before or inherited.from_finite):
            origin = inherited
        if is_plain(worst):
            self._origins[worst.untyped_storage()] = origin
        if running_node() or self._weight_names is not None:
            self._blame(origin)
        return result

    def _describe(
        self, call: OperatorCall, output: torch.Tensor, values: _Values, from_finite: bool, overflow: bool
    ) -> Origin:
        place = self._sites.to_place(self._sites.current_site(call.name))
        phase: Literal["forward", "backward", "optimizer", "evaluation"] = "backward" if running_node() else "forward"
        module = place.module
        if phase == "forward" and self._weight_names is not None:
            phase, module = "optimizer", self._weight_names.get(id(output))
        elif self._is_evaluating:
            phase = "evaluation"
        # A hook or a custom backward function runs inside a node too, but it has a line of its own.
        forward = self._sites.forward_site(node) if (node := running_node()) else None
        backward_of = forward.place.operator if forward and forward.place.source == place.source else None
        largest = torch.finfo(output.dtype).max
        constants = (x for x in call.arguments.values() if isinstance(x, int | float) and largest < abs(x) < math.inf)
        return Origin(
            step=self.plan.origin_step or 1,
            phase=phase,
            module=module,
            operator=place.operator,
            value="NaN" if values is _Values.NAN else "inf",
            dtype=dtype_name(output.dtype),
            from_finite=from_finite,
            overflow=overflow,
            source=place.source,
            caller=place.caller,
            module_class=place.module_class,
            model=place.model,
            backward_of=backward_of,
            constant=next(constants, None),
        )

    def _without_auxiliary(self, result: Any) -> Any:
        """Keep only a forward kernel's first output. Others may hold inf by design, as attention's logsumexp does."""
        if not isinstance(result, tuple) or running_node():
            return result
        for x in filter(torch.is_tensor, result[1:]):
            if _classify(x) is not _Values.FINITE:
                self._auxiliary[x.data_ptr()] = x
        return result[0]

    def _is_auxiliary(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.layout == torch.strided and value.data_ptr() in self._auxiliary


def _classify(value: Any) -> _Values:
    if isinstance(value, float):
        value = torch.tensor(value, dtype=torch.float64)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.layout != torch.strided:
        return _Values.FINITE
    if value.element_size() == 1:  # fp8 has no isfinite
        value = value.float()
    if value.is_meta or value.isfinite().all():
        return _Values.FINITE
    return _Values.NAN if value.isnan().any() else _Values.INF


def _recompute_in_fp64(call: OperatorCall) -> list[torch.Tensor]:
    return call.recompute(lambda x: x.double() if x.is_floating_point() else x, wide=torch.float64)


def _is_overflow(call: OperatorCall) -> bool:
    """Return True for an overflow, and False for an input outside the operator's domain, as in log(0)."""
    if call.name in _EXPONENTIALS:
        return True
    try:
        return all(_classify(x) is _Values.FINITE for x in _recompute_in_fp64(call))
    except RuntimeError:  # the operator has no fp64 kernel
        return True


def _has_new_positive_inf(call: OperatorCall, outputs: list[torch.Tensor]) -> bool:
    """Return whether the output has +inf where fp64 has a finite number. A new -inf is just one more masked score."""
    if not outputs or outputs[0].dtype not in HALF or _classify(outputs[0]) is not _Values.INF:
        return False
    is_inf = outputs[0].isposinf()
    try:
        return bool(is_inf.any() and (is_inf & _recompute_in_fp64(call)[0].isfinite()).any())
    except RuntimeError:
        return False
