"""Finds the models that a program was going to train, and that no judged step has touched."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from convcheck.observe.inventory import Inventory
from convcheck.observe.models import find_roots
from convcheck.observe.trained import held_tensors


def unjudged_models(judged: list[Inventory], idle: Iterable[Optimizer], running: nn.Module | None) -> list[str]:
    """`idle` optimizers have never stepped. `running` is the model whose backward was about to begin."""
    known = {id(p) for inventory in judged for module in inventory.modules.values() for p in module.parameters(False)}
    waiting = {id(tensor) for optimizer in idle for tensor in held_tensors(optimizer)}
    if running is not None:
        waiting |= {id(p) for p in running.parameters() if p.requires_grad}
    if not (waiting := waiting - known):
        return []
    names = []
    for root in sorted(find_roots(), key=lambda root: len(list(root.modules()))):  # a model before its wrappers
        if own := [p for p in root.parameters() if id(p) in waiting]:
            waiting -= set(map(id, own))
            names.append(f"{type(root).__name__} ({sum(p.numel() for p in own):,} parameters)")
    return names
