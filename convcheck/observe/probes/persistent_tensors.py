"""Two probes of the tensors that persist from step to step: master weights, optimizer state and constants.

A fault in how they are stored can take thousands of steps to show in the loss, so they are inspected directly.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from convcheck.core.formats import HALF_DTYPES
from convcheck.observe.listener import Update
from convcheck.observe.measure import find_coarsest_dtype, later, relative_error
from convcheck.observe.model import join_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.trained import TrainedTensor, unwrap_optimizer
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import dtype_name, is_float
from convcheck.trace.events import Masters
from convcheck.trace.run_plan import RunPlan
from convcheck.trace.shadow_events import PersistentDtypes, StoredDtype


class MasterWeightsProbe(Probe):
    """Measures whether updates to fp32 master weights reach the half-precision parameters of the model."""

    name = "masters"

    def update_begins(self, update: Update) -> None:
        if self.is_due(update.step) and (masters := _find_masters(update)):
            with self.isolated(update.step):
                errors = {name: later(_distance_from_master(trained)) for name, trained in masters.items()}
                self.emit(Masters(step=update.step, apart=errors))
            self.mark_done(update.step)


class StoredDtypesProbe(Probe):
    """Records the dtypes of optimizer state and of constants, and the coarsest dtype that holds their values."""

    name = "lasting"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._probed_step = 0
        """The latest probed step. Any other optimizer that updates in that step is probed too."""
        self._state_dtypes_before: dict[str, str] = {}
        self._initial_tensors: dict[int, dict[str, weakref.ref[torch.Tensor]]] = {}
        """The buffers and tensor attributes that each module had before its first forward, by the module's `id`."""

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if not self.plan.steps or self._probed_step:
            return
        # A tensor that a forward stores on a module is an activation or a cache, and rightly has the forward's dtype.
        for module in model.modules():
            if id(module) not in self._initial_tensors:
                tensors = vars(module) | module._buffers
                references = {key: weakref.ref(x) for key, x in tensors.items() if x is not None and is_float(x)}
                self._initial_tensors[id(module)] = references

    def update_begins(self, update: Update) -> None:
        if self.is_due(update.step) or update.step == self._probed_step:
            self._probed_step = update.step
            with self.isolated(update.step):
                # Measured before the update, because the program may have rounded the state after the last one.
                state = _collect_state(update)
                self._state_dtypes_before = {key: find_coarsest_dtype(tensors) for key, tensors in state.items()}

    def update_ends(self, update: Update) -> None:
        if update.step != self._probed_step:
            return
        with self.isolated(update.step):
            state = {
                key: StoredDtype(
                    dtype=_stored_dtype(tensors),
                    holds=self._state_dtypes_before.get(key) or find_coarsest_dtype(tensors),
                )
                for key, tensors in _collect_state(update).items()
                if not _is_copy_of_half_values(tensors)
            }
            constants = {
                name: StoredDtype(dtype=dtype_name(x.dtype), holds=find_coarsest_dtype([x]))
                for name, x in self._find_constants(update)
            }
            self.emit(PersistentDtypes(step=update.step, optimizer=update.index, state=state, constants=constants))
        self.mark_done(update.step)

    def _find_constants(self, update: Update) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors that modules have held since before their first forward."""
        for path, module in update.modules.items():
            for key, reference in self._initial_tensors.get(id(module), {}).items():
                tensor = reference()
                if tensor is not None and id(getattr(module, key, None)) == id(tensor):
                    yield join_names(path, key), tensor


def _find_masters(update: Update) -> dict[str, TrainedTensor]:
    """Return the trained tensors for which the optimizer holds a copy, and not the model's own parameter."""
    return {name: x for name, x in update.trained.items() if x.parameter is not None and x.parameter is not x.held}


def _distance_from_master(trained: TrainedTensor) -> torch.Tensor:
    copy = trained.copy_of_master
    return relative_error(copy, trained.value.reshape(-1).to(copy))


def _collect_state(update: Update) -> dict[str, list[torch.Tensor]]:
    """Group the optimizer's state tensors by key, such as `exp_avg`. Scalars such as the step count are left out."""
    by_key: dict[str, list[torch.Tensor]] = {}
    for state in unwrap_optimizer(update.optimizer).state.values():
        for key, value in state.items() if isinstance(state, dict) else ():
            if is_float(value := local_tensor(value)) and value.ndim:
                by_key.setdefault(str(key), []).append(value)
    return by_key


def _is_copy_of_half_values(state: list[torch.Tensor]) -> bool:
    """Detect fp32 state that fits in half precision right after an update, such as a copy of an autocast gradient."""
    return _stored_dtype(state) not in HALF_DTYPES and find_coarsest_dtype(state) in HALF_DTYPES


def _stored_dtype(tensors: list[torch.Tensor]) -> str:
    """Return the coarsest of the tensors' dtypes."""
    return dtype_name(max((x.dtype for x in tensors), key=lambda dtype: torch.finfo(dtype).eps))
