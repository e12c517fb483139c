"""Lost updates: those too small to move a half-precision tensor, and those that never leave its master."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from convcheck.numerics.kernels import HALF
from convcheck.observe.inventory import Trained, held_tensors
from convcheck.observe.measure import norm, relative_error
from convcheck.observe.nested import map_tensors


def probe(optimizer: Optimizer, trained: dict[str, Trained]) -> dict[str, torch.Tensor]:
    """Takes the coming step on an fp32 copy of the optimizer, and rounds the result as the real one will."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(torch.float32 if tensor.dtype in HALF else tensor.dtype, copy=True)

    copies = {id(tensor): widened(tensor) for tensor in held_tensors(optimizer)}
    twin: Any = object.__new__(type(optimizer))
    # A scheduler leaves a `step` on the instance that is bound to the original.
    vars(twin).update({key: copy.copy(value) for key, value in vars(optimizer).items() if not callable(value)})
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    twin.param_groups = [{**x, "params": [copies[id(p)] for p in x["params"]]} for x in optimizer.param_groups]
    twin.state = defaultdict(dict)
    for tensor in held_tensors(optimizer):
        if tensor.grad is not None:
            copies[id(tensor)].grad = widened(tensor.grad)
        if tensor in optimizer.state:
            twin.state[copies[id(tensor)]] = map_tensors(widened, optimizer.state[tensor])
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
