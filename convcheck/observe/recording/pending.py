"""What has been seen since the last optimizer step."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.measure import later
from convcheck.observe.recording.sketches import Batch, add, sketch_targets
from convcheck.observe.recording.targets import Target
from convcheck.observe.recording.trained import TrainedTensor
from convcheck.observe.shards import is_dtensor, local_tensor, loss_of_rank
from convcheck.observe.source import find_running_call
from convcheck.trace.events import Call, Clip, Scaler, Step


@dataclass
class PendingStep:
    backwards: int = 0
    cleared: list[tuple[Optimizer | nn.Module, int, Call | None]] = field(default_factory=list)
    """Whose zero_grad was called, after how many backward passes, and where."""
    calls: dict[str, Call | None] = field(default_factory=dict)
    losses: list[torch.Tensor] = field(default_factory=list)
    loss_factor: torch.Tensor | None = None
    scale: torch.Tensor | float | None = None
    scaler: Scaler | None = None
    scaled_loss: bool = False
    """Whether a GradScaler has scaled a loss since the last backward."""
    unscaled: bool = False
    clips: list[Clip] = field(default_factory=list)
    compute: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    elements: Counter[str] = field(default_factory=Counter)
    data: Batch = field(default_factory=dict)
    targets: Batch = field(default_factory=dict)
    recomputed: list[nn.Module] = field(default_factory=list)
    eval_modules: list[str] | None = None
    update: Step | None = None
    """What was measured as the optimizer began to step."""

    def add_backward(self, roots: list[Any], seeds: list[Any], batch: Batch) -> None:
        self.backwards += 1
        if self.update is None:  # a line search evaluates its closure again; the first evaluation is the step's
            for root, seed in zip(roots, seeds, strict=False):
                if isinstance(root, torch.Tensor) and root.numel() == 1:
                    self._add_loss(root, seed)
            add(self.data, batch)
        self.scaled_loss = False

    def cleared_backwards(self, optimizer: Optimizer, trained: dict[str, TrainedTensor]) -> int:
        """A zero_grad after the last backward does not count: the program then sets the gradients itself."""
        for owner, backwards, call in reversed(self.cleared):
            if backwards < self.backwards and _clears(owner, optimizer, trained):
                self.calls["zero_grad"] = call
                return backwards
        return 0

    def add_targets(self, targets: list[Target], samples: torch.Tensor | None) -> None:
        if self.update is None:
            for target in targets:
                add(self.targets, sketch_targets(target, samples))

    def _add_loss(self, loss: torch.Tensor, seed: torch.Tensor | None) -> None:
        value = loss_of_rank(loss).detach().float().reshape(()).clone()
        if seed is not None:
            value = value * local_tensor(seed).detach().reshape(())
        if self.scaled_loss and self.scale is not None:
            value = value / (self.scale.to(value.device) if isinstance(self.scale, torch.Tensor) else self.scale)
        self.losses.append(value.to(self.losses[0].device) if self.losses else value)
        if not self.scaled_loss and not is_dtensor(loss) and (factor := _last_factor(loss)) is not None:
            # A dispatch mode turns a constant that autograd saved back into a float, which only arithmetic accepts.
            self.loss_factor = (torch.ones_like(value) * factor).detach().reshape(())

    def add_clip(self, kind: str, limit: float, norm: Any) -> None:
        if is_dtensor(norm):  # it may still be this rank's share of the whole
            norm = local_tensor(norm) if all(x.is_replicate() for x in norm.placements) else None
        scaled = self.scaler is not None and not self.unscaled
        self.clips.append(Clip(kind=kind, limit=limit, norm=norm, scaled=scaled, call=find_running_call()))

    def see_scaler(self, scaler: Any) -> bool:
        """Returns whether it has a scale yet."""
        if state := _scaler_state(scaler):
            self.scale = state[0].clone().reshape(())
            self.scaler = Scaler(
                growth=scaler.get_growth_factor(),
                backoff=scaler.get_backoff_factor(),
                interval=scaler.get_growth_interval(),
                clean_steps=later(state[1].clone()),
            )
        return state is not None

    def added_to(self, record: Step) -> Step:
        return replace(
            record,
            backwards=self.backwards,
            loss=later(sum(self.losses[1:], self.losses[0])) if self.losses else None,
            loss_factor=None if self.loss_factor is None else later(self.loss_factor),
            scale=later(self.scale) if isinstance(self.scale, torch.Tensor) else self.scale,
            scaler=self.scaler,
            clips=self.clips,
            compute=dict(self.compute),
            elements={} if self.compute else dict(self.elements),
            data=self.data,
            targets=self.targets,
            calls={name: call for name, call in self.calls.items() if call},
        )


def _clears(owner: Optimizer | nn.Module, optimizer: Optimizer, trained: dict[str, TrainedTensor]) -> bool:
    if isinstance(owner, Optimizer):
        return owner is optimizer
    own = {id(x.parameter) for x in trained.values()}
    return any(id(x) in own for x in owner.parameters())


def _last_factor(loss: torch.Tensor) -> torch.Tensor | None:
    """A scaler that does not report itself leaves this trace: the last thing done to the loss is a multiplication."""
    if type(loss.grad_fn).__name__ != "MulBackward0":
        return None
    # Autograd saves an operand only for the other's gradient. If it has saved both, neither is a constant.
    saved = [x for side in ("self", "other") if (x := getattr(loss.grad_fn, f"_saved_{side}", None)) is not None]
    return saved[0] if len(saved) == 1 else None


def _scaler_state(scaler: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A GradScaler's scale, and its count of clean steps. None before it has scaled anything."""
    if hasattr(scaler, "_scale") and hasattr(scaler, "_growth_tracker"):
        return None if scaler._scale is None else (scaler._scale, scaler._growth_tracker)
    state = scaler.state_dict()  # the public way, which makes the host wait for the GPU
    return torch.tensor(state["scale"], device="cpu"), torch.tensor(state["_growth_tracker"], device="cpu")
