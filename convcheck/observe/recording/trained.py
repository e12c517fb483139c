"""The tensors that an optimizer holds, as far as they lie on this rank."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from convcheck.observe.shards import Part, Unreadable, addend, is_dtensor, local_tensor
from convcheck.observe.tensors import values_of


@dataclass
class TrainedTensor:
    """One tensor of an optimizer. `held` is the optimizer's own: the parameter, its master, or a flat buffer."""

    held: torch.Tensor
    group: int
    parameter: torch.Tensor | None = None
    span: slice | None = None
    """Where it lies in a flat buffer."""
    part: Part | None = None
    """Which of its elements this rank's optimizer holds, if not all."""

    @property
    def value(self) -> torch.Tensor:
        return self._own(self.held)

    @property
    def gradient(self) -> torch.Tensor | None:
        return None if self.held.grad is None else self._own(self.held.grad)

    @property
    def addend(self) -> torch.Tensor | None:
        """In place of a gradient that the optimizer has yet to reduce over ranks."""
        gradient: Any = self.held.grad
        is_pending = is_dtensor(gradient) and gradient.placements != getattr(self.held, "placements", None)
        return addend(gradient) if is_pending else None

    @property
    def in_model(self) -> torch.Tensor:
        """What this rank's model has of it."""
        return self.value if self.parameter is None else _values(self.parameter)

    @property
    def copy_of_master(self) -> torch.Tensor:
        """The model's own values of the elements that `value` has, flattened."""
        flat = self.in_model.reshape(-1)
        if self.part is None or len(flat) == self.part.count:
            return flat
        return flat[self.part.indices(0, self.part.count, flat.device)]

    def _own(self, whole: torch.Tensor) -> torch.Tensor:
        values = _values(whole)
        return values if self.span is None else values.reshape(-1)[self.span]


def _values(tensor: torch.Tensor) -> torch.Tensor:
    if (values := values_of(local_tensor(tensor))) is None:
        raise Unreadable(f"it trains a {type(local_tensor(tensor)).__name__}, which does not give its values")
    return values


class OptimizerAdapter(Optimizer):
    """Stands for whatever updates weights other than by one call of an optimizer. It never steps by itself."""

    def __init__(self, kind: str, entries: list[TrainedTensor]) -> None:
        self.kind, self.entries = kind, entries
        self.param_groups, self.state = [{}], defaultdict(dict)


def optimizer_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    if isinstance(optimizer, OptimizerAdapter):
        return list({id(entry.held): entry.held for entry in optimizer.entries}.values())
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """ZeroRedundancyOptimizer only shares out the work. The rule and the state are those of the optimizer inside."""
    is_wrapper = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return getattr(optimizer, "optim", optimizer) if is_wrapper else optimizer
