"""Measures whether a loss falls by more than its noise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convcheck.trace.signals import LOSS, MAD_TO_SIGMA, Series, Signal, Signals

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
    changes = np.diff(values)
    # The median absolute deviation is robust to spikes.
    jitter = np.median(np.abs(changes - np.median(changes))) * MAD_TO_SIGMA / np.sqrt(2)
    return Fall(float(values[:count].mean()), float(values[-count:].mean()), float(jitter * np.sqrt(2 / count)))


def falls(signals: Signals) -> dict[Signal, Fall]:
    """Return the fall of each optimizer's loss."""
    result = {name: fall(series) for name, series in signals.items() if name.family == LOSS}
    return {name: value for name, value in result.items() if value}
