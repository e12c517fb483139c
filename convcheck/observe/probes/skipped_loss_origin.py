"""Finds the origin of an inf or NaN loss that the program skips or exits on, without a rerun.

The model is called again on the same batch. The code between the model and the loss cannot be run again, so it is
traced in every step, but only in a program that tests its loss before `backward()`.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from convcheck.observe.dispatch_mode import OperatorMode
from convcheck.observe.last_batch import LastBatch, ModelCall
from convcheck.observe.listener import Backward, Update
from convcheck.observe.probes.base import Emit
from convcheck.observe.probes.non_finite_origin import NonFiniteOriginProbe
from convcheck.observe.skipped_losses import Skip, SkippedLosses
from convcheck.observe.source import list_program_lines
from convcheck.observe.tensors import leaves
from convcheck.observe.wrapping import Probing, entry_point
from convcheck.trace.events import MOST_SKIPPED_BATCHES, Origin
from convcheck.trace.run_plan import RunPlan


class SkippedLossOriginProbe(NonFiniteOriginProbe):
    def __init__(self, run_plan: RunPlan, emit: Emit, stop_run: Callable[[], object]) -> None:
        super().__init__(run_plan, emit)
        self._is_tracing = self._has_step_begun = True
        self._stop_run, self._step, self._pid = stop_run, 1, os.getpid()
        self._mode = OperatorMode(self._run_operator)
        self._last_batch = LastBatch(self._begin_forward)
        self._skips = SkippedLosses(self._last_batch)
        self._origin: Origin | None = None
        self._tests_its_loss = self._is_repeating = False
        if self.is_supported(1):
            self._skips.listen(self._note)
            self._last_batch.expect()
            atexit.register(self._at_exit)

    def _trace_if_due(self, step: int) -> None:
        """`_switch_mode` decides."""

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._step, self._pid = step, os.getpid()

    def program_moves_on(self) -> None:
        if not self._is_repeating and not Probing.active:
            self._mode.switch(False, above_others=True)

    def module_entered(self, module: nn.Module) -> None:
        self._sites.enter_module(module)
        self._switch_mode()

    def module_left(self) -> None:
        self._sites.leave_module()
        self._switch_mode()

    def _switch_mode(self) -> None:
        is_due = self._skips.is_open and (self._tests_its_loss or self._step == 1) and torch.is_grad_enabled()
        if is_due and not Probing.active and not self._is_in_model():
            self._mode.switch(True, above_others=True)

    def _is_in_model(self) -> bool:
        """A module without parameters may be a loss."""
        return bool(self._sites.modules) and next(self._sites.modules[0].parameters(), None) is not None

    def backward_begins(self, backward: Backward) -> None:
        self._skips.begin_backward()
        self._forget()

    def backward_ends(self, backward: Backward) -> None:
        self._sites.modules = []  # checkpointing ends a recomputation with an exception, so modules do not return
        self._last_batch.expect()

    def update_begins(self, update: Update) -> None:
        if self._skips.is_open:
            self.program_moves_on()
            self._skips.begin_update()
            self._last_batch.expect()

    def step_ends(self, step: int) -> None:
        self._step = step + 1

    def run_ends(self) -> None:
        """The origin is written as a part of each `SkippedLoss`."""

    def _forget(self) -> None:
        self._first.clear()
        self._sites.clear_nodes()

    def _note(self, tensor: torch.Tensor) -> None:
        with Probing():
            self._tests_its_loss |= tensor.numel() == 1
            self._skips.note(tensor, self._step)
        if self._skips.awaits_next_batch and not self._is_repeating:
            self._last_batch.expect()

    @entry_point
    def _begin_forward(self, model: nn.Module | None) -> None:
        if skip := self._skips.begin_forward(model):
            self._report_skip(skip)
            if skip.event.in_a_row >= MOST_SKIPPED_BATCHES:
                self._stop_run()

    def _at_exit(self) -> None:
        self.program_moves_on()
        # After a device-side assert every CUDA call raises, and that would bury the program's own traceback.
        with suppress(RuntimeError, OSError):
            if os.getpid() == self._pid and (skip := self._skips.end_run()) and skip.event.ends_run:
                self._report_skip(skip)

    def _report_skip(self, skip: Skip) -> None:
        if self._origin is None or skip.event.ends_run:
            self._origin = self._find_origin(skip) or self._origin
        self._forget()
        self.emit(replace(skip.event, origin=self._origin))

    def _find_origin(self, skip: Skip) -> Origin | None:
        origin = self._inherit(skip.losses)
        if not (origin and origin.from_finite) and self._last_batch.call:
            origin = self._repeat(self._last_batch.call) or origin
        return origin and replace(origin, step=skip.event.step)

    def _repeat(self, call: ModelCall) -> Origin | None:
        self._forget()
        outer, origin = self._sites.modules, None
        self._sites.modules, self._is_repeating = [], True
        with suppress(Exception), self._mode:  # a model that cannot run again only leaves the origin unknown
            origin = self._inherit(leaves(call.repeat()))
        self._sites.modules, self._is_repeating = outer, False
        return origin and origin.without_lines(list_program_lines())
