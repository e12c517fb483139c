"""How precisely optimizer state and constants are kept. A coarser format may take thousands of steps to show."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator
from weakref import ref

import torch
from torch import nn

from convcheck.core.formats import HALF_DTYPES
from convcheck.observe.listener import Update
from convcheck.observe.measure import find_coarsest_dtype
from convcheck.observe.model import join_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.trained import unwrap_optimizer
from convcheck.observe.shadow.call import is_float
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import HALF, dtype_name
from convcheck.trace.shadow_events import Kept, Lasting
from convcheck.trace.watch import Watch


class LastingTensors(Probe):
    name = "lasting"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._step = 0
        """The last that was probed, in which further optimizers have their turn."""
        self._holds: dict[str, str] = {}
        self._built_with: dict[int, dict[str, ref[torch.Tensor]]] = {}

    def forward_begins(self, step: int, model: nn.Module) -> None:
        # What a forward leaves on a module is an activation or a cache, and rightly has the forward's dtype.
        for module in model.modules() if self.plan.steps and not self._step else ():
            if id(module) not in self._built_with:
                own = vars(module) | module._buffers
                self._built_with[id(module)] = {key: ref(x) for key, x in own.items() if x is not None and is_float(x)}

    def update_begins(self, update: Update) -> None:
        if self.is_due(update.step) or update.step == self._step:
            self._step = update.step
            with self.running(update.step):
                # As the step finds it, since the program may have rounded it after the last.
                self._holds = {key: find_coarsest_dtype(tensors) for key, tensors in _state(update).items()}

    def update_ends(self, update: Update) -> None:
        if update.step != self._step:
            return
        with self.running(update.step):
            state = {
                key: Kept(dtype=_coarsest(tensors), holds=self._holds.get(key) or find_coarsest_dtype(tensors))
                for key, tensors in _state(update).items()
                if not _is_copied(tensors)
            }
            constants = {
                name: Kept(dtype=_coarsest([x]), holds=find_coarsest_dtype([x])) for name, x in self._constants(update)
            }
            copies = update.step >= max(self.plan.steps) and _has_half_copies(update)
            self.emit(
                Lasting(step=update.step, optimizer=update.index, state=state, constants=constants, half_copies=copies)
            )
        self.done(update.step)

    def _constants(self, update: Update) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in update.modules.items():
            for key, first in self._built_with.get(id(module), {}).items():
                tensor = first()
                if tensor is not None and id(getattr(module, key, None)) == id(tensor):
                    yield join_names(path, key), tensor


def _state(update: Update) -> dict[str, list[torch.Tensor]]:
    by_key: dict[str, list[torch.Tensor]] = {}
    for state in unwrap_optimizer(update.optimizer).state.values():
        for key, value in state.items() if isinstance(state, dict) else ():
            if (
                is_float(value := local_tensor(value)) and value.ndim
            ):  # a count of steps is exact in any format, up to a point
                by_key.setdefault(str(key), []).append(value)
    return by_key


def _is_copied(fresh: list[torch.Tensor]) -> bool:
    """What an fp32 update leaves in half-precision values is a copy, such as of a gradient that autocast rounded."""
    return _coarsest(fresh) not in HALF_DTYPES and find_coarsest_dtype(fresh) in HALF_DTYPES


def _coarsest(tensors: list[torch.Tensor]) -> str:
    return dtype_name(max((x.dtype for x in tensors), key=lambda dtype: torch.finfo(dtype).eps))


def _has_half_copies(update: Update) -> bool:
    shapes = {local_tensor(entry.held).shape for entry in update.trained.values()}
    with_masters = [
        x.parameter for x in update.trained.values() if x.parameter is not None and x.parameter is not x.held
    ]
    spared = {id(x) for parameter in with_masters for x in (parameter, parameter.grad)}
    everything = gc.get_objects()
    tensors = itertools.compress(everything, map({torch.Tensor, nn.Parameter}.__contains__, map(type, everything)))
    return any(x.dtype in HALF and is_float(x) and x.shape in shapes and id(x) not in spared for x in tensors)
