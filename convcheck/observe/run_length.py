"""Chooses a run's last step while it trains, so that `check` needs no earlier launch to time the program."""

from __future__ import annotations

import itertools
import math
import time

from convcheck.core.formats import MIN_TRAINING_SHARE
from convcheck.observe.listener import Listener
from convcheck.observe.observer import Observer
from convcheck.trace.events import Step
from convcheck.trace.folder import LAST_STEP

_TIMED_STEPS = 5
"""Probes slow most of the first steps down, so the fastest of this many shows the program's own speed."""


def choose_steps(step_seconds: float, needs_scale: bool) -> int:
    if step_seconds <= 0.5:
        return 40
    # A dynamic loss scale may skip a dozen steps before it is low enough.
    return 20 if step_seconds <= 2 or needs_scale else 10


class RunLength(Listener):
    def __init__(self, observer: Observer) -> None:
        self._observer, self._plan = observer, observer.run_plan.length
        self._end_times: list[float] = []
        self._scaled_steps: list[Step] = []
        self._is_lengthened = False

    def update_recorded(self, record: Step) -> None:
        if record.optimizer:
            return
        self._end_times.append(time.monotonic())
        if record.scale:
            self._scaled_steps.append(record)
        last = self._observer.tracker.last_step
        if self._plan and self._plan.may_shorten and len(self._end_times) == _TIMED_STEPS:
            seconds = min(end - start for start, end in itertools.pairwise(self._end_times))
            may_get_fp16 = self._plan.may_force_fp16 and "bfloat16" not in record.compute
            needs_scale = bool(record.scale) or "float16" in record.compute or may_get_fp16
            self._move_last_step(self._agree_on(choose_steps(seconds, needs_scale)))
        elif not self._is_lengthened and self._is_scale_settling(last):
            self._is_lengthened = True  # by as many steps as the scale would take to halve its way to 1
            self._move_last_step(last + math.ceil(math.log2(record.scale or 1)))

    def _is_scale_settling(self, last_step: int) -> bool:
        """Whether a loss scale has been coming down for so long that too few steps would be left to judge."""
        steps = self._scaled_steps
        if not steps or steps[-1].step <= (1 - MIN_TRAINING_SHARE) * last_step:
            return False
        only_overflows = all(x.skipped and math.isfinite(x.loss or 0) for x in steps)
        return only_overflows and (steps[0].scale or 0) > (steps[-1].scale or 0) > 1

    def _agree_on(self, steps: int) -> int:
        """Return the choice of the first rank to make one. A collective could interleave with the program's own."""
        with (self._observer.trace.folder / LAST_STEP).open("a+", encoding="utf-8") as choices:
            choices.write(f"{steps}\n")
            choices.seek(0)
            return int(choices.readline())

    def _move_last_step(self, new: int) -> None:
        tracker = self._observer.tracker
        old, tracker.last_step = tracker.last_step, new
        self._observer.notify(Listener.last_step_moves, old, new)
