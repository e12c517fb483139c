"""Finds the origin of an inf or a NaN without a rerun, by watching every operator from the next step on.

Most faults recur in the next batch. If the update has ruined the weights, it is undone first.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from convcheck.core.formats import COLLAPSED_SCALE
from convcheck.observe.listener import Update
from convcheck.observe.measure import find_non_finite
from convcheck.observe.probes.base import Emit
from convcheck.observe.probes.non_finite_origin import NonFiniteOriginProbe
from convcheck.observe.steps import StepTracker
from convcheck.trace.events import Step
from convcheck.trace.run_plan import RunPlan

_TRACED_SCALE = 2**4 * COLLAPSED_SCALE
"""A falling loss scale is traced a few halvings before it has collapsed, because a short run may end before then."""


class NextStepOriginProbe(NonFiniteOriginProbe):
    reports_only_harm = True  # the next batch may be healthy, or meet only what the optimizer has kept of the last

    def __init__(self, run_plan: RunPlan, emit: Emit, tracker: StepTracker) -> None:
        super().__init__(run_plan, emit)
        self._tracker = tracker
        self._to_restore: list[tuple[torch.Tensor, torch.Tensor]] = []

    def update_begins(self, update: Update) -> None:
        super().update_begins(update)
        if self.plan.origin_step is None:
            with self.isolated(update.step):
                if find_non_finite([x.gradient for x in update.trained.values()]):
                    self._to_restore = [(x.value, x.value.to("cpu", copy=True)) for x in update.trained.values()]

    def update_recorded(self, record: Step) -> None:
        to_restore, self._to_restore = self._to_restore, []
        is_collapsing = record.skipped and (record.scale or 1) <= _TRACED_SCALE
        is_ruined = bool(to_restore) and not record.skipped
        is_fault = is_ruined or is_collapsing or not math.isfinite(record.loss or 0)
        if is_ruined:
            with self.isolated(record.step), torch.no_grad():
                for weight, before in to_restore:
                    weight.copy_(before)
            self._tracker.has_restored_weights = True
        if is_fault and self.plan.origin_step is None:
            self.plan = replace(self.plan, origin_step=record.step + 1)

    def step_ends(self, step: int) -> None:
        if self.plan.origin_step is not None:
            self.plan = replace(self.plan, origin_step=step + 1)
        super().step_ends(step)
