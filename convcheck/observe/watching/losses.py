"""Follows the loss and the loss scale of every step, without making the host wait for a GPU.

The judge gets the last steps only if training breaks down: if an inf or a NaN reaches the weights, if the loss is
not finite again and again, or if the loss scale collapses.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from convcheck.observe.measure import norms
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import local_tensor
from convcheck.observe.steps import MAX_BACKWARDS_PER_STEP
from convcheck.observe.tensors import is_plain
from convcheck.trace.events import Step
from convcheck.trace.samples import COLLAPSED_SCALE

WINDOW = 32
"""This many steps cover the fall of a loss scale from its usual start to 1."""


class Reading:
    """A number on its way from a GPU to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copied = None
        if tensor.is_cuda:
            self._value: torch.Tensor | float = tensor.detach().to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(tensor.device).record_event()
        else:
            self._value = tensor.item()

    @property
    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    @property
    def is_known_non_finite(self) -> bool:
        return self.is_ready and not math.isfinite(self.wait())

    def wait(self) -> float:
        if self._copied is not None:
            self._copied.synchronize()
        return float(self._value)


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
            skipped = are_finite(optimizer_tensors(optimizer))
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


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return bool(norms({str(at): local_tensor(x) for at, x in enumerate(tensors)}).values.isfinite().all())
