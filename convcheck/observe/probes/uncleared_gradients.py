"""Finds a missing `zero_grad()`: backward adds to a gradient that was meant for another step, and the sum is applied.

There are many ways to clear a gradient, so the probe inspects the gradients themselves and not calls of `zero_grad`.
A gradient that the program has dropped, replaced or modified is recognised by its storage and version counter, which
needs no arithmetic. Only a gradient that looks untouched is sampled: before and after backward, and at the update.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import fetch, sample_evenly, stack_on_one_device
from convcheck.observe.model import parameter_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import local_tensor
from convcheck.observe.source import find_running_lines
from convcheck.trace.events import Uncleared
from convcheck.trace.run_plan import RunPlan

LeftBy = Literal["last step", "other optimizer"]

_SAMPLE_SIZE = 512
"""This many elements are enough to distinguish a gradient from zeros, and from another gradient."""
_MIN_COSINE = 0.99
"""Unscaling and clipping keep a gradient's direction. Overwriting it with another gradient does not."""
_MAX_IDLE_STEPS = 16
"""An optimizer that has not stepped for this long is assumed to be out of use, and its gradients are released."""


@dataclass(slots=True)
class _Leftover:
    """A gradient that existed when an optimizer stepped, and that the program has not visibly touched since."""

    parameter: torch.Tensor
    left_by: LeftBy
    step: int
    storage: weakref.ref[Any]
    version: int
    sample: torch.Tensor | None = None
    was_never_zero: torch.Tensor | bool = True
    """Measured as each backward begins, because `.data.zero_()` does not change the version counter."""
    was_added_to: torch.Tensor | bool = False

    def is_untouched(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and gradient._version == self.version and _storage_of(gradient) is self.storage()


class UnclearedGradientsProbe(Probe):
    name = "uncleared gradients"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._is_on = bool(self.plan.steps)
        self._parameters: weakref.WeakKeyDictionary[Optimizer, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._stepped: set[int] = set()
        """The `id` of each optimizer that has stepped since the last backward."""
        self._leftovers: dict[int, _Leftover] = {}
        """By the `id` of the parameter."""
        self._already_sampled: set[int] = set()
        """These parameters are ignored until the next planned step, so that ordinary steps stay cheap."""
        self._unconfirmed: Uncleared | None = None
        """A leftover from another optimizer's backward, to report at the next backward unless both have stepped."""
        self._backward_lines: tuple[str | None, str | None] = None, None
        self._step = 1

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        super().give_up(step, reason, rerun, due)
        self._is_on, self._leftovers = False, {}

    def backward_begins(self, backward: Backward) -> None:
        if not self._is_on:
            return
        self._step = backward.step
        # If both optimizers stepped after the same backward, the one that steps less often accumulates on purpose.
        if self._unconfirmed and len(self._stepped) == 1:
            self.emit(self._unconfirmed)
        self._unconfirmed = None
        if self.is_due(backward.step):
            self._already_sampled.clear()
            self.mark_done(backward.step)
        self._drop_touched_leftovers()
        if self._stepped:
            for optimizer, parameters in self._parameters.items():
                if id(optimizer) not in self._stepped:
                    self._add_leftovers([x for x in parameters if id(x) not in self._leftovers], "other optimizer")
            self._stepped.clear()
        if not self._leftovers:
            return
        self._backward_lines = find_running_lines()
        with self.isolated(backward.step):
            for leftover in self._leftovers.values():
                leftover.sample = _sample_gradient(leftover.parameter)
                leftover.was_never_zero = leftover.sample.any() & leftover.was_never_zero

    def backward_ends(self, backward: Backward) -> None:
        if not self._leftovers:
            return
        with self.isolated(backward.step):
            for key, leftover in list(self._leftovers.items()):
                gradient, sample = leftover.parameter.grad, _sample_gradient(leftover.parameter)
                if gradient is None or leftover.sample is None or sample.shape != leftover.sample.shape:
                    del self._leftovers[key]  # an optimizer has stepped inside backward, or FSDP has resharded
                    continue
                leftover.was_added_to = (sample != leftover.sample).any() | leftover.was_added_to
                leftover.sample, leftover.version = sample, gradient._version
                leftover.storage = weakref.ref(_storage_of(gradient))

    def update_begins(self, update: Update) -> None:
        if self._is_on and self._leftovers:
            self._report_leftovers(update.step, _model_parameters(update))

    def update_ends(self, update: Update) -> None:
        if self._is_on:
            self._record_step(update.optimizer, _model_parameters(update))

    def scaler_step_ends(self, optimizer: Optimizer) -> None:
        """Check skipped steps too, because an inf that is never cleared makes the scaler skip all later steps."""
        if self._is_on and id(optimizer) not in self._stepped:
            parameters = self._parameters.get(optimizer) or optimizer_tensors(optimizer)
            self._report_leftovers(self._step, parameters)
            self._record_step(optimizer, parameters)

    def _record_step(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
        self._parameters[optimizer] = parameters
        self._stepped.add(id(optimizer))
        self._add_leftovers(parameters, "last step")

    def _add_leftovers(self, parameters: list[torch.Tensor], left_by: LeftBy) -> None:
        for parameter in parameters:
            if id(parameter) not in self._already_sampled and (gradient := parameter.grad) is not None:
                storage = weakref.ref(_storage_of(gradient))
                self._leftovers[id(parameter)] = _Leftover(parameter, left_by, self._step, storage, gradient._version)

    def _drop_touched_leftovers(self) -> None:
        for key, leftover in list(self._leftovers.items()):
            if not leftover.is_untouched() or self._step - leftover.step > _MAX_IDLE_STEPS:
                del self._leftovers[key]
                if leftover.sample is not None:
                    self._already_sampled.add(key)

    def _report_leftovers(self, step: int, parameters: list[torch.Tensor]) -> None:
        leftovers = [self._leftovers.pop(id(x)) for x in parameters if id(x) in self._leftovers]
        sampled = [x for x in leftovers if x.sample is not None]
        if not sampled:
            return
        self._already_sampled.update(id(x.parameter) for x in sampled)
        with self.isolated(step):
            if not (applied := _find_applied(sampled)):
                return
            known = parameter_names()
            names = [known.get(id(x.parameter), f"a tensor of shape {list(x.parameter.shape)}") for x in applied]
            source, caller = self._backward_lines
            event = Uncleared(step=step, tensors=names, left_by=applied[0].left_by, source=source, caller=caller)
            if event.left_by == "last step":
                self.emit(event)
            else:
                self._unconfirmed = event


def _model_parameters(update: Update) -> list[torch.Tensor]:
    """Return the model's own parameters, into which backward accumulates even if the optimizer holds master weights."""
    return [x.held if x.parameter is None else x.parameter for x in update.trained.values()]


def _storage_of(gradient: torch.Tensor) -> object:
    """Identify a gradient by its storage, because torch refuses to swap a tensor that is weakly referenced."""
    local = local_tensor(gradient)
    return local.untyped_storage() if type(local) is torch.Tensor and local.layout == torch.strided else local


def _sample_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        return torch.zeros(0, device="cpu")
    gradient = local_tensor(parameter.grad).detach()
    if gradient.is_sparse:
        gradient = gradient.coalesce().values().sum(0)
    return sample_evenly(gradient, _SAMPLE_SIZE).real.to(torch.float64, copy=True)


def _find_applied(leftovers: list[_Leftover]) -> list[_Leftover]:
    """Return the leftovers that backward added to, unless the program has overwritten the gradients since."""
    rows = []
    for leftover in leftovers:
        then, now = leftover.sample, _sample_gradient(leftover.parameter)
        if then is not None and then.shape == now.shape:
            is_uncleared = torch.as_tensor(leftover.was_never_zero & leftover.was_added_to).double()
            sums = [(then * now).sum(), then.square().sum(), now.square().sum()]
            rows.append((leftover, stack_on_one_device([is_uncleared, *sums])))
    numbers = fetch([row for _, row in rows])
    uncleared = [(leftover, row) for (leftover, _), row in zip(rows, numbers, strict=True) if row[0]]
    product, then_squared, now_squared = (sum(row[column] for _, row in uncleared) for column in (1, 2, 3))
    # Both comparisons are false for an inf or a NaN, which also counts as uncleared.
    if now_squared == 0 or product < _MIN_COSINE * (then_squared * now_squared) ** 0.5:
        return []
    return [leftover for leftover, _ in uncleared]
