"""The moments of training that probes and interventions can hear of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.recording.trained import TrainedTensor


@dataclass(frozen=True)
class Backward:
    step: int
    roots: list[Any]
    """The tensors that backward was called on."""
    seeds: list[Any]
    """The gradient that each was given, or None."""
    pending: PendingStep
    """What the step has shown so far."""


@dataclass(frozen=True)
class Update:
    step: int
    index: int
    """Optimizers are numbered as they first step."""
    optimizer: Optimizer
    trained: dict[str, TrainedTensor]
    """By the model's own names."""
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """Of the models that hold them."""


class Listener:
    """It hears nothing. A subclass overrides the moments that it needs, which come in this order."""

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        """The program has called torch.compile. The argument compiles something else with the same options."""

    def forward_begins(self, step: int, model: nn.Module) -> None:
        """The outermost module of a training forward."""

    def forward_abandoned(self) -> None:
        """No backward will follow the forward that began."""

    def module_entered(self, module: nn.Module) -> None:
        """Any module, at any time: in evaluation, in backward and inside a probe too."""

    def module_left(self) -> None:
        pass

    def module_begins(self, module: nn.Module) -> None:
        """Each module of a training forward."""

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        pass

    def kernel_ran(self) -> None:
        """A matmul, a convolution or attention, in a training forward or in backward."""

    def tensor_hooked(self, tensor: torch.Tensor) -> None:
        """The program wants to hear of its gradient."""

    def backward_begins(self, backward: Backward) -> None:
        pass

    def backward_ends(self, backward: Backward) -> None:
        pass

    def update_begins(self, update: Update) -> None:
        """The gradients are final and measured, and the weights are about to change."""

    def update_ends(self, update: Update) -> None:
        """The weights have changed, and are about to be measured."""

    def step_ends(self, step: int) -> None:
        """Taken or skipped."""

    def run_ends(self) -> None:
        """The process is about to end. No exit handler runs if the observer has stopped it."""
