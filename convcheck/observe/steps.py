"""Decides where each step ends, which steps were skipped, and when the run should stop. It does not import torch.

A step is one update by the program's first optimizer, or one update that was skipped after an overflow. It includes
all backward passes since the previous step, and the updates of any other optimizers that follow it.
"""

from __future__ import annotations

from typing import Literal

MAX_BACKWARDS_PER_STEP = 4096
"""More backward passes than this without an update mean that convcheck cannot observe the program's optimizer."""
MAX_UPDATES_BY_OTHERS = 1000
"""If other optimizers update this often while the first one is idle, the program has begun another stage."""

StopReason = Literal["done", "lost", "no-optimizer"]


class StepTracker:
    """Counts steps. Optimizers are identified by their index, which is the order of their first updates."""

    def __init__(self, last_step: int) -> None:
        self.done = 0
        """The number of finished steps, including those of an earlier process that this one resumes."""
        self.records = 0
        """The number of updates, taken or skipped, by any optimizer in this process."""
        self.backwards = 0
        """The number of backward passes since the last update."""
        self.depth = 0
        """The number of nested `optimizer.step()` calls that are running. Only the outermost one is an update."""
        self.last_step = last_step
        self.has_restored_weights = False
        """Whether a probe has undone the update that is about to be counted."""
        self._optimizer_count = 0
        self._updates_by_others = 0
        self._has_non_finite_weights = False
        self._scaler: Literal["GradScaler", "manual"] | None = None
        self._last_update_lacks_scale = False

    @property
    def step(self) -> int:
        """The step in progress, counted from 1."""
        return self.done + 1

    def step_of(self, index: int) -> int:
        """Return the step to which this optimizer's next update belongs."""
        return self.step if index == 0 else self.done

    def stop_after(self, step: int) -> None:
        """End the run earlier than was planned."""
        self.last_step = min(self.last_step, step)

    def begin_backward(self) -> StopReason | None:
        """Count a backward pass, or return the reason to stop the run before it."""
        # With several optimizers, this backward may belong to the last step. After step 1, their number is not known.
        if self.step > self.last_step and self._optimizer_count < 2 and self.done > 1:
            return "done"
        if self._updates_by_others >= MAX_UPDATES_BY_OTHERS:
            return "done"
        if self._has_non_finite_weights:  # weights never recover from inf or NaN
            return "lost"
        self.backwards += 1
        return "no-optimizer" if self.backwards > MAX_BACKWARDS_PER_STEP else None

    def begin_update(self, index: int) -> StopReason | None:
        """Note that an optimizer is about to update or be skipped, or return the reason to stop the run first."""
        self._optimizer_count = max(self._optimizer_count, index + 1)
        return "done" if index == 0 and self.step > self.last_step else None

    def end_update(self, index: int, is_finite: bool) -> None:
        """Count an update that was taken or skipped. `is_finite` says whether all weight changes were finite."""
        self.done = max(self.done, self.step_of(index))
        self.records += 1
        self._updates_by_others = self._updates_by_others + 1 if index else 0
        self._has_non_finite_weights, self.has_restored_weights = not (is_finite or self.has_restored_weights), False
        self._last_update_lacks_scale = self._scaler is None
        self.backwards, self._scaler = 0, None

    def use_grad_scaler(self) -> None:
        """Note that a GradScaler takes part in the step in progress."""
        self._scaler = "GradScaler"

    def assign_manual_scale(self) -> Literal["current", "previous"]:
        """Return which update a scale from `convcheck.log_scale` describes. A program may log it before or after."""
        if not self.backwards and self._last_update_lacks_scale:
            self._last_update_lacks_scale = False
            return "previous"
        self._scaler = "manual"
        return "current"

    # A program can skip a step by itself, without `GradScaler.step`. Confirming that makes the host wait for the GPU,
    # so the observer checks only when one of the following properties is true.

    @property
    def may_skip_by_scaler_update(self) -> bool:
        """Whether a `GradScaler.update()` that lowers the scale now means that the program skipped the step."""
        return bool(self.backwards) and self._scaler == "GradScaler"

    @property
    def may_skip_by_zero_grad(self) -> bool:
        """Whether a `zero_grad()` that clears non-finite gradients now means that the program skipped the step."""
        # With several optimizers, one may still hold an inf from an earlier step that GradScaler has already handled.
        may_be_stale = self._optimizer_count > 1 and self._scaler == "GradScaler"
        return bool(self.backwards) and not self.depth and not may_be_stale
