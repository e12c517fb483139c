"""Signals: the numbers of a run that are compared with the baseline, such as the loss and each gradient's norm.

Each signal is a series with one entry per step, which is NaN where the signal has no value.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from convcheck.trace.events import Step
from convcheck.trace.held_out import held_out
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace

MAD_TO_SIGMA = 1.4826
"""Scales a median absolute deviation to the standard deviation of a normal distribution."""


class Signal(str):
    """A signal's name, as baselines store it: `FAMILY`, `FAMILY#OPTIMIZER` or `FAMILY:SUBJECT`.

    Examples are `loss`, `loss#2` and `gradient:fc.bias`.
    """

    def of(self, subject: str) -> Signal:
        """Return this family's signal for one tensor or metric."""
        return Signal(f"{self}:{subject}")

    def of_optimizer(self, index: int) -> Signal:
        return Signal(f"{self}#{index + 1}") if index else self

    @cached_property
    def family(self) -> Signal:
        return Signal(self.partition(":")[0].partition("#")[0])

    @cached_property
    def subject(self) -> str | None:
        """The name of the tensor or metric, or None for a signal of the whole network."""
        return self.partition(":")[2] or None

    @property
    def in_words(self) -> str:
        """The name for messages. It starts with "the", unless it is the name of a metric."""
        if self.family == METRIC:
            return str(self.subject)
        words = _WORDS.get(self.family, f"the {self.family} norm")
        if self.subject:
            return f"{words} of {self.subject}"
        optimizer = self.partition("#")[2]
        return f"{words} of optimizer {optimizer}" if optimizer else words


Series = NDArray[np.float64]
Signals = dict[Signal, Series]

LOSS, GRADIENT, UPDATE, METRIC, BUFFER = map(Signal, ("loss", "gradient", "update", "metric", "buffer"))
RATIO, UNCLIPPED = Signal("update per gradient"), Signal("unclipped gradient")
# Only the first steps have these three (see baseline/early.py).
DIRECTIONS = GRADIENT_DIRECTION, UPDATE_DIRECTION = Signal("gradient turn"), Signal("update turn")
WEIGHT_CHANGE = Signal("travel")
_WORDS = {
    LOSS: "the loss",
    RATIO: "the ratio of update norm to gradient norm",
    UNCLIPPED: "the gradient norm before clipping",
    GRADIENT_DIRECTION: "the error in the gradient direction",
    UPDATE_DIRECTION: "the error in the update direction",
    WEIGHT_CHANGE: "the cumulative weight change",
}


def signals_of(ranks: list[Trace], steps: int) -> Signals:
    trace = merged(ranks)
    # The records are reversed so that the first one wins if an optimizer steps several times in one step.
    losses = [(LOSS.of_optimizer(x.optimizer), x.step, x.loss) for x in reversed(trace.records) if x.loss is not None]
    metrics = [(METRIC.of(name), step, x) for name, values in trace.metrics.items() for step, x in values.items()]
    metrics += [(METRIC.of(x.name), x.step, x.total / x.count) for x in held_out(ranks).values()]
    norms = [(name, x.step, value) for x in reversed(trace.records) for name, value in _norms(x)]
    signals: Signals = defaultdict(lambda: np.full(steps, np.nan))
    for name, step, value in [*sorted(losses + metrics, key=lambda entry: entry[0]), *norms]:
        if 1 <= step <= steps:
            signals[name][step - 1] = value
    # Non-finite values have a check of their own.
    return {name: np.where(np.isfinite(series), series, np.nan) for name, series in signals.items()}


def _norms(record: Step) -> Iterator[tuple[Signal, float]]:
    if not record.skipped:
        gradient, update = math.hypot(*record.gradients.values()), math.hypot(*record.updates.values())
        yield GRADIENT.of_optimizer(record.optimizer), gradient
        yield UPDATE.of_optimizer(record.optimizer), update
        if gradient:
            yield RATIO.of_optimizer(record.optimizer), update / gradient
        if clipped := [x.norm / (record.scale or 1 if x.scaled else 1) for x in record.clips if x.norm is not None]:
            yield UNCLIPPED.of_optimizer(record.optimizer), math.hypot(*clipped)
        yield from ((GRADIENT.of(name), value) for name, value in record.gradients.items())
        yield from ((UPDATE.of(name), value) for name, value in record.updates.items())
    yield from ((BUFFER.of(name), value) for name, value in record.buffers.items())
