"""Robust statistics of a noisy curve: its smoothed level, its noise, and where it crosses a level."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convcheck.logs.model import Curve
from convcheck.trace.signals import MAD_TO_SIGMA, Series

_MAX_SEGMENTS = 200


def estimate_noise(values: Series) -> float:
    """Estimate the step-to-step standard deviation. Second differences remove trends; the median ignores spikes."""
    if len(values) < 3:
        return 0.0
    return float(MAD_TO_SIGMA * np.median(np.abs(np.diff(values, 2))) / np.sqrt(6))


def find_final_streak(condition: np.ndarray) -> int:
    """Return the index from which `condition` is true to the end, or its length if the last element is false."""
    return int(np.flatnonzero(~condition).max(initial=-1)) + 1


@dataclass(frozen=True)
class Smoothed:
    """A curve cut into segments of equal length, each with its median, so that the logging interval matters little."""

    curve: Curve
    starts: np.ndarray
    """The index in `curve` at which each segment begins."""
    medians: Series

    @classmethod
    def of(cls, curve: Curve) -> Smoothed:
        count = min(len(curve), _MAX_SEGMENTS)
        starts = np.arange(count) * len(curve) // count
        return cls(curve, starts, np.array([np.median(part) for part in np.split(curve.values, starts[1:])]))

    @property
    def initial(self) -> float:
        """The loss at the start of the run.

        The first value is the best estimate, because a loss falls fastest at the start. It is capped at three times the
        first segment's median in case it is a spike, and is at least the median of the first three in case it is low.
        """
        return float(max(np.median(self.curve.values[:3]), min(self.curve.values[0], 3 * abs(self.medians[0]))))

    @cached_property
    def rolling(self) -> Series:
        """The median of each segment and its two neighbours, so that one lucky segment cannot count as the best."""
        return np.asarray(np.median(sliding_window_view(np.pad(self.medians, 1, "edge"), 3), axis=1))

    def describe_segment(self, segment: int) -> str:
        return self.curve.describe_step(self.curve.steps[self.starts[segment]])

    def noise_before(self, segment: int) -> float:
        return estimate_noise(self.medians[max(segment - 40, 0) : segment])

    def find_crossing(self, segment: int, level: float) -> float:
        """Find the step at which the curve rises above `level`, given the first segment whose median is above it."""
        first = self.starts[max(segment - 1, 0)]
        end = self.starts[segment + 1] if segment + 1 < len(self.starts) else len(self.curve)
        above = self.curve.values[first:end] > level
        # The best split has most values below the level before it, and most above the level after it.
        split = np.argmin(np.concatenate([[0], np.cumsum(np.where(above, 1, -1))])[:-1])
        return float(self.curve.steps[first + split])
