"""Finds the steps after which the program evaluates a model, so that the shadow step can cover those evaluations."""

from __future__ import annotations

from torch import nn

from convcheck.observe.probes.base import Emit, Probe
from convcheck.trace.shadow_events import Evaluation
from convcheck.trace.watch import Watch

_MAX_EVALUATIONS = 3
"""A program that builds a new model for each evaluation would otherwise have all of them reported."""


class EvaluationStepsProbe(Probe):
    """Reports a step when a module runs between steps for the first time, counting train and eval mode separately."""

    name = "evaluations"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._known_modules: set[tuple[int, bool]] = set()
        self._reported_steps: set[int] = set()

    def evaluation_module_entered(self, after_step: int, module: nn.Module) -> None:
        if not self.plan.steps or len(self._reported_steps) >= _MAX_EVALUATIONS:
            return
        # A teacher model runs after every step, and would use up `_MAX_EVALUATIONS` if each of its runs counted.
        if (key := (id(module), module.training)) in self._known_modules:
            return
        self._known_modules.add(key)
        if after_step not in self._reported_steps and next(module.parameters(), None) is not None:
            self._reported_steps.add(after_step)
            self.emit(Evaluation(step=after_step))
