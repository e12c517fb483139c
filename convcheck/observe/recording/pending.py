"""Collects what the program does between two updates: its losses, batches, loss scale, clipping and zero_grad calls."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.measure import later
from convcheck.observe.recording.sketches import Batch, add_batch, sketch_targets
from convcheck.observe.recording.targets import Target
from convcheck.observe.recording.trained import TrainedTensor
from convcheck.observe.shards import is_dtensor, local_loss, local_tensor
from convcheck.observe.source import find_running_call
from convcheck.trace.events import Call, Clip, Scaler, Step

CLIPPING_FUNCTIONS = {
    "clip_grad_norm_": "max_norm",
    "clip_grads_with_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
}
"""The functions of `torch.nn.utils` that `add_clip` records, each with the name of its limit."""


@dataclass
class PendingStep:
    backwards: int = 0
    zero_grads: list[tuple[Optimizer | nn.Module, int, Call | None]] = field(default_factory=list)
    """For each call of zero_grad: its owner, the number of backward passes before it, and its line."""
    calls: dict[str, Call | None] = field(default_factory=dict)
    """The lines that called `step`, `zero_grad` and the scaler's `update`."""
    losses: list[torch.Tensor] = field(default_factory=list)
    loss_factor: torch.Tensor | None = None
    """The constant that the loss was last multiplied by, which may be an unreported loss scale."""
    gradient_factor: float | None = None
    scale: torch.Tensor | float | None = None
    scaler: Scaler | None = None
    is_loss_scaled: bool = False
    """Whether a GradScaler has scaled a loss since the last backward."""
    is_unscaled: bool = False
    clips: list[Clip] = field(default_factory=list)
    compute: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Multiply-adds of matmuls, convolutions and attention, by dtype."""
    elements: Counter[str] = field(default_factory=Counter)
    """The number of gradient elements by dtype, which gives the precision when no matmul was observed."""
    data: Batch = field(default_factory=dict)
    targets: Batch = field(default_factory=dict)
    recomputed: list[nn.Module] = field(default_factory=list)
    eval_modules: list[tuple[str, nn.Module]] | None = None
    update: Step | None = None
    """The step's event as far as it was measured when the update began."""

    def add_backward(self, roots: list[Any], seeds: list[Any], batch: Batch) -> None:
        self.backwards += 1
        if self.update is None:  # a line search reevaluates its closure, and only the first evaluation counts
            for root, seed in zip(roots, seeds, strict=False):
                if isinstance(root, torch.Tensor) and root.numel() == 1:
                    self._add_loss(root, seed)
            add_batch(self.data, batch)
        self.is_loss_scaled = False

    def count_cleared_backwards(self, optimizer: Optimizer, trained: dict[str, TrainedTensor]) -> int:
        """Return the number of this step's backward passes whose gradients a zero_grad discarded.

        A zero_grad after the last backward does not count, because the program then sets the gradients itself.
        """
        for owner, backwards, call in reversed(self.zero_grads):
            if backwards < self.backwards and _clears_gradients_of(owner, optimizer, trained):
                self.calls["zero_grad"] = call
                return backwards
        return 0

    def add_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        self.zero_grads.append((owner, self.backwards, find_running_call()))

    def add_targets(self, targets: list[Target], samples: torch.Tensor | None) -> None:
        if self.update is None:
            for target in targets:
                add_batch(self.targets, sketch_targets(target, samples))

    def _add_loss(self, loss: torch.Tensor, seed: torch.Tensor | None) -> None:
        value = local_loss(loss).detach().float().reshape(()).clone()
        if seed is not None:
            value = value * local_tensor(seed).detach().reshape(())
        if self.is_loss_scaled and self.scale is not None:
            value = value / (self.scale.to(value.device) if isinstance(self.scale, torch.Tensor) else self.scale)
        self.losses.append(value.to(self.losses[0].device) if self.losses else value)
        if not self.is_loss_scaled and not is_dtensor(loss) and (factor := _find_last_factor(loss)) is not None:
            # Under a dispatch mode, autograd returns a saved constant as a float. Multiplying works for both types.
            self.loss_factor = (torch.ones_like(value) * factor).detach().reshape(())

    def add_clip(self, arguments: dict[str, Any], result: Any) -> None:
        """Record a call of one of torch's clipping functions, from its named arguments and its result."""
        by_value = "clip_value" in arguments
        if not math.isfinite(limit := float(arguments["clip_value" if by_value else "max_norm"])):
            return  # frameworks clip at infinity just to read the norm
        kind = "value" if by_value else f"{float(arguments.get('norm_type', 2)):g}-norm"
        norm = arguments.get("total_norm", result)
        if is_dtensor(norm):  # unless it is replicated, it is only this rank's share of the norm
            norm = local_tensor(norm) if all(x.is_replicate() for x in norm.placements) else None
        scaled = self.scaler is not None and not self.is_unscaled
        self.clips.append(Clip(kind=kind, limit=limit, norm=norm, scaled=scaled, call=find_running_call()))

    def read_scaler(self, scaler: Any) -> bool:
        """Record a GradScaler's scale and settings. Return False if it has no scale yet."""
        if state := _read_scaler_state(scaler):
            self.scale = state[0].clone().reshape(())
            self.scaler = Scaler(
                growth=scaler.get_growth_factor(),
                backoff=scaler.get_backoff_factor(),
                interval=scaler.get_growth_interval(),
                clean_steps=later(state[1].clone()),
            )
        return state is not None

    def add_to(self, record: Step) -> Step:
        return replace(
            record,
            backwards=self.backwards,
            loss=later(sum(self.losses[1:], self.losses[0])) if self.losses else None,
            loss_factor=None if self.loss_factor is None else later(self.loss_factor),
            scale=later(self.scale) if isinstance(self.scale, torch.Tensor) else self.scale,
            scaler=self.scaler,
            gradient_factor=self.gradient_factor,
            clips=self.clips,
            compute=dict(self.compute),
            elements={} if self.compute else dict(self.elements),
            data=self.data,
            targets=self.targets,
            calls={name: call for name, call in self.calls.items() if call},
        )


def _clears_gradients_of(owner: Optimizer | nn.Module, optimizer: Optimizer, trained: dict[str, TrainedTensor]) -> bool:
    if isinstance(owner, Optimizer):
        return owner is optimizer
    own = {id(x.parameter) for x in trained.values()}
    return any(id(x) in own for x in owner.parameters())


def _find_last_factor(loss: torch.Tensor) -> torch.Tensor | None:
    """Return the constant that the loss was last multiplied by, which may be a hand-written loss scale."""
    if type(loss.grad_fn).__name__ != "MulBackward0":
        return None
    # Autograd saves an operand only for the other's gradient. If it has saved both, neither is a constant.
    saved = [x for side in ("self", "other") if (x := getattr(loss.grad_fn, f"_saved_{side}", None)) is not None]
    return saved[0] if len(saved) == 1 else None


def _read_scaler_state(scaler: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return a GradScaler's scale and its count of steps without overflow, or None before its first use."""
    attributes = vars(scaler)
    if "_scale" in attributes and "_growth_tracker" in attributes:
        return None if attributes["_scale"] is None else (attributes["_scale"], attributes["_growth_tracker"])
    state = scaler.state_dict()  # the public way, which makes the host wait for the GPU
    return torch.tensor(state["scale"], device="cpu"), torch.tensor(state["_growth_tracker"], device="cpu")
