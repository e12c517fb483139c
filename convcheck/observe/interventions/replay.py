"""Makes the reference repeat a case's skipped steps and intended differences, so that the two runs can be compared."""

from __future__ import annotations

import math

import torch
from torch import nn

from convcheck.observe.interventions.skipping import Skipping
from convcheck.observe.listener import Backward, Update
from convcheck.observe.model import join_names, named_modules
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.trace.run_plan import ReplayedStep


class Replay(Skipping):
    def __init__(self, plan: list[ReplayedStep]) -> None:
        super().__init__()
        self._plan = {(entry.optimizer, entry.step): entry for entry in plan}
        self._to_freeze = {name for entry in plan for name in entry.frozen}
        self._replaces_clipping = any(entry.clips is not None for entry in plan)
        self._overflowing_steps = {entry.step for entry in plan if entry.overflows}

    def forward_begins(self, step: int, model: nn.Module) -> None:
        for path, module in named_modules(model) if self._to_freeze else ():
            for key, parameter in module.named_parameters(recurse=False):
                if join_names(path, key) in self._to_freeze:
                    parameter.requires_grad_(False)

    def backward_begins(self, backward: Backward) -> None:
        for root in backward.roots if backward.step in self._overflowing_steps else ():
            if torch.is_tensor(root) and root.requires_grad:
                # Unlike inf, NaN survives a division or a clamp, so it shows in any state that takes it in.
                root.register_hook(lambda gradient: gradient * math.nan)  # type: ignore[no-untyped-call]

    def adjust_clip_limit(self, limit: float) -> float:
        return math.inf if self._replaces_clipping else limit

    def prepare_update(self, update: Update) -> None:
        if (planned := self._plan.get((update.index, update.step))) is None:
            return
        for group, settings in zip(update.optimizer.param_groups, planned.groups, strict=False):
            for name, value in settings.items():
                if isinstance(group[name], torch.Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = tuple(value) if isinstance(value, list) else value
        replacing, self._replaces_clipping = self._replaces_clipping, False  # so that these calls keep their limits
        for kind, limit in planned.clips or []:
            if kind == "value":
                nn.utils.clip_grad_value_(optimizer_tensors(update.optimizer), limit)
            else:
                nn.utils.clip_grad_norm_(optimizer_tensors(update.optimizer), limit, float(kind.removesuffix("-norm")))
        self._replaces_clipping = replacing

    def should_skip(self, update: Update) -> bool:
        planned = self._plan.get((update.index, update.step))
        return planned is not None and planned.skipped
