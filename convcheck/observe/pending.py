"""What has been seen since the last optimizer step."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from convcheck.observe.nested import leaves
from convcheck.observe.sketch import sketch


@dataclass
class Pending:
    backwards: int = 0
    losses: list[torch.Tensor] = field(default_factory=list)
    loss_factor: torch.Tensor | None = None
    scale: torch.Tensor | float | None = None
    scaler: dict[str, Any] | None = None
    scaled_loss: bool = False
    """Whether a GradScaler has scaled a loss since the last backward."""
    unscaled: bool = False
    clips: list[dict[str, Any]] = field(default_factory=list)
    compute: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    elements: Counter[str] = field(default_factory=Counter)
    batches: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    eval_modules: list[str] | None = None

    def add_loss(self, loss: torch.Tensor, weight: torch.Tensor | None) -> None:
        value = loss.detach().float().reshape(()).clone()
        if weight is not None:
            value = value * weight.detach().reshape(())
        if self.scaled_loss and self.scale is not None:
            value = value / (self.scale.to(value.device) if isinstance(self.scale, torch.Tensor) else self.scale)
        self.losses.append(value.to(self.losses[0].device) if self.losses else value)
        if not self.scaled_loss and (factor := _last_factor(loss)) is not None:
            self.loss_factor = factor.detach().reshape(()).clone()  # fetched with the step, so the host need not wait

    def see_scaler(self, scaler: Any) -> None:
        if state := scaler_state(scaler):
            self.scale = state[0].clone().reshape(())
            self.scaler = {
                "growth": scaler.get_growth_factor(),
                "backoff": scaler.get_backoff_factor(),
                "interval": scaler.get_growth_interval(),
                "clean_steps": state[1].clone(),
            }

    def record(self) -> dict[str, Any]:
        data: dict[str, dict[str, Any]] = {}
        for batch in self.batches:
            for key, part in batch.items():
                data[key] = {name: data[key][name] + value for name, value in part.items()} if key in data else part
        return {
            "backwards": self.backwards,
            "loss": sum(self.losses[1:], self.losses[0]) if self.losses else None,
            "loss_factor": self.loss_factor,
            "scale": self.scale,
            "scaler": self.scaler,
            "clips": self.clips,
            "compute": dict(self.compute),
            "elements": {} if self.compute else dict(self.elements),
            "data": data,
        }


def _last_factor(loss: torch.Tensor) -> torch.Tensor | None:
    """A scaler that does not report itself leaves this trace: the last thing done to the loss is a multiplication."""
    if type(loss.grad_fn).__name__ != "MulBackward0":
        return None
    # Autograd saves an operand only for the other's gradient. If it has saved both, neither is a constant.
    saved = [x for side in ("self", "other") if (x := getattr(loss.grad_fn, f"_saved_{side}", None)) is not None]
    return saved[0] if len(saved) == 1 else None


def scaler_state(scaler: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A GradScaler's scale, and its count of clean steps. None before it has scaled anything."""
    if hasattr(scaler, "_scale") and hasattr(scaler, "_growth_tracker"):
        return None if scaler._scale is None else (scaler._scale, scaler._growth_tracker)
    state = scaler.state_dict()  # the public way, which makes the host wait for the GPU
    return torch.tensor(state["scale"], device="cpu"), torch.tensor(state["_growth_tracker"], device="cpu")


def sketch_batch(inputs: Any) -> dict[str, dict[str, Any]]:
    """Sketches of the first input of each shape, keyed so that any split of the same samples gives the same sums."""
    batch: dict[str, dict[str, Any]] = {}
    for x in leaves(inputs):
        if type(x) is torch.Tensor and x.ndim and x.numel() and x.grad_fn is None and x.layout == torch.strided:
            key = f"{'float' if x.is_floating_point() else 'int'}{list(x.shape[1:])}"
            if key not in batch and not x.is_complex():
                batch[key] = {"rows": len(x), "sketch": sketch(x)}
    return batch
