"""Makes the trials of `convcheck fix` in one disposable run (see `trace/search.py`).

From the plan's first step on, every update is cancelled, so that all trials have the same weights. Each step keeps
other places in fp32, and has the program's next batch.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from convcheck.observe.graph import nodes_of
from convcheck.observe.interventions.kept_fp32 import KeptFp32
from convcheck.observe.interventions.skipping import Skipping
from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import find_non_finite
from convcheck.observe.observer import Observer
from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.shards import rank_and_world
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import Event
from convcheck.trace.search import SearchPlan, Trial, advance, needs_same_batch
from convcheck.trace.shadow_events import Deviation, LossInFp32


class Trials(Skipping):
    def __init__(self, plan: SearchPlan, observer: Observer) -> None:
        super().__init__()
        self._plan, self._observer, self._trials = plan, observer, list(plan.known)
        self._always_kept = observer.run_plan.interventions.keep_fp32
        self._kept = KeptFp32(self._always_kept, observer.emit)
        self._places: list[str] | None = None
        """The places of the running trial."""
        self._figure, self._last_step = 0.0, 0
        self._leaves: list[torch.Tensor] = []
        self._has_overflowed = False
        self._begin_trial(1)

    def install(self) -> None:
        super().install()
        self._kept.install()

    def optimizer_built(self) -> None:
        self._kept.optimizer_built()

    def should_skip(self, update: Update) -> bool:
        return update.step >= self._plan.first_step

    def _begin_trial(self, step: int) -> None:
        self._figure, self._has_overflowed = 0.0, False
        if step < self._plan.first_step:
            return
        due = advance(self._plan, self._trials)
        if due.is_answer or (step > self._plan.first_step and needs_same_batch(self._plan, self._trials)):
            self._places = None
            self._observer.tracker.stop_after(step - 1)
        else:
            self._places = due.places
            self._kept.choose([*self._always_kept, *due.places], store_weights=step == 1)

    def step_ends(self, step: int) -> None:
        if step == self._last_step:  # a further optimizer's loss belongs to the trial during which it was computed
            return
        self._last_step = step
        if self._places is not None:
            has_overflowed = _take_worst_rank(self._has_overflowed)
            figure = has_overflowed if self._plan.measure == "non-finite" else _take_worst_rank(self._figure)
            # Rounding cannot be measured in a step that overflows, so that trial is made again.
            if self._plan.measure == "non-finite" or not has_overflowed:
                self._trials.append(Trial(places=self._places, figure=figure))
                self._observer.emit(self._trials[-1])
        self._begin_trial(step + 1)

    # The figures

    def read_shadow(self, event: Event) -> None:
        """Receive the shadow step's events, in place of the trace."""
        plan = self._plan
        if isinstance(event, LossInFp32) and event.optimizer == plan.optimizer:
            cost = (event.floor or 0) if plan.measure == "floor" else event.loss - event.in_fp32
            self._figure = max(self._figure, abs(cost) / float(self._observer.pending.scale or 1))
        elif isinstance(event, Deviation) and event.sink in plan.sinks and event.phase != "evaluation":
            is_unexplained = math.isfinite(event.error) and not event.is_explained
            self._figure = max(self._figure, event.error if is_unexplained else 0)

    def adjust_grad_outputs(self, roots: list[Any], seeds: list[Any], pending: PendingStep) -> list[Any]:
        """Cancel the loss scale in a trial for an overflow. It moves with each trial, and would decide the next."""
        if self._places is None or self._plan.measure != "non-finite" or not pending.scale:
            return seeds
        pairs = zip(roots, seeds, strict=True)
        return [(torch.ones_like(root) if seed is None else seed) / float(pending.scale) for root, seed in pairs]

    def backward_begins(self, backward: Backward) -> None:
        if self._places is not None:
            self._leaves = [node.variable for node in nodes_of(backward.roots) if hasattr(node, "variable")]

    def backward_ends(self, backward: Backward) -> None:
        if self._places is not None:
            with Probing(), torch.no_grad():
                values = [*filter(torch.is_tensor, backward.roots), *(x.grad for x in self._leaves)]
                self._has_overflowed |= bool(find_non_finite(values))


def _take_worst_rank(figure: float) -> float:
    """All ranks must choose the same trials."""
    figures = [float(figure)] * rank_and_world()[1]
    if len(figures) > 1:
        with Probing():
            torch.distributed.all_gather_object(figures, float(figure))
    return max(figures)
