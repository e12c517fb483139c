"""Loss scaling: none, static or dynamic, behind GradScaler's interface."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

import convcheck
from convcheck.suite.schema import Options


class StaticScaler(torch.amp.GradScaler):
    """A fixed scale. Like apex's, it never skips a step. torch sees it as switched off, so it reports itself."""

    def __init__(self, device: str, factor: float) -> None:
        super().__init__(device, enabled=False)
        self._factor = factor

    def scale(self, outputs: Any) -> Any:
        return outputs * self._factor

    def unscale_(self, optimizer: Optimizer) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, 1 / self._factor)
        convcheck.log_scale(self._factor)


class DynamicScaler(torch.amp.GradScaler):
    """torch's own, but willing to unscale the fp16 gradients of a model that has no master weights."""

    def _unscale_grads_(self, optimizer: Optimizer, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)


def build(options: Options, device: str) -> torch.amp.GradScaler:
    scale = options.resolved_scale
    if scale == "dynamic":
        return DynamicScaler(device, init_scale=options.initial_scale, growth_interval=options.growth_interval)
    return torch.amp.GradScaler(device, enabled=False) if scale == 1 else StaticScaler(device, float(scale))
