"""Lost updates: those too small to move a half-precision tensor."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from convcheck.numerics.operators import HALF
from convcheck.observe.inventory import Trained, held_tensors
from convcheck.observe.listener import Update
from convcheck.observe.measure import later, norm
from convcheck.observe.nested import leaves
from convcheck.observe.probes.base import NeedsRerun, Probe
from convcheck.observe.purity import from_library
from convcheck.trace.events import Updates


class LostUpdates(Probe):
    name = "updates"

    def update_begins(self, update: Update) -> None:
        if self.is_due(update.step) and any(entry.held.dtype in HALF for entry in update.trained.values()):
            with self.running(update.step):
                if not self.disposable and not from_library(inspect.unwrap(type(update.optimizer).step)):
                    raise NeedsRerun("the optimizer's step is the program's own code")
                self.emit(Updates(step=update.step, lost=_lost(update.optimizer, update.trained)))
            self.done(update.step)


def _lost(optimizer: Optimizer, trained: dict[str, Trained]) -> dict[str, float]:
    """Takes the coming step on an fp32 copy of the optimizer, and rounds the result as the real one will."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(torch.float32 if tensor.dtype in HALF else tensor.dtype, copy=True)

    copies = {id(tensor): widened(tensor) for tensor in held_tensors(optimizer)}
    for tensor in held_tensors(optimizer):
        if tensor.grad is not None:
            copies[id(tensor)].grad = widened(tensor.grad)
    state = {id(x): widened(x) for x in leaves(list(optimizer.state.values())) if isinstance(x, torch.Tensor)}
    duplicate: Any = object.__new__(type(optimizer))
    # A scheduler leaves a `step` on the instance that is bound to the original.
    own = {key: value for key, value in vars(optimizer).items() if key != "step" and not key.endswith("_hooks")}
    # The memo puts the copies wherever the optimizer, or one inside it, refers to the originals.
    vars(duplicate).update(copy.deepcopy(own, {id(optimizer): duplicate, **copies, **state}))
    duplicate._optimizer_step_pre_hooks, duplicate._optimizer_step_post_hooks = {}, {}
    duplicate.step()

    lost = {}
    for name, entry in trained.items():
        if entry.held.dtype in HALF:
            before, after = entry.held.detach(), copies[id(entry.held)]
            update = after - before.float()
            lost[name] = later(norm(update * (after.to(before.dtype) == before)) / norm(update).clamp_min(1e-30))
    return lost
