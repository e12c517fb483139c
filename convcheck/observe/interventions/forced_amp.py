"""Runs each outermost forward of an fp32 program under autocast, and returns its outputs to the program in fp32."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from convcheck.core.formats import FORMATS, name_of
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.interventions.forced_scaling import ForcedScaling
from convcheck.observe.listener import Update
from convcheck.observe.numerics.cuda_lists import follow_cuda_lists
from convcheck.observe.objects import widen_to_fp32
from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.wrapping import module_hook
from convcheck.trace.events import FORCED_AMP, FORCED_FROM_STEP, Step


class _Outermost(threading.local):
    module: nn.Module | None = None
    calls = 0
    """The number of nested calls of `module`, which may call itself."""
    autocast: Any = None


class ForcedAutocast(Intervention):
    def __init__(self, precision: str, until_backward: bool = False) -> None:
        self._until_backward = until_backward
        self._dtype = getattr(torch, FORMATS[precision].dtype)
        self._open = _Outermost()

    def install(self) -> None:
        self._library = follow_cuda_lists()  # the user asks whether the format is safe on a GPU
        nn.modules.module.register_module_forward_pre_hook(module_hook(self._enter))
        nn.modules.module.register_module_forward_hook(module_hook(self._leave), always_call=True)

    def _enter(self, module: nn.Module, args: Any) -> None:
        state = self._open
        if state.module is not None:
            state.calls += module is state.module
        # A loss or a transform has no parameters, and stays in fp32. A checkpoint recomputes under autocast.
        elif (first := next(module.parameters(), None)) is not None and _can_enable_autocast(first.device.type):
            state.module, state.calls = module, 1
            state.autocast = torch.autocast(first.device.type, self._dtype)
            state.autocast.__enter__()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        state = self._open
        state.calls -= module is state.module
        if module is not state.module or state.calls:
            return None
        state.module = None
        if self._until_backward and torch.is_grad_enabled():
            return None
        self._end_autocast()
        return widen_to_fp32(output)

    def adjust_grad_outputs(self, roots: list[Any], seeds: list[Any], pending: PendingStep) -> list[Any]:
        self._end_autocast()
        return seeds

    def prepare_update(self, update: Update) -> None:
        self._end_autocast()  # a program may take its gradients without calling `backward`

    def _end_autocast(self) -> None:
        state = self._open
        if state.module is None and state.autocast is not None:
            state.autocast.__exit__(None, None, None)
            state.autocast = None


class AutocastIfFp32(ForcedAutocast):
    """Leaves the first step as it is, and forces the precision from then on if that step had no low precision."""

    def __init__(self, precision: str, note: Callable[[dict[str, str | int]], None]) -> None:
        super().__init__(precision)
        self._precision, self._note = precision, note
        self._is_decided = False
        self.scaling = ForcedScaling()
        """It must be installed from the start, if the precision needs it."""
        self.scaling.is_on = False

    def install(self) -> None:
        """Nothing is changed before the first step has ended."""

    def update_recorded(self, record: Step) -> None:
        used = {name_of(dtype) for dtype in record.compute or record.elements}
        if not self._is_decided and used <= {"fp32", "tf32", name_of("float64")}:
            super().install()
            self.scaling.is_on = True
            self._note({FORCED_AMP: self._precision, FORCED_FROM_STEP: record.step + 1})
        self._is_decided = True


def _can_enable_autocast(device: str) -> bool:
    return torch.amp.autocast_mode.is_autocast_available(device) and not torch.is_autocast_enabled(device)
