"""Finds the steps after which the program evaluates, so that the shadow step can go there."""

from __future__ import annotations

from torch import nn

from convcheck.observe.listener import Backward
from convcheck.observe.probes.base import Emit, Probe
from convcheck.trace.shadow_events import Evaluation
from convcheck.trace.watch import Watch

_MOST = 3
"""A program that builds a model for each evaluation would otherwise have a new kind every time."""


class Evaluations(Probe):
    name = "evaluations"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._after: int | None = None
        """Between two steps, the earlier one."""
        self._seen: set[tuple[int, bool]] = set()
        self._found: set[int] = set()

    def step_ends(self, step: int) -> None:
        self._after = step if self.plan.steps and len(self._found) < _MOST else None

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if model.training:
            self._after = None

    def backward_begins(self, backward: Backward) -> None:
        self._after = None

    def module_entered(self, module: nn.Module) -> None:
        # A teacher runs between all steps. Only its first time counts, so that it hides no evaluation.
        if self._after is None or (key := (id(module), module.training)) in self._seen:
            return
        self._seen.add(key)
        if self._after not in self._found and next(module.parameters(), None) is not None:
            self._found.add(self._after)
            self.emit(Evaluation(step=self._after))
