"""Records the held-out loss that a program computes anyway between its steps.

There are two sources: torch's loss functions, when they follow a forward pass without gradients, and the losses
that Lightning or the Hugging Face Trainer logs during evaluation.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from convcheck.observe.listener import Listener
from convcheck.observe.measure import later
from convcheck.observe.observer import Observer
from convcheck.observe.recording.sketches import sketch_targets
from convcheck.observe.recording.targets import MEAN_REDUCTION, LossCall
from convcheck.observe.tensors import HALF
from convcheck.observe.wrapping import Probing, around
from convcheck.trace.events import HeldOut
from convcheck.trace.sketches import holds_labels


class HeldOutLoss(Listener):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._ran_without_gradients = False
        """Whether a module with parameters has run without gradients since the last step or training forward."""
        self._has_patched_frameworks = False
        observer.targets.on_loss_without_gradients = self._record_torch_loss

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._ran_without_gradients = False

    def step_ends(self, step: int) -> None:
        self._ran_without_gradients = False
        if not self._has_patched_frameworks:  # by its first step, the program has imported its framework
            self._has_patched_frameworks = True
            self._patch_transformers()
            self._patch_lightning()

    def evaluation_module_entered(self, after_step: int, module: nn.Module) -> None:
        if self._ran_without_gradients or torch.is_grad_enabled():
            return
        self._ran_without_gradients = next(module.parameters(), None) is not None
        if torch.is_inference_mode_enabled():
            self._observer.targets.install_for_inference_mode()

    def _record_torch_loss(self, call: LossCall) -> None:
        step = self._observer.phase.after_step
        if step is None or not self._ran_without_gradients or Probing.active:
            return
        # Rounding the loss itself to half precision would hide the model's own error.
        loss = call.recompute_in_fp32() if call.result.dtype in HALF else call.result
        key = call.target.key
        targets = sketch_targets(call.target, None)[key]
        sketch: Any = targets.sketch
        count = sketch[0] if holds_labels(key) else targets.rows
        total = loss.double().sum()
        if call.reduction == MEAN_REDUCTION:  # the mean of no samples is NaN
            total = torch.where(torch.as_tensor(count) > 0, total * count, 0)
        # `samples` identifies the held-out set. Weighted means are comparable only over the same number of batches.
        batches = 1.0 if call.is_weighted and call.reduction == MEAN_REDUCTION else 0.0
        samples = [batches, *(sketch if holds_labels(key) else sketch[::2])]
        self._emit(HeldOut(step=step, name=f"held-out loss on {key}", total=later(total), count=count, samples=samples))

    def _record_logged_value(self, name: str, value: Any) -> None:
        step = self._observer.phase.after_step
        is_number = isinstance(value, float) or (type(value) is torch.Tensor and value.numel() == 1)
        if step is not None and is_number and "loss" in name.lower():
            self._emit(HeldOut(step=step, name=name, total=value, count=1, samples=[1.0]))

    def _emit(self, event: HeldOut) -> None:
        # A DataLoader worker may run a model too.
        if self._observer.trace.is_open_in_this_process and not self._observer.phase.is_capturing:
            self._observer.emit(event)

    def _patch_transformers(self) -> None:
        if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):

            @around("log", trainer_class)
            def log(original: Any, trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
                for name, value in logs.items():
                    if name.startswith("eval_"):
                        self._record_logged_value(name, value)
                return original(trainer, logs, *args, **kwargs)

    def _patch_lightning(self) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            if module_class := getattr(sys.modules.get(package), "LightningModule", None):

                @around("log", module_class)
                def log(original: Any, module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
                    if not module.training:
                        self._record_logged_value(name, value)
                    return original(module, name, value, *args, **kwargs)
