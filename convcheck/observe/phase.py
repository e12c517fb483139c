"""Follows the training forward whose backward comes next: its model and its batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from convcheck.observe.model import wrapped_attribute
from convcheck.observe.recording.sketches import Batch, given_tensors, sketch_inputs


class Forward:
    def __init__(self) -> None:
        self.model: nn.Module | None = None
        """The outermost module."""
        self.last_model: nn.Module | None = None
        self.batch: Batch = {}
        self.samples: torch.Tensor | None = None
        """The batch's first input."""
        self.has_repeated = False
        """Whether a model has ever run twice before one backward. Only one of those batches is sketched."""
        self._in_eval_mode = False

    def begins_with(self, module: nn.Module) -> bool:
        """Whether this module, which is about to run, is the outermost of a new training forward."""
        # An evaluation that forgot no_grad gives way to the training forward after it.
        first = self.model is None or (self._in_eval_mode and module.training and bool(self.batch))
        if not first or wrapped_attribute(module) == "module" or not any(p.requires_grad for p in module.parameters()):
            return False
        self.has_repeated |= module is self.model
        self.model, self.last_model, self.batch = module, module, {}
        self._in_eval_mode = not module.training
        return True

    def module_ends(self, module: nn.Module, inputs: Any) -> None:
        if module is self.model and self.batch:
            self.has_repeated = True
        elif module is self.model:
            tensors = given_tensors(inputs)
            self.batch, self.samples = sketch_inputs(tensors), next(iter(tensors), None)

    def end(self) -> None:
        self.model, self.batch, self.samples = None, {}, None
