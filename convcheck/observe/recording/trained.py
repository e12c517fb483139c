"""Gives uniform access to the tensors that an optimizer updates, whether they are parameters, masters or shards."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.optim import Optimizer

from convcheck.observe.shards import Part, Unreadable, gradient_addend, is_dtensor, local_tensor
from convcheck.observe.tensors import read_values


@dataclass
class TrainedTensor:
    """One tensor that an optimizer updates."""

    held: torch.Tensor
    """The tensor in the optimizer's `param_groups`: the parameter itself, its fp32 master, or a flat buffer."""
    group: int
    """The index of the tensor's parameter group."""
    parameter: torch.Tensor | None = None
    """The corresponding parameter of the model, if one was found."""
    span: slice | None = None
    """The parameter's position within `held`, if that is a flat buffer."""
    part: Part | None = None
    """The elements that this rank's optimizer holds, if it does not hold all of them."""

    @property
    def value(self) -> torch.Tensor:
        """The values that the optimizer updates on this rank."""
        return self._select(self.held)

    @property
    def gradient(self) -> torch.Tensor | None:
        return None if self.held.grad is None else self._select(self.held.grad)

    @property
    def addend(self) -> torch.Tensor | None:
        """This rank's term of the gradient, if the optimizer has yet to reduce it over ranks."""
        gradient: Any = self.held.grad
        is_partial = is_dtensor(gradient) and gradient.placements != getattr(self.held, "placements", None)
        return gradient_addend(gradient) if is_partial else None

    @property
    def in_model(self) -> torch.Tensor:
        """The values of the model's parameter on this rank. They differ from `value` if that is a master."""
        return self.value if self.parameter is None else _read_local_values(self.parameter)

    @property
    def copy_of_master(self) -> torch.Tensor:
        """The model's values of the same elements as `value`, flattened."""
        flat = self.in_model.reshape(-1)
        if self.part is None or len(flat) == self.part.count:
            return flat
        return flat[self.part.indices(0, self.part.count, flat.device)]

    def _select(self, whole: torch.Tensor) -> torch.Tensor:
        values = _read_local_values(whole)
        return values if self.span is None else values.reshape(-1)[self.span]


def _read_local_values(tensor: torch.Tensor) -> torch.Tensor:
    if (values := read_values(local_tensor(tensor))) is None:
        raise Unreadable(f"it trains a {type(local_tensor(tensor)).__name__}, whose values convcheck cannot read")
    return values


class OptimizerAdapter(Optimizer):
    """Represents updates that are not one call of a torch optimizer, such as DeepSpeed's. It never steps."""

    def __init__(self, kind: str, entries: list[TrainedTensor]) -> None:
        self.kind, self.entries = kind, entries
        self.param_groups, self.state = [{}], defaultdict(dict)


def optimizer_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    if isinstance(optimizer, OptimizerAdapter):
        return list({id(entry.held): entry.held for entry in optimizer.entries}.values())
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def unwrap_proxy(optimizer: Any) -> Optimizer:
    """A framework may pass a proxy to GradScaler, while torch's step hooks report the optimizer inside it."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return cast(Optimizer, optimizer)


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside a ZeroRedundancyOptimizer, which has the update rule and the state."""
    is_wrapper = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return getattr(optimizer, "optim", optimizer) if is_wrapper else optimizer
