"""Follows the infs and NaNs of a watched job: it finds their origins, and decides when to tell the judge.

An origin comes from repeating the model's call in a fork, from the last nodes of the job's own backward pass, or from
tracing the next batches while the weights are still finite. The fork reports to the judge, so this file never learns
what it has found.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from convcheck.core.watch_limits import WINDOW
from convcheck.observe.last_batch import ModelCall
from convcheck.observe.measure import Reading
from convcheck.observe.skipped_losses import Skip
from convcheck.observe.watching.loss_tail import Position, TailSearch
from convcheck.observe.watching.losses import Losses
from convcheck.trace.events import MOST_SKIPPED_BATCHES, Event, Origin, SkippedLoss
from convcheck.trace.shadow_events import Place

_MAX_TRACED_STEPS, _MAX_REPEATS = 2 * WINDOW, 8
_RECURRING = 3
"""This many infs or NaNs close together are no longer an unusual batch."""


class NonFiniteFollower:
    def __init__(self, write: Callable[[Sequence[Event]], None], repeat: Callable[[ModelCall, int], None]) -> None:
        self.losses = Losses()
        self.loss_tail: dict[Position, Place] = {}
        self.is_tracing = False
        """Whether the next step is to be traced, in place of a sample."""
        self.traced_steps = 0
        self._write, self._repeat = write, repeat
        self._origin: Origin | None = None
        """That of a loss that has reached `backward()`."""
        self._skip_origin: Origin | None = None
        self._tail_search: TailSearch | None = None
        self._repeated_steps: list[int] = []
        self._next_alarm = self._batches_in_a_row = 0
        self._reported: SkippedLoss | None = None
        self._has_reported_stall = False

    def add_loss(self, step: int, root: torch.Tensor, reading: Reading, call: ModelCall | None) -> None:
        """Call this before the backward pass. On a GPU the loss has seldom arrived by then, and this does not wait."""
        self.losses.current.losses.append(reading)
        self._batches_in_a_row = self._batches_in_a_row + 1 if reading.is_known_non_finite else 0
        if not self._batches_in_a_row or self.losses.has_ruined_weights:
            return
        if call and self._is_repeat_due(step):
            self._repeated_steps.append(step)
            self._repeat(call, step)
        self._tail_search = self._tail_search or TailSearch(root, self.loss_tail, step)
        if self._batches_in_a_row == MOST_SKIPPED_BATCHES:  # the job may never call its optimizer again
            self._report_absorbed(self.losses.count_absorbed(step, MOST_SKIPPED_BATCHES))

    def end_step(self, step: int, has_bad_step: bool, traced: Origin | None) -> None:
        losses, known, in_tail = self.losses, self._origin, self._tail_search and self._tail_search.origin
        self._tail_search, self._batches_in_a_row = None, 0
        if not has_bad_step and not self.is_tracing:
            return
        if has_bad_step:
            self._origin = self._find_recent_origin(step) or traced or in_tail or known
        origin, count, is_ruined = self._find_recent_origin(step), losses.count_bad_steps(), losses.has_ruined_weights
        self.is_tracing = count >= _RECURRING - 1 and self._can_trace() and not is_ruined and origin is None
        absorbed = losses.absorbed
        has_new_origin = self._origin != known or step in self._repeated_steps
        if absorbed and self._is_news(absorbed, self._reported is None or has_new_origin):
            self._report_absorbed(absorbed)
        has_collapsed = losses.has_collapsed_scale and count >= _RECURRING and not self.is_tracing
        if (is_ruined or has_collapsed) and step >= self._next_alarm:
            self._next_alarm = step + WINDOW
            self._write([*losses.to_events(), *filter(None, [origin])])

    def add_skip(self, skip: SkippedLoss, call: ModelCall | None, traced: Origin | None) -> None:
        if call and skip.count == 1 and not traced:
            self._repeat(call, skip.step)
        self._skip_origin = traced or self._skip_origin
        if self._is_news(skip, traced is not None):
            self._write([replace(skip, origin=self._skip_origin)])
        self.is_tracing = skip.in_a_row >= _RECURRING and not self._has_origin_of(skip) and self._can_trace()

    def end_run(self, skip: Skip | None, call: ModelCall | None, traced: Origin | None) -> None:
        """Write the final counts."""
        if skip:
            if skip.event.ends_run and call and not traced and not self._has_origin_of(skip.event):
                self._repeat(call, skip.event.step)
            self._write([replace(skip.event, origin=traced or self._skip_origin)])
        if self.losses.absorbed:
            self._report_absorbed(self.losses.absorbed)

    def _report_absorbed(self, absorbed: SkippedLoss) -> None:
        self._reported = absorbed
        self._write([*self.losses.to_events(), replace(absorbed, origin=self._origin)])

    def _is_news(self, skip: SkippedLoss, is_due: bool) -> bool:
        is_first_stall = skip.in_a_row >= MOST_SKIPPED_BATCHES and not self._has_reported_stall
        self._has_reported_stall |= is_first_stall
        return is_due or is_first_stall or (skip.count.bit_count() == 1 and skip is not self._reported)

    def _is_repeat_due(self, step: int) -> bool:
        has_recent = self._find_recent_origin(step) or any(x > step - WINDOW for x in self._repeated_steps)
        return not has_recent and len(self._repeated_steps) < _MAX_REPEATS

    def _find_recent_origin(self, step: int) -> Origin | None:
        """An inf or NaN long ago may have had another cause."""
        return self._origin if self._origin and self._origin.step > step - WINDOW else None

    def _has_origin_of(self, skip: SkippedLoss) -> bool:
        return self._skip_origin is not None and self._skip_origin.step == skip.step

    def _can_trace(self) -> bool:
        return self.traced_steps < _MAX_TRACED_STEPS
