"""The callbacks through which probes, interventions and integrations follow training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.recording.trained import TrainedTensor
from convcheck.trace.events import Step


@dataclass(frozen=True)
class Backward:
    """One call of `backward()` by the program."""

    step: int
    roots: list[Any]
    """The tensors that backward was called on."""
    seeds: list[Any]
    """The gradient that was passed for each root, or None."""
    pending: PendingStep
    """What has been recorded of this step so far."""


@dataclass(frozen=True)
class Update:
    """One update of the weights by one optimizer."""

    step: int
    index: int
    """The optimizer's number. Optimizers are numbered from 0 in the order of their first updates."""
    optimizer: Optimizer
    trained: dict[str, TrainedTensor]
    """The tensors that the optimizer updates, by their parameter names."""
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """All modules of the models that own those tensors, by name."""


class Listener:
    """The base class of listeners. The callbacks do nothing by default, and are in the order that a step calls them."""

    def optimizer_built(self) -> None:
        """Called after the program has constructed an optimizer."""

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        """Called when the program calls `torch.compile`. `compile_` is `torch.compile` with the program's options."""

    def program_moves_on(self) -> None:
        """Called before each module, backward, `zero_grad`, `convcheck.log` and exit. Any update is over by then."""

    def forward_begins(self, step: int, model: nn.Module) -> None:
        """Called before the outermost module of a training forward runs, once for each micro-batch."""

    def forward_abandoned(self) -> None:
        """Called when no backward will follow the forward that began, as after the warm-up of a CUDA graph."""

    def module_entered(self, module: nn.Module) -> None:
        """Called before any module runs, including in evaluation, in backward and inside a probe."""

    def module_left(self) -> None:
        """Called after any module has returned."""

    def module_begins(self, module: nn.Module) -> None:
        """Called before each module of a training forward runs, unless a `torch.func` transform has called it."""

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Called after each of those modules has returned."""

    def kernel_ran(self, dtype: str) -> None:
        """Called after each matmul, convolution or attention kernel of a training forward or a backward."""

    def tensor_hooked(self, tensor: torch.Tensor) -> None:
        """Called when the program calls `register_hook` or `retain_grad` on a tensor."""

    def backward_begins(self, backward: Backward) -> None:
        """Called before each of the program's backward passes, but not for one that is nested in another."""

    def backward_ends(self, backward: Backward) -> None:
        """Called after that backward pass has returned."""

    def update_begins(self, update: Update) -> None:
        """Called when the gradients are final and measured, and the weights are about to change."""

    def update_ends(self, update: Update) -> None:
        """Called when the weights have changed, before they are measured."""

    def update_recorded(self, record: Step) -> None:
        """Called with the event of each update, taken or skipped. Its `skipped`, `loss` and `scale` are numbers."""

    def last_step_moves(self, old: int, new: int) -> None:
        """Called if the observer decides to stop the program at another step than was planned."""

    def step_ends(self, step: int) -> None:
        """Called after each optimizer's update has been recorded, whether it was taken or skipped."""

    def scaler_step_ends(self, optimizer: Optimizer) -> None:
        """Called when `GradScaler.step` returns. If the scaler skipped the update, `step_ends` follows this call."""

    def evaluation_module_entered(self, after_step: int, module: nn.Module) -> None:
        """Called before each module that runs between the end of a step and the resumption of training."""

    def run_ends(self) -> None:
        """Called before the process ends. Exit handlers do not run when the observer stops the program."""
