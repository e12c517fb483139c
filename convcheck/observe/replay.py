"""Makes the reference imitate a case's skipped steps and learning rates, so that the two can be compared."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from convcheck.observe.inventory import held_tensors
from convcheck.trace.watch import Watch


def entry(watch: Watch, optimizer: int, step: int) -> dict[str, Any]:
    return next((x for x in watch.replay if x["optimizer"] == optimizer and x["step"] == step), {})


def force(optimizer: Optimizer, imitated: dict[str, Any]) -> None:
    for group, settings in zip(optimizer.param_groups, imitated.get("groups", []), strict=False):
        for name, value in settings.items():
            if isinstance(group[name], torch.Tensor):
                group[name].fill_(value)
            else:
                group[name] = tuple(value) if isinstance(value, list) else value


def suppress(optimizer: Optimizer, imitated: dict[str, Any]) -> bool:
    if not imitated.get("skipped"):
        return False
    # A hook cannot cancel a step, but optimizers leave alone any tensor without a gradient, and its state too.
    for tensor in held_tensors(optimizer):
        tensor.grad = None
    return True
