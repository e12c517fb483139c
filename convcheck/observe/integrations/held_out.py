"""Reads the held-out loss that a program computes anyway: from a standard loss, or from what its framework logs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from convcheck.observe.listener import Backward, Listener
from convcheck.observe.measure import later
from convcheck.observe.recording.sketches import sketch_targets
from convcheck.observe.recording.targets import LossCall, Targets
from convcheck.observe.tensors import HALF, map_tensors
from convcheck.observe.wrapping import Probing, around
from convcheck.trace.events import Event, HeldOut
from convcheck.trace.sketches import LABELS

_MEAN = 1


class HeldOutLoss(Listener):
    def __init__(self, targets: Targets, emit: Callable[[Event], object]) -> None:
        self._targets, self._emit = targets, emit
        self._after: int | None = None
        """Between two steps, the earlier one."""
        self._has_evaluated = self._hears_frameworks = False
        targets.without_gradients = self._standard_loss

    def step_ends(self, step: int) -> None:
        self._after, self._has_evaluated = step, False
        if not self._hears_frameworks:
            self._hears_frameworks = True
            self._hear_frameworks()

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._has_evaluated = False
        if model.training:
            self._after = None

    def backward_begins(self, backward: Backward) -> None:
        self._after = None

    def module_entered(self, module: nn.Module) -> None:
        if self._after is None or self._has_evaluated or torch.is_grad_enabled() or Probing.active:
            return
        self._has_evaluated = next(module.parameters(), None) is not None
        if torch.is_inference_mode_enabled():
            self._targets.install_for_inference()

    def _standard_loss(self, call: LossCall) -> None:
        if self._after is None or not self._has_evaluated or Probing.active:
            return
        result = call.result
        if result.dtype in HALF:  # the rounding of one sum would hide the model's own
            result = call.again(lambda x: map_tensors(lambda y: y.float() if y.dtype in HALF else y, x))
        key, told = call.target.key, sketch_targets(call.target, None)[call.target.key]
        sketch: Any = told.sketch
        count = sketch[0] if key.endswith(LABELS) else told.rows
        total = result.double().sum()
        if call.reduction == _MEAN:  # that of no samples is NaN
            total = torch.where(torch.as_tensor(count) > 0, total * count, 0)
        # Only with the same batches do means with weights of their own add up to the same number.
        batches = 1.0 if call.is_weighted and call.reduction == _MEAN else 0.0
        samples = [batches, *(sketch if key.endswith(LABELS) else sketch[::2])]
        self._emit(
            HeldOut(step=self._after, name=f"held-out loss on {key}", total=later(total), count=count, samples=samples)
        )

    def _logged(self, name: str, value: Any) -> None:
        is_number = isinstance(value, float) or (type(value) is torch.Tensor and value.numel() == 1)
        if self._after is not None and is_number and "loss" in name.lower():
            self._emit(HeldOut(step=self._after, name=name, total=value, count=1, samples=[1.0]))

    def _hear_frameworks(self) -> None:
        if trainer := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):

            @around("log", trainer)
            def trainer_log(original: Any, owner: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
                for name in [x for x in logs if x.startswith("eval_")]:
                    self._logged(name, logs[name])
                return original(owner, logs, *args, **kwargs)

        for package in ("lightning.pytorch", "pytorch_lightning"):
            if module := getattr(sys.modules.get(package), "LightningModule", None):

                @around("log", module)
                def lightning_log(original: Any, owner: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
                    if not owner.training:
                        self._logged(name, value)
                    return original(owner, name, value, *args, **kwargs)
