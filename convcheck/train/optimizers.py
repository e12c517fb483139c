"""The recipe's optimizer and learning-rate schedule."""

from __future__ import annotations

import math
from typing import Any

from torch import nn, optim

from convcheck.suite.schema import Recipe

_KERNELS: dict[str | None, dict[str, bool]] = {
    None: {},
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


def build(recipe: Recipe, model: nn.Module, kernel: str | None) -> optim.Optimizer:
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, **_KERNELS[kernel]}
    if recipe.optimizer == "sgd":
        return optim.SGD(model.parameters(), momentum=recipe.momentum, **shared)
    kind = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
    return kind(model.parameters(), betas=recipe.betas, eps=recipe.eps, **shared)


def schedule(recipe: Recipe, steps: int, optimizer: optim.Optimizer) -> optim.lr_scheduler.LRScheduler:
    def factor(done: int) -> float:
        if done < recipe.warmup_steps:
            return (done + 1) / recipe.warmup_steps
        progress = (done - recipe.warmup_steps) / max(steps - recipe.warmup_steps, 1)
        decays = {
            "none": 1.0,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "step": 0.1 ** int(progress * 3),
        }
        # The C library's cosine differs in its last bit between machines.
        return round(decays[recipe.decay], 12)

    return optim.lr_scheduler.LambdaLR(optimizer, factor)
