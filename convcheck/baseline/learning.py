"""Measures whether a loss falls by more than its noise, and whether it has to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convcheck.trace.reader import Trace
from convcheck.trace.signals import LOSS, MAD_TO_SIGMA, Series, Signal, Signals, signals_of

LEAST_FALL = 0.02


@dataclass(frozen=True)
class Fall:
    first: float
    last: float
    noise: float
    """The standard error of first - last, from the loss's jitter between batches."""

    @property
    def size(self) -> float:
        return self.first - self.last

    @property
    def is_clear(self) -> bool:
        return self.size > max(LEAST_FALL * abs(self.first), 2 * self.noise)

    def __str__(self) -> str:
        return f"from {self.first:.4g} to {self.last:.4g}"


def fall(loss: Series) -> Fall | None:
    """Compare the mean over the first fifth of the steps with the mean over the last fifth."""
    values = loss[~np.isnan(loss)]
    if len(values) < 2:
        return None
    count = max(len(values) // 5, 1)
    noise = float(jitter(values) * np.sqrt(2 / count))
    return Fall(float(values[:count].mean()), float(values[-count:].mean()), noise)


def jitter(values: Series) -> float:
    """Estimate the standard deviation between batches, by a median absolute deviation, which spikes do not affect."""
    changes = np.diff(values)
    return float(np.median(np.abs(changes - np.median(changes))) * MAD_TO_SIGMA / np.sqrt(2))


def falls(signals: Signals) -> dict[Signal, Fall]:
    """Return the fall of each optimizer's loss."""
    result = {name: fall(series) for name, series in signals.items() if name.family == LOSS}
    return {name: value for name, value in result.items() if value}


def is_resumed(trace: Trace) -> bool:
    """Whether an optimizer had taken steps before the run began, which means that it came from a checkpoint."""
    first_states = {x.optimizer: x.state for x in reversed(trace.records) if x.state}
    return any(x.step_count or x.sizes.get("momentum_buffer") or x.sizes.get("exp_avg") for x in first_states.values())


def find_missing_fall(ranks: list[Trace]) -> Fall | None:
    """Return the first loss's change if no loss clearly falls. A resumed run may have converged, so it is exempt."""
    changes = list(falls(signals_of(ranks, len(ranks[0].steps))).values())
    if not changes or any(x.is_clear for x in changes) or is_resumed(ranks[0]):
        return None
    return changes[0]
