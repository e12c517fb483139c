"""Adds dynamic loss scaling, with GradScaler's default settings, to a program that has none.

Backward starts from a scaled gradient, and each parameter's gradient is unscaled as soon as it is computed. So the
program never handles a scaled gradient, wherever it clips, reduces or reads one.
"""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.observe.graph import nodes_of
from convcheck.observe.interventions.skipping import Skipping
from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import find_non_finite
from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import is_dtensor, local_tensor
from convcheck.observe.wrapping import Probing

_INITIAL_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000
_MIN_TRIAL_SCALE = 2.0**-16


class ForcedScaling(Skipping):
    def __init__(self, initial_scale: float | None = None) -> None:
        super().__init__()
        self._scale, self._clean_steps = initial_scale or _INITIAL_SCALE, 0
        self.is_on = True
        self._has_optimizer = self._is_scaled = False
        self._models: Any = WeakIdKeyDictionary()
        self._leaves: list[torch.Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self._overflowed: set[int] = set()
        """The ids of tensors whose gradient was not finite after backward. Clipping by value would later hide that."""
        self._must_back_off = False

    def optimizer_built(self) -> None:
        self._has_optimizer = True

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._models[model] = True

    def adjust_grad_outputs(self, roots: list[Any], seeds: list[Any], pending: PendingStep) -> list[Any]:
        self._is_scaled = self.is_on and not pending.is_loss_scaled and all(map(torch.is_tensor, roots))
        if not self._is_scaled:
            return seeds
        seeds = [torch.ones_like(root) if seed is None else seed for root, seed in zip(roots, seeds, strict=True)]
        reached = [node.variable for node in nodes_of(roots) if hasattr(node, "variable")]
        if not pending.backwards:
            self._update_scale()
        while (
            not self._has_optimizer and self._scale > _MIN_TRIAL_SCALE and self._would_overflow(roots, seeds, reached)
        ):
            self._scale /= 2
        # A reentrant checkpoint keeps its parameters out of the graph.
        held = (x for model in self._models for x in model.parameters() if x.requires_grad and x.is_leaf)
        self._leaves = list({id(x): x for x in (*reached, *held)}.values())
        # The trace has one scale for each step, so the step's earlier losses are converted to the current one.
        pending.losses = [x * (self._scale / (pending.scale or 1)) for x in pending.losses]
        pending.scale = self._scale
        return [seed * self._scale for seed in seeds]

    def _update_scale(self) -> None:
        if self._must_back_off:
            self._scale, self._clean_steps, self._must_back_off = self._scale / 2, 0, False
        elif self._clean_steps == _GROWTH_INTERVAL:
            self._scale, self._clean_steps = self._scale * 2, 0
        self._clean_steps += 1

    def _would_overflow(self, roots: list[Any], seeds: list[Any], leaves: list[torch.Tensor]) -> bool:
        """Run a trial backward, because an overflow in a manual update would leave inf in the program's momentum."""
        with Probing():
            scaled = [seed * self._scale for seed in seeds]
            return bool(find_non_finite(list(torch.autograd.grad(roots, leaves, scaled, True, allow_unused=True))))

    def backward_begins(self, backward: Backward) -> None:
        for leaf in self._leaves if self._is_scaled else ():
            self._hooks.append(leaf.register_hook(self._unscale))  # type: ignore[no-untyped-call]
            hooks = leaf._backward_hooks or {}
            for key in list(hooks)[:-1]:  # moves the program's own hooks after this one
                hooks[key] = hooks.pop(key)

    def _unscale(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient if gradient is None or _is_inside_autograd_grad() else gradient * (1 / self._scale)

    def backward_ends(self, backward: Backward) -> None:
        for hook in self._hooks:
            hook.remove()
        whole = [x for x in self._leaves if not is_dtensor(x)]
        found = {id(whole[at]) for at in find_non_finite([x.grad for x in whole])}
        self._overflowed = (self._overflowed - set(map(id, self._leaves))) | found
        self._must_back_off |= bool(found)
        self._hooks, self._leaves = [], []

    def should_skip(self, update: Update) -> bool:
        held = optimizer_tensors(update.optimizer)
        overflowed = self._is_scaled and not self._overflowed.isdisjoint(map(id, held))
        if self._is_scaled and (shards := [x for x in held if is_dtensor(x)]):  # every rank must decide alike
            found = torch.tensor(float(overflowed or bool(find_non_finite([x.grad for x in shards]))))
            found = found.to(local_tensor(shards[0]).device)
            torch.distributed.all_reduce(found)
            overflowed = bool(found)
        self._must_back_off |= overflowed
        return overflowed


def _is_inside_autograd_grad() -> bool:
    """A custom backward may call `autograd.grad`, as an adjoint solver does. Its results reach the hook again later."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return next((x.co_name for x in codes if x.co_filename == torch.autograd.__file__), None) == "grad"
