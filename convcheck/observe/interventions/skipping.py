"""The base class of interventions that make an optimizer skip an update."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.listener import Update
from convcheck.observe.recording.trained import OptimizerAdapter, optimizer_tensors
from convcheck.observe.wrapping import entry_point, pass_through, uncompiled


class Skipping(Intervention):
    def __init__(self) -> None:
        self._cancelled = self._in_step = False
        self._to_restore: dict[str, torch.Tensor] = {}

    def should_skip(self, update: Update) -> bool:
        raise NotImplementedError

    def install(self) -> None:
        """Wrap each optimizer's `step` inside torch's own hook wrapper, because a hook cannot cancel a step."""
        with_hooks = Optimizer.profile_hook_step

        def cancellable(step: Callable[..., Any]) -> Callable[..., Any]:
            wrapped = uncompiled(entry_point(functools.partial(self._unless_cancelled, step)))
            return with_hooks(functools.wraps(step)(wrapped))

        Optimizer.profile_hook_step = staticmethod(cancellable)  # type: ignore[assignment]

    def _unless_cancelled(self, step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self._cancelled:
            return None
        outer, self._in_step = self._in_step, True
        try:
            return pass_through(step, optimizer, *args, **kwargs)
        finally:
            self._in_step = outer

    def cancel_update(self, update: Update) -> bool:
        if not self.should_skip(update):
            return False
        if self._in_step:  # the optimizer has just run its closure, and will ignore tensors without a gradient
            for tensor in optimizer_tensors(update.optimizer):
                tensor.grad = None
        else:
            self._cancelled = True
        if isinstance(update.optimizer, OptimizerAdapter):  # a manual update cannot be cancelled, only undone
            self._to_restore = {name: entry.value.clone() for name, entry in update.trained.items()}
        return True

    def update_ends(self, update: Update) -> None:
        for name, value in self._to_restore.items():
            update.trained[name].value.copy_(value)
        self._cancelled, self._to_restore = False, {}
