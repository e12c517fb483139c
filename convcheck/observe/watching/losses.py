"""Follows the loss and the loss scale of every step, without making the host wait for a GPU.

The judge gets the last steps only if training breaks down: if an inf or a NaN reaches the weights, if the loss is
not finite again and again, or if the loss scale collapses.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.optim import Optimizer

from convcheck.core.formats import COLLAPSED_SCALE
from convcheck.observe.last_batch import ModelCall
from convcheck.observe.measure import Reading, find_non_finite
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.steps import MAX_BACKWARDS_PER_STEP
from convcheck.observe.tensors import is_plain
from convcheck.trace.events import Step

_MAX_SUSPECTS = 64
WINDOW = 32
"""This many steps cover the fall of a loss scale from its usual start to 1."""


@dataclass(slots=True)
class UnreadStep:
    losses: deque[Reading] = field(default_factory=lambda: deque(maxlen=MAX_BACKWARDS_PER_STEP))
    scale: Reading | None = None
    found_inf: Reading | None = None
    """A fused optimizer skips its update by itself if this is not zero."""
    has_updated: bool = False
    suspects: list[tuple[Reading, ModelCall]] = field(default_factory=list)
    """The model's calls whose loss is not known to be finite."""

    def add_loss(self, loss: Reading, call: ModelCall | None) -> None:
        self.losses.append(loss)
        suspects = [*self.suspects, (loss, call)] if call else self.suspects
        self.suspects = [x for x in suspects if not x[0].is_known_finite][-_MAX_SUSPECTS:]

    def find_non_finite_call(self) -> ModelCall | None:
        """On a GPU the loss has usually arrived by the time of the update. If it has not, this does not wait."""
        return next((call for loss, call in self.suspects if loss.is_known_non_finite), None)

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

    def end_step(self, step: int, optimizer: Optimizer, wait: bool) -> bool:
        """Read the steps whose numbers have arrived, or with `wait` all steps. Return whether one of them is bad."""
        self.current.suspects = []  # they hold the batches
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
        has_collapsed = skipped and scale is not None and scale < COLLAPSED_SCALE
        return _ReadStep(step, loss, scale, skipped, is_bad=has_collapsed or not is_finite)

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
