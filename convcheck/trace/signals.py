"""The numbers of a run that bands are drawn around. Each is a series over steps, with NaN where it has no value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

Series = NDArray[np.float64]
Signals = dict[str, Series]

LOSS, GRADIENT, UPDATE, RATIO, UNCLIPPED = "loss", "gradient", "update", "update per gradient", "unclipped gradient"
METRIC, BUFFER = "metric", "buffer"


def split(name: str) -> tuple[str, str | None]:
    """A signal's family, and the tensor or metric that it is about. `loss#2` is the second optimizer's."""
    family, _, subject = name.partition(":")
    return family.partition("#")[0], subject or None


def describe(name: str) -> str:
    family, subject = split(name)
    if family == METRIC:
        return str(subject)
    words = {LOSS: "the loss", RATIO: "the update's size relative to the gradient's"}.get(family, f"the {family} norm")
    optimizer = name.partition(":")[0].partition("#")[2]
    return words + (f" of {subject}" if subject else f" of optimizer {optimizer}" if optimizer else "")


def signals_of(ranks: list[Trace], steps: int) -> Signals:
    signals: Signals = defaultdict(lambda: np.full(steps, np.nan))
    shared: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for trace in ranks:
        # Reversed, so that the first counts where an optimizer steps several times in one step.
        for record in reversed(trace.records):
            if record.loss is not None:
                shared[LOSS + _suffix(record), record.step][trace.rank] = record.loss
        for name, values in trace.metrics.items():
            for step, value in values.items():
                shared[f"{METRIC}:{name}", step][trace.rank] = value
    for (name, step), by_rank in sorted(shared.items()):
        if 1 <= step <= steps:
            signals[name][step - 1] = sum(by_rank.values()) / len(by_rank)
    for record in reversed(ranks[0].records):
        if 1 <= record.step <= steps:
            for name, value in _norms(record):
                signals[name][record.step - 1] = value
    # Values that are not finite have a check of their own.
    return {name: np.where(np.isfinite(series), series, np.nan) for name, series in signals.items()}


def _suffix(record: Step) -> str:
    return f"#{record.optimizer + 1}" if record.optimizer else ""


def _norms(record: Step) -> Iterator[tuple[str, float]]:
    if not record.skipped:
        gradient, update = math.hypot(*record.gradients.values()), math.hypot(*record.updates.values())
        yield GRADIENT + _suffix(record), gradient
        yield UPDATE + _suffix(record), update
        if gradient:
            yield RATIO + _suffix(record), update / gradient
        if clipped := [x.norm / (record.scale or 1 if x.scaled else 1) for x in record.clips if x.norm is not None]:
            yield UNCLIPPED + _suffix(record), math.hypot(*clipped)
        yield from ((f"{GRADIENT}:{name}", value) for name, value in record.gradients.items())
        yield from ((f"{UPDATE}:{name}", value) for name, value in record.updates.items())
    yield from ((f"{BUFFER}:{name}", value) for name, value in record.buffers.items())
