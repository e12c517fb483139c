"""Robust measures of a curve: its level over time, and its noise."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convcheck.logs.model import Curve
from convcheck.trace.signals import Series

LASTING = 3
"""So many levels in a row are no spike."""
_STRETCHES = 200
_MAD_TO_SIGMA = 1.4826


def noise(values: Series) -> float:
    """The standard deviation from step to step. Second differences leave out a trend, and the median a spike."""
    if len(values) < 3:
        return 0.0
    return float(_MAD_TO_SIGMA * np.median(np.abs(np.diff(values, 2))) / np.sqrt(6))


@dataclass(frozen=True)
class Levels:
    """A curve as the medians of stretches, so that the logging interval matters little."""

    curve: Curve
    starts: np.ndarray
    values: Series

    @classmethod
    def of(cls, curve: Curve) -> Levels:
        count = min(len(curve), _STRETCHES)
        starts = np.arange(count) * len(curve) // count
        return cls(curve, starts, np.array([np.median(part) for part in np.split(curve.values, starts[1:])]))

    @property
    def start(self) -> float:
        """Where the loss was before training had done much."""
        return float(max(np.median(self.curve.values[:3]), min(self.curve.values[0], 3 * abs(self.values[0]))))

    @cached_property
    def steady(self) -> Series:
        """Each level as the median with its neighbours, so that no lucky stretch counts as the best."""
        return np.asarray(np.median(sliding_window_view(np.pad(self.values, 1, "edge"), 3), axis=1))

    def place(self, at: int) -> str:
        return self.curve.place(self.curve.steps[self.starts[at]])

    def noise_before(self, at: int) -> float:
        return noise(self.values[max(at - 40, 0) : at])

    def first_above(self, at: int, level: float) -> float:
        """The step at which the curve passes a level that stretch `at` is the first to pass."""
        first, last = self.starts[max(at - 1, 0)], self.starts[at + 1] if at + 1 < len(self.starts) else len(self.curve)
        above = self.curve.values[first:last] > level
        # Where most lie above after it, and below before it.
        split = np.argmin(np.concatenate([[0], np.cumsum(np.where(above, 1, -1))])[:-1])
        return float(self.curve.steps[first + split])


def final_stretch(holds: np.ndarray) -> int:
    """From where it holds to the end. The length, if it does not hold at the end."""
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1
