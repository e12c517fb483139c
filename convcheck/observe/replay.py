"""Makes the reference imitate a case, so that the two can be compared."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.inventory import held_tensors
from convcheck.observe.models import dotted, named_modules


class Replay:
    def __init__(self, plan: list[dict[str, Any]]) -> None:
        self._plan = {(entry["optimizer"], entry["step"]): entry for entry in plan}
        self._to_freeze = {name for entry in plan for name in entry.get("frozen", [])}
        self.replaces_clipping = any("clips" in entry for entry in plan)

    def before_forward(self, model: nn.Module) -> None:
        for path, module in named_modules(model) if self._to_freeze else ():
            for key, parameter in module.named_parameters(recurse=False):
                if dotted(path, key) in self._to_freeze:
                    parameter.requires_grad_(False)

    def force(self, optimizer: Optimizer, index: int, step: int) -> None:
        imitated = self._plan.get((index, step), {})
        for group, settings in zip(optimizer.param_groups, imitated.get("groups", []), strict=False):
            for name, value in settings.items():
                if isinstance(group[name], torch.Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = tuple(value) if isinstance(value, list) else value
        replacing, self.replaces_clipping = self.replaces_clipping, False
        for kind, limit in imitated.get("clips", []):
            if kind == "value":
                nn.utils.clip_grad_value_(held_tensors(optimizer), limit)
            else:
                nn.utils.clip_grad_norm_(held_tensors(optimizer), limit, float(kind.removesuffix("-norm")))
        self.replaces_clipping = replacing

    def suppress(self, optimizer: Optimizer, index: int, step: int) -> bool:
        if not self._plan.get((index, step), {}).get("skipped"):
            return False
        # A hook cannot cancel a step, but optimizers leave alone any tensor without a gradient, and its state too.
        for tensor in held_tensors(optimizer):
            tensor.grad = None
        return True
