"""Lost updates: those too small to move a half-precision tensor, and those that never leave its master."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from convcheck.numerics.kernels import HALF
from convcheck.observe.inventory import Trained, held_tensors
from convcheck.observe.measure import norm, relative_error
from convcheck.observe.nested import leaves
from convcheck.observe.probes.purity import from_library


def is_torchs_own(optimizer: Optimizer) -> bool:
    return from_library(inspect.unwrap(type(optimizer).step))


def probe(optimizer: Optimizer, trained: dict[str, Trained]) -> dict[str, torch.Tensor]:
    """Takes the coming step on an fp32 copy of the optimizer, and rounds the result as the real one will."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(torch.float32 if tensor.dtype in HALF else tensor.dtype, copy=True)

    copies = {id(tensor): widened(tensor) for tensor in held_tensors(optimizer)}
    for tensor in held_tensors(optimizer):
        if tensor.grad is not None:
            copies[id(tensor)].grad = widened(tensor.grad)
    state = {id(x): widened(x) for x in leaves(list(optimizer.state.values())) if isinstance(x, torch.Tensor)}
    twin: Any = object.__new__(type(optimizer))
    # A scheduler leaves a `step` on the instance that is bound to the original.
    own = {key: value for key, value in vars(optimizer).items() if key != "step" and not key.endswith("_hooks")}
    # The memo puts the copies wherever the optimizer, or one inside it, refers to the originals.
    vars(twin).update(copy.deepcopy(own, {id(optimizer): twin, **copies, **state}))
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    twin.step()

    lost = {}
    for name, entry in trained.items():
        if entry.held.dtype in HALF:
            before, after = entry.held.detach(), copies[id(entry.held)]
            update = after - before.float()
            lost[name] = norm(update * (after.to(before.dtype) == before)) / norm(update).clamp_min(1e-30)
    return lost


def apart_from_masters(trained: dict[str, Trained]) -> dict[str, torch.Tensor]:
    return {
        name: relative_error(entry.parameter.detach().reshape(-1), entry.value.reshape(-1).to(entry.parameter))
        for name, entry in trained.items()
        if entry.parameter is not None and entry.parameter is not entry.held
    }
