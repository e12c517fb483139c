"""Numbers a program's optimizers by their first step, and follows each through a resume that rebuilds it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.inventory import Inventory, held_tensors
from convcheck.observe.measure import relative_error


@dataclass
class Known:
    index: int
    optimizer: weakref.ref[Optimizer]
    inventory: Inventory
    rebuilt: bool = False
    described: bool = False
    before: dict[str, torch.Tensor] = field(default_factory=dict)
    """The weights before the step. The memory is kept from step to step."""


class Optimizers:
    def __init__(self) -> None:
        self.known: list[Known] = []
        self._prefixes: dict[int, str] = {}

    def find(self, optimizer: Optimizer, step: int, last_run: nn.Module | None) -> Known:
        known = next((known for known in self.known if known.optimizer() is optimizer), None)
        if known and known.inventory.identity == [id(tensor) for tensor in held_tensors(optimizer)]:
            return known
        if known is None and step > 0:
            known = next((old for old in self.known if _succeeds(optimizer, old)), None)
        if known is None:
            self.known.append(
                Known(len(self.known), weakref.ref(optimizer), Inventory(optimizer, self._prefixes, last_run))
            )
            return self.known[-1]
        # The rebuilt models take the names of the ones they replace.
        old_prefixes = [self._prefixes[id(root)] for root in known.inventory.roots]
        new_roots = Inventory(optimizer, {}, last_run).roots
        self._prefixes.update((id(root), prefix) for root, prefix in zip(new_roots, old_prefixes, strict=False))
        inventory, rebuilt = Inventory(optimizer, self._prefixes, last_run), known.optimizer() is not optimizer
        self.known[known.index] = Known(known.index, weakref.ref(optimizer), inventory, rebuilt)
        return self.known[known.index]


def _succeeds(optimizer: Optimizer, old: Known) -> bool:
    """Whether the optimizer carries on from the old one, rather than training another model of the same shape."""
    new = held_tensors(optimizer)
    previous = {id(entry.held): entry.held for entry in old.inventory.trained.values()}
    before = [previous[key] for key in old.inventory.identity if key in previous]
    if [x.shape for x in new] != [x.shape for x in before]:
        return False
    largest = max(range(len(new)), key=lambda at: new[at].numel())
    return old.optimizer() is None or bool(relative_error(new[largest].cpu(), before[largest].cpu()) < 0.5)
