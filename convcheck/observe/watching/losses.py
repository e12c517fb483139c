"""Follows the loss and the loss scale of every step, without making the host wait for a GPU.

A step whose loss is inf or NaN either ruins the weights, or is absorbed: a loss scaler or the job itself skips the
update, or cleans the gradients.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.optim import Optimizer

from convcheck.core.watch_limits import WINDOW, is_collapsed
from convcheck.observe.measure import Reading, find_non_finite
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.steps import MAX_BACKWARDS_PER_STEP
from convcheck.observe.tensors import is_plain
from convcheck.trace.events import SkippedLoss, Step


@dataclass(slots=True)
class UnreadStep:
    losses: deque[Reading] = field(default_factory=lambda: deque(maxlen=MAX_BACKWARDS_PER_STEP))
    scale: Reading | None = None
    found_inf: Reading | None = None
    """A fused optimizer skips its update by itself if this is not zero."""
    has_updated: bool = False

    @property
    def is_ready(self) -> bool:
        return all(x is None or x.is_ready for x in (*self.losses, self.scale, self.found_inf))


class _ReadStep(NamedTuple):
    step: int
    loss: float | None
    scale: float | None
    skipped: bool
    is_bad: bool


class Losses:
    def __init__(self) -> None:
        self.current = UnreadStep()
        self.recent: deque[_ReadStep] = deque(maxlen=WINDOW)
        self._unread: deque[tuple[int, UnreadStep]] = deque()
        self.absorbed: SkippedLoss | None = None
        self._absorbed_in_a_row = 0

    def end_step(self, step: int, optimizer: Optimizer, wait: bool) -> bool:
        """Read the steps whose numbers have arrived, or with `wait` all steps. Return whether one of them is bad."""
        self._unread.append((step, self.current))
        self.current, has_bad_step = UnreadStep(), False
        while self._unread and (wait or self._unread[0][1].is_ready):
            self.recent.append(self._read(*self._unread.popleft(), optimizer))
            has_bad_step |= self.recent[-1].is_bad
        return has_bad_step

    def _read(self, step: int, unread: UnreadStep, optimizer: Optimizer) -> _ReadStep:
        scale = unread.scale.wait() if unread.scale else None
        loss = sum(x.wait() for x in unread.losses) / (scale or 1) if unread.losses else None
        skipped = not unread.has_updated or bool(unread.found_inf and unread.found_inf.wait())
        is_finite = loss is None or math.isfinite(loss)
        if not is_finite and not skipped and not self.has_ruined_weights:
            # The program may have discarded the batch, or have a loss scaler of its own.
            skipped = not find_non_finite(optimizer_tensors(optimizer))
        self._absorbed_in_a_row = self._absorbed_in_a_row + 1 if skipped and not is_finite else 0
        if self._absorbed_in_a_row:
            self.absorbed = self.count_absorbed(step, self._absorbed_in_a_row)
        return _ReadStep(step, loss, scale, skipped, is_bad=not is_finite or (skipped and is_collapsed(scale)))

    def count_absorbed(self, step: int, in_a_row: int) -> SkippedLoss:
        first, count = (self.absorbed.first_step, self.absorbed.count + 1) if self.absorbed else (step, 1)
        return SkippedLoss(step=step, first_step=first, count=count, in_a_row=in_a_row, ends_run=False, absorbed=True)

    @property
    def has_collapsed_scale(self) -> bool:
        return bool(self.recent) and is_collapsed(self.recent[-1].scale)

    @property
    def has_ruined_weights(self) -> bool:
        return bool(self.recent) and self.recent[-1].is_bad and not self.recent[-1].skipped

    def count_bad_steps(self) -> int:
        return sum(x.is_bad for x in self.recent)

    def to_events(self) -> list[Step]:
        return [Step(step=x.step, loss=x.loss, scale=x.scale, skipped=x.skipped) for x in self.recent]


def is_loss(x: Any) -> bool:
    """Reading a tensor of a lazy device, such as XLA's, would cut its graph."""
    return is_plain(x) and x.numel() == 1 and x.is_floating_point() and (x.is_cpu or x.is_cuda)
