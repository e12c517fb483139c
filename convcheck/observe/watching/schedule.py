"""Chooses the steps of a watched job to sample. It does not import torch.

By default a sample ends at a multiple of a power of two, the lowest at which samples take little enough time. Each
rank chooses by its own clock, without communicating. If two ranks choose different powers, the samples of one are a
subset of the other's, so they still wait for each other no longer than either would alone.

Such samples can be thousands of steps apart, and the judge needs several to tell a loss gap from noise. So a sample
whose gap has grown is followed by more at once, and from then on by one whenever the number of steps has doubled.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from convcheck.core.formats import MAX_LOSS_GAP

_LENGTH = 2
"""The steps in a sample. Lost updates, uncleared gradients and a wrong loss scale show only from step to step."""
_TIME_SHARE, _MIN_INTERVAL = 0.01, 64
_EARLY_STEPS, _LAST_EARLY_STEP = 4, 64
"""This many applied steps are sampled at once, whatever they cost. A loss scaler may skip the first ones."""
_ALWAYS_SAMPLED = (64, 256, 1024)
"""The first steps show no gap, and a job of a few thousand steps might get no later sample."""
_FOLLOW_UPS = 7
_LEAST_GAP, _MOST_GAP = MAX_LOSS_GAP / 8, MAX_LOSS_GAP * 8
"""Follow-ups are taken whenever the gap has doubled between these shares of the loss, so at most seven times."""


class Schedule:
    def __init__(self, every: int | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._every, self._clock = every, clock
        self._applied_steps = self._follow_ups = 0
        self._next_gap = _LEAST_GAP
        self._durations: deque[float] = deque(maxlen=2)
        """The seconds of the last samples. The lower one counts, since one may include compiling or evaluating."""
        self._last_step, self._last_time = 0, clock()

    def sample_after(self, step: int) -> range | None:
        """Return the steps to sample, if a sample is due to begin after this step."""
        last = step + _LENGTH
        return range(step + 1, last + 1) if self._is_due(step, last) else None

    def count_sample(self, last_step: int, seconds: float) -> None:
        """Call this whenever a sample ends, even if it was given up."""
        self._follow_ups = max(self._follow_ups - 1, 0)
        self._durations.append(seconds)
        self._last_step, self._last_time = last_step, self._clock()

    def count_results(self, applied_steps: int, gap_shares: list[float]) -> None:
        """Call this after `count_sample`, if the sample was complete."""
        self._applied_steps += applied_steps
        gap = min(gap_shares, default=0)
        if not self._follow_ups and self._next_gap <= min(gap, _MOST_GAP):
            self._follow_ups, self._next_gap = _FOLLOW_UPS, 2 * gap

    def _is_due(self, step: int, last: int) -> bool:
        interval = last & -last  # the largest power of two that divides it
        if self._applied_steps < _EARLY_STEPS and interval == last <= _LAST_EARLY_STEP:
            return True
        if self._every:
            return last % self._every == 0
        has_gap = self._next_gap > _LEAST_GAP
        if self._follow_ups or last in _ALWAYS_SAMPLED or (has_gap and interval == last):
            return True
        if step == self._last_step or interval < _MIN_INTERVAL:
            return False
        seconds_per_step = (self._clock() - self._last_time) / (step - self._last_step)
        cost = min(self._durations, default=0) - _LENGTH * seconds_per_step
        return _TIME_SHARE * interval * seconds_per_step >= cost
