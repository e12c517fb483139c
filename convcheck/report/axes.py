"""Axes: the range that a chart covers, and its ticks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convcheck.report import text
from convcheck.trace.signals import Series

_TINY, _HUGE = 1e-150, 1e150  # so that no span or ratio overflows
_PADDING = 0.07


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool
    ticks: list[tuple[float, str]]

    def place(self, values: Series) -> Series:
        """From 0 at the bottom to 1 at the top. What lies beyond is held to the edge."""
        low, high, values = self.low, self.high, np.clip(values, self.low, self.high)
        if self.log:
            low, high, values = math.log(low), math.log(high), np.log(values)
        return _PADDING + (1 - 2 * _PADDING) * (values - low) / (high - low)


def for_values(values: Series, band: Series) -> Axis:
    """Covers the values, and as much of the band as leaves them legible."""
    values, band = _present(values), _present(band)
    if not values.size:
        return Axis(0, 1, False, [])
    low, high = float(values.min()), float(values.max())
    both = np.concatenate([values, band])
    if low > _TINY and high / low > 50:
        low, high = max(both.min(), low / 3), min(both.max(), high * 3)
        exponents = _whole_numbers(math.log10(low), math.log10(high))
        return Axis(low, high, True, [(10.0**x, _number(10.0**x, 1)) for x in exponents])
    reach = max(high - low, 0.1 * max(abs(low), abs(high)))
    low, high = max(both.min(), low - reach), min(both.max(), high + reach)
    if high - low <= max(1e-4 * abs(high), _TINY):
        margin = 0.01 * abs(high) if abs(high) > _TINY else 1.0
        low, high = low - margin * (low != 0), high + margin
    gap = _round_gap((high - low) / 5.5)
    digits = math.floor(math.log10(max(abs(low), abs(high)))) - math.floor(math.log10(gap)) + 1
    ticks = [x * gap for x in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    return Axis(low, high, False, [(x, _number(x, max(digits, 1))) for x in ticks])


def for_scales(scales: Series) -> Axis:
    exponents = np.log2(_present(scales[scales > _TINY]))
    if not exponents.size:
        return Axis(0, 1, False, [])
    low, high = float(exponents.min()) - 1, float(exponents.max()) + 1
    return Axis(2**low, 2**high, True, [(2.0**x, f"2^{x}" if x else "1") for x in _whole_numbers(low, high)])


def for_shares(shares: Series) -> Axis:
    """Always reaches the alarm."""
    peak = float(_present(shares).max(initial=0))
    if peak <= 2:
        return Axis(0, max(peak, 1.1), False, [(0, "0"), (0.5, "50%"), (1, "alarm")])
    exponents = _whole_numbers(0, math.log10(peak))[1:]
    return Axis(0.1, peak, True, [(0.1, "10%"), (1, "alarm"), *((10.0**x, text.share(10.0**x)) for x in exponents)])


def bent(used: Series) -> Series:
    """Signed shares of a band, on a scale that is about linear within it and logarithmic beyond."""
    return np.arcsinh(2 * used)


def for_distances(used: Series) -> Axis:
    """For bent values. It is centred on the band, and has a tick at the farthest value if that is well outside."""
    farthest = used[np.nanargmax(np.abs(used))]
    reach = float(bent(np.maximum(abs(farthest), 1.5)))
    beyond = [(math.copysign(reach, farthest), text.share(abs(farthest)))] if abs(farthest) > 1.5 else []
    return Axis(-reach, reach, False, [(0, "band"), *beyond])


def step_ticks(steps: int) -> list[tuple[int, str]]:
    gap = max(round(_round_gap(steps / 5)), 1)
    return [(x, f"{x // 1000}k" if x % 1000 == 0 else str(x)) for x in sorted({1, *range(gap, steps + 1, gap)})]


def _present(values: Series) -> Series:
    return np.clip(values[~np.isnan(values)], -_HUGE, _HUGE)


def _round_gap(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)


def _whole_numbers(low: float, high: float) -> list[int]:
    gap = max(math.ceil((high - low) / 4.5), 1)
    return list(range(math.ceil(low / gap) * gap, math.floor(high) + 1, gap))


def _number(value: float, digits: int) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:.6g}"
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}"
