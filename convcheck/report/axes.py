"""The range of values that a chart covers, and its scale."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from convcheck.report import matplotlib_import
from convcheck.trace.signals import Series

if TYPE_CHECKING:
    from matplotlib.scale import ScaleBase

_TINY, _HUGE = 1e-150, 1e150  # so that no span or ratio overflows
_PADDING = 0.08
NEAR_THE_BAND = 1.5
"""The share of a band that a strip shows on each side, at the least."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    kind: Literal["linear", "log", "asinh"] = "linear"

    @cached_property
    def scale(self) -> ScaleBase:
        matplotlib_import.load()
        from matplotlib.scale import AsinhScale, LinearScale, LogScale

        if self.kind == "asinh":
            return AsinhScale(None, linear_width=0.5)
        return LogScale(None) if self.kind == "log" else LinearScale(None)

    @property
    def limits(self) -> Series:
        """The values at the frame's bottom and top, which leave room for a mark at either end of the range."""
        return np.asarray(self.scale.get_transform().inverted().transform(self._padded(_PADDING)))

    def clip(self, values: ArrayLike) -> Series:
        return np.asarray(np.clip(values, self.low, self.high), float)

    def clip_beyond_frame(self, values: ArrayLike) -> Series:
        """For a band. If it were clipped inside the frame, it would seem to end there."""
        return np.asarray(np.clip(values, *self._beyond_frame), float)

    def place(self, values: ArrayLike) -> Series:
        """From 0 at the frame's bottom to 1 at its top."""
        bottom, top = self._padded(_PADDING)
        return np.asarray(
            (self.scale.get_transform().transform(self.clip_beyond_frame(values)) - bottom) / (top - bottom)
        )

    @cached_property
    def _beyond_frame(self) -> Series:
        return np.asarray(self.scale.get_transform().inverted().transform(self._padded(2 * _PADDING)))

    def _padded(self, share: float) -> Series:
        low, high = self.scale.get_transform().transform([self.low, self.high])
        return np.array([low - share * (high - low), high + share * (high - low)])


def for_values(values: Series, band: Series) -> Axis:
    """Covers the values, and as much of the band as leaves them legible."""
    values, band = _present(values), _present(band)
    if not values.size:
        return Axis(0, 1)
    low, high = float(values.min()), float(values.max())
    both = np.concatenate([values, band])
    if low > _TINY and high / low > 50:
        return Axis(max(both.min(), low / 3), min(both.max(), high * 3), "log")
    reach = max(high - low, 0.1 * max(abs(low), abs(high)))
    low, high = max(both.min(), low - reach), min(both.max(), high + reach)
    if high - low > max(1e-4 * abs(high), _TINY):
        return Axis(low, high)
    margin = 0.01 * abs(high) if abs(high) > _TINY else 1.0
    return Axis(low - margin if low else 0, high + margin)


def for_scales(scales: Series) -> Axis:
    """Covers the loss scales, and one doubling beyond them on each side."""
    scales = _present(scales[scales > _TINY])
    return Axis(scales.min() / 2, scales.max() * 2, "log") if scales.size else Axis(0.5, 2, "log")


def for_shares(shares: Series) -> Axis:
    """Covers the shares of a band, and always reaches the alarm."""
    peak = float(_present(shares).max(initial=0))
    return Axis(0, max(peak, 1.1)) if peak <= 2 else Axis(0.1, peak, "log")


def for_distances(farthest: float) -> Axis:
    """Covers signed shares of a band. It is about linear within the band and logarithmic beyond."""
    reach = max(abs(farthest), NEAR_THE_BAND)
    return Axis(-reach, reach, "asinh")


def _present(values: Series) -> Series:
    return np.clip(values[~np.isnan(values)], -_HUGE, _HUGE)
