"""Dynamic loss scaling by GradScaler's default rule, for a program that has none.

Backward starts from a scaled seed, and each gradient is unscaled as it reaches its tensor. So the program never
meets a scaled gradient, wherever it clips, reduces or reads one.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from convcheck.observe.graph import nodes_of
from convcheck.observe.interventions.skipping import Skipping
from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import stack_on_one_device
from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import is_dtensor, local_tensor
from convcheck.observe.wrapping import Probing, around

_FIRST_SCALE, _GROWS_AFTER = 2.0**16, 2000
_LEAST_TRIAL = 2.0**-16


class ForcedScaling(Skipping):
    def __init__(self) -> None:
        super().__init__()
        self._scale, self._clean_steps = _FIRST_SCALE, 0
        self._has_optimizer = self._is_scaled = False
        self._models: WeakSet[nn.Module] = WeakSet()
        self._leaves: list[torch.Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self._overflowed: set[int] = set()
        """The tensors whose gradient was not finite after their last backward. Clipping by value would hide that."""
        self._must_back_off = False

    def install(self) -> None:
        super().install()

        @around("__init__", Optimizer)
        def built(original: Any, *args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            original(*args, **kwargs)

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._models.add(model)

    def seeds(self, roots: list[Any], seeds: list[Any], pending: PendingStep) -> list[Any]:
        self._is_scaled = not pending.scaled_loss and all(map(torch.is_tensor, roots))
        if not self._is_scaled:
            return seeds
        seeds = [torch.ones_like(root) if seed is None else seed for root, seed in zip(roots, seeds, strict=True)]
        reached = [node.variable for node in nodes_of(roots) if hasattr(node, "variable")]
        if not pending.backwards:
            self._follow_the_rule()
        while not self._has_optimizer and self._scale > _LEAST_TRIAL and self._would_overflow(roots, seeds, reached):
            self._scale /= 2
        # A reentrant checkpoint keeps its parameters out of the graph.
        held = (x for model in self._models for x in model.parameters() if x.requires_grad and x.is_leaf)
        self._leaves = list({id(x): x for x in (*reached, *held)}.values())
        # The step's losses are summed as they are scaled, and one scale stands for them all.
        pending.losses = [x * (self._scale / (pending.scale or 1)) for x in pending.losses]
        pending.scale = self._scale
        return [seed * self._scale for seed in seeds]

    def _follow_the_rule(self) -> None:
        if self._must_back_off:
            self._scale, self._clean_steps, self._must_back_off = self._scale / 2, 0, False
        elif self._clean_steps == _GROWS_AFTER:
            self._scale, self._clean_steps = self._scale * 2, 0
        self._clean_steps += 1

    def _would_overflow(self, roots: list[Any], seeds: list[Any], leaves: list[torch.Tensor]) -> bool:
        """An update by hand cannot be skipped without a trace in the program's own momentum, so it must not be."""
        Probing.active = True
        try:
            scaled = [seed * self._scale for seed in seeds]
            return bool(_not_finite(list(torch.autograd.grad(roots, leaves, scaled, True, allow_unused=True))))
        finally:
            Probing.active = False

    def backward_begins(self, backward: Backward) -> None:
        for leaf in self._leaves if self._is_scaled else ():
            self._hooks.append(leaf.register_hook(self._unscaled))  # type: ignore[no-untyped-call]
            hooks = leaf._backward_hooks or {}
            for key in list(hooks)[:-1]:  # the program's own come after it
                hooks[key] = hooks.pop(key)

    def _unscaled(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else gradient * (1 / self._scale)

    def backward_ends(self, backward: Backward) -> None:
        for hook in self._hooks:
            hook.remove()
        whole = [x for x in self._leaves if not is_dtensor(x)]
        found = {id(whole[at]) for at in _not_finite([x.grad for x in whole])}
        self._overflowed = (self._overflowed - set(map(id, self._leaves))) | found
        self._must_back_off |= bool(found)
        self._hooks, self._leaves = [], []

    def skips(self, update: Update) -> bool:
        held = optimizer_tensors(update.optimizer)
        overflowed = self._is_scaled and not self._overflowed.isdisjoint(map(id, held))
        if self._is_scaled and (shards := [x for x in held if is_dtensor(x)]):  # every rank must decide alike
            found = torch.tensor(float(overflowed or bool(_not_finite([x.grad for x in shards]))))
            found = found.to(local_tensor(shards[0]).device)
            torch.distributed.all_reduce(found)
            overflowed = bool(found)
        self._must_back_off |= overflowed
        return overflowed


def _not_finite(gradients: list[Any]) -> list[int]:
    """Their positions. A sum is not finite if any of its terms is not."""
    sums = {at: local_tensor(x).sum().real for at, x in enumerate(gradients) if x is not None}
    finite = stack_on_one_device(list(sums.values())).isfinite().tolist() if sums else []
    return [at for at, is_finite in zip(sums, finite, strict=True) if not is_finite]
