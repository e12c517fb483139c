"""Makes the reference follow a case's skipped steps and intended differences, so that the two can be compared."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.numerics.blame import ours, theirs
from convcheck.numerics.uncompiled import uncompiled
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.listener import Update
from convcheck.observe.models import dotted, named_modules
from convcheck.observe.trained import Adapter, held_tensors
from convcheck.trace.watch import ReplayedStep


class Replay(Intervention):
    def __init__(self, plan: list[ReplayedStep]) -> None:
        self._plan = {(entry.optimizer, entry.step): entry for entry in plan}
        self._to_freeze = {name for entry in plan for name in entry.frozen}
        self._replaces_clipping = any(entry.clips is not None for entry in plan)
        self._cancelled = False
        self._to_restore: dict[str, torch.Tensor] = {}
        self._in_step = False

    def install(self) -> None:
        """A hook cannot cancel a step, so each class's step is wrapped below the place where torch calls hooks."""
        with_hooks = Optimizer.profile_hook_step

        def cancellable(step: Callable[..., Any]) -> Callable[..., Any]:
            wrapped = uncompiled(ours(functools.partial(self._unless_cancelled, step)))
            return with_hooks(functools.wraps(step)(wrapped))

        Optimizer.profile_hook_step = staticmethod(cancellable)  # type: ignore[assignment]

    def _unless_cancelled(self, step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self._cancelled:
            return None
        outer, self._in_step = self._in_step, True
        try:
            return theirs(step, optimizer, *args, **kwargs)
        finally:
            self._in_step = outer

    def forward_begins(self, step: int, model: nn.Module) -> None:
        for path, module in named_modules(model) if self._to_freeze else ():
            for key, parameter in module.named_parameters(recurse=False):
                if dotted(path, key) in self._to_freeze:
                    parameter.requires_grad_(False)

    def clip_limit(self, limit: float) -> float:
        return math.inf if self._replaces_clipping else limit

    def prepare(self, update: Update) -> None:
        if (planned := self._plan.get((update.index, update.step))) is None:
            return
        for group, settings in zip(update.optimizer.param_groups, planned.groups, strict=False):
            for name, value in settings.items():
                if isinstance(group[name], torch.Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = tuple(value) if isinstance(value, list) else value
        replacing, self._replaces_clipping = self._replaces_clipping, False  # these calls are our own
        for kind, limit in planned.clips or []:
            if kind == "value":
                nn.utils.clip_grad_value_(held_tensors(update.optimizer), limit)
            else:
                nn.utils.clip_grad_norm_(held_tensors(update.optimizer), limit, float(kind.removesuffix("-norm")))
        self._replaces_clipping = replacing

    def suppresses(self, update: Update) -> bool:
        planned = self._plan.get((update.index, update.step))
        if planned is None or not planned.skipped:
            return False
        if self._in_step:  # it has just run its closure, and will leave alone any tensor without a gradient
            for tensor in held_tensors(update.optimizer):
                tensor.grad = None
        else:
            self._cancelled = True
        if isinstance(update.optimizer, Adapter):  # an update by hand cannot be cancelled, only undone
            self._to_restore = {name: entry.value.clone() for name, entry in update.trained.items()}
        return True

    def update_ends(self, update: Update) -> None:
        for name, value in self._to_restore.items():
            update.trained[name].value.copy_(value)
        self._cancelled, self._to_restore = False, {}
