"""Decides whether the running code is a training forward, a backward pass or an evaluation.

Neither `torch.no_grad()` nor `eval()` is enough to decide this, because an evaluation may omit
`no_grad`, and a model may train in eval mode. The observer therefore uses these rules:

- A training forward begins at the first trainable module that runs with gradients enabled, and ends at backward.
- If a forward in train mode follows one in eval mode, with no backward between them, the first was an evaluation.
- torch disables gradients in a custom autograd function's forward, which belongs to the module that called it.
- Any module that runs after a step, before the next forward in train mode or the next backward, may be evaluating.
- Only a forward that has both eval mode and `no_grad` is certain to be an evaluation, at any time.

Three listeners need less than certainty. The held-out loss is any loss that is computed without gradients between
steps. A shuffle that the model reads without gradients is not trained on. The shadow step treats a forward in eval
mode as an evaluation, but only if a module runs in that mode for the first time.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from convcheck.observe.model import wrapped_attribute
from convcheck.observe.recording.sketches import Batch, find_input_tensors, sketch_inputs
from convcheck.observe.tensors import unwrap_transforms
from convcheck.observe.wrapping import Probing

# These are listed in `private.py`. Every run calls them, so each has a default for a torch that lacks it.
_is_forward_ad_enabled: Callable[[], bool] = getattr(torch._C, "_is_fwd_grad_enabled", lambda: True)
_are_transforms_active: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)
_running_node: Callable[[], Any] = getattr(torch._C, "_current_autograd_node", lambda: None)
_outside_transforms = getattr(torch._C, "_DisableFuncTorch", nullcontext)


def is_certain_evaluation(model: nn.Module) -> bool:
    """Require eval mode too, because a training step may also run a model under `no_grad`, as in self-conditioning."""
    return not model.training and not torch.is_grad_enabled()


def in_custom_function() -> bool:
    """Return whether the forward of a custom autograd function is running. Unlike `no_grad`, it disables forward AD."""
    return not _is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Return whether the running code was called by `torch.func.vmap`, `grad` or a similar transform."""
    return _are_transforms_active()


def _in_backward_of_solver() -> bool:
    """Solvers and factorisations have no half-precision kernels, so the matmuls of their derivatives do not count."""
    node = _running_node()
    return node is not None and type(node).__name__.startswith(("Linalg", "Cholesky", "TriangularSolve"))


def _is_trainable(module: nn.Module) -> bool:
    """Look at both sides of a transform's wrapper: `grad` sets `requires_grad` on it, and `vmap` hides it inside."""
    return any(x.requires_grad or unwrap_transforms(x).requires_grad for x in module.parameters())


class Phase:
    def __init__(self) -> None:
        self.in_backward = False
        self.is_capturing = False
        """Whether a CUDA graph is being captured. No kernel runs meanwhile, and the host may not wait for the GPU."""
        self.after_step: int | None = None
        """The step that has just ended, until training resumes. A module that runs meanwhile may be evaluating."""
        self.model: nn.Module | None = None
        """The outermost module of the training forward that is waiting for its backward."""
        self.last_model: nn.Module | None = None
        """The outermost module of the latest training forward. Unlike `model`, it is kept after backward."""
        self.batch: Batch = {}
        """The sketches (see `recording/sketches.py`) of the inputs of `model`."""
        self.samples: torch.Tensor | None = None
        """The first input of `model`."""
        self.has_repeated_forward = False
        """Whether a model has ever run twice before one backward. Only one of those batches is sketched."""
        self.module_had_gradients = False
        """Whether gradients were enabled when a module last began or returned."""
        self._began_in_eval_mode = False

    def is_training_forward(self) -> bool:
        return torch.is_grad_enabled() and not (self.in_backward or self.is_capturing or Probing.active)

    def is_training_work(self) -> bool:
        """Return whether the running kernel belongs to a training forward or to its backward."""
        if Probing.active:
            return False
        if self.in_backward:
            return not _in_backward_of_solver()
        if torch.is_grad_enabled():
            return True
        return self.model is not None and self.module_had_gradients and in_custom_function()

    def try_begin_forward(self, module: nn.Module) -> bool:
        """Begin a training forward if `module`, which is about to run, is the outermost. Return whether one began."""
        replaces_evaluation = self._began_in_eval_mode and module.training and bool(self.batch)
        if self.model is not None and not replaces_evaluation:
            return False
        # For DDP and similar wrappers, the forward begins at the wrapped model.
        if wrapped_attribute(module) == "module" or not _is_trainable(module):
            return False
        self.has_repeated_forward |= module is self.model
        self.model, self.last_model, self.batch = module, module, {}
        self._began_in_eval_mode = not module.training
        if module.training:
            self.after_step = None
        return True

    def end_module(self, module: nn.Module, inputs: Any) -> None:
        """Sketch the batch when the outermost module of a training forward returns."""
        if module is not self.model:
            return
        if self.batch:
            self.has_repeated_forward = True
            return
        with _outside_transforms() if in_transform() else nullcontext():
            tensors = find_input_tensors(inputs)
            self.batch, self.samples = sketch_inputs(tensors), next(iter(tensors), None)

    def end_forward(self) -> None:
        self.model, self.batch, self.samples = None, {}, None
