"""A run's signals, scored against their bands."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, DRIFT_STEPS, Band
from convcheck.trace.signals import Signals, split


@dataclass(frozen=True)
class Departure:
    signal: str
    step: int
    z: float
    value: float
    expected: float
    low: float
    high: float
    drift: bool = False

    @property
    def family(self) -> str:
        return split(self.signal)[0]

    @property
    def subject(self) -> str | None:
        return split(self.signal)[1]


class Comparison:
    def __init__(self, signals: Signals, bands: dict[str, Band]) -> None:
        self.signals = signals
        self.bands = {name: band for name, band in bands.items() if name in signals}
        self.z = {name: band.z(signals[name]) for name, band in self.bands.items()}

    @cached_property
    def drifts(self) -> Signals:
        """The mean of z over the stretch of steps that ends at each step."""
        found = {}
        for name, z in self.z.items():
            present = ~np.isnan(z)
            if split(name)[1] is None and present.sum() >= DRIFT_STEPS:
                found[name] = np.full_like(z, np.nan)
                means = np.convolve(z[present], np.ones(DRIFT_STEPS) / DRIFT_STEPS, "valid")
                found[name][np.flatnonzero(present)[DRIFT_STEPS - 1 :]] = means
        return found

    @cached_property
    def departures(self) -> list[Departure]:
        """Where each signal first leaves its band: the earliest first, and then the farthest."""
        found = {}
        for scores, limit, drift in ((self.drifts, DRIFT_ALARM, True), (self.z, ALARM, False)):
            for name, z in scores.items():
                if (outside := np.flatnonzero(np.abs(z) > limit)).size:
                    found[name] = self.departure(name, int(outside[0]) + 1, drift)
        return sorted(found.values(), key=lambda departure: (departure.step, -abs(departure.z)))

    def departure(self, name: str, step: int, drift: bool = False) -> Departure:
        band, at = self.bands[name], step - 1
        z = (self.drifts if drift else self.z)[name][at]
        expected, low, high = (float(band.at(score)[at]) for score in (0, -ALARM, ALARM))
        return Departure(name, step, float(z), float(self.signals[name][at]), expected, low, high, drift)

    @property
    def band_used(self) -> float:
        """How much of the room before an alarm the run took up. Above 1 it fails."""
        return max(_peak(self.z.values()) / ALARM, _peak(self.drifts.values()) / DRIFT_ALARM)


def _peak(series: Iterable[np.ndarray]) -> float:  # type: ignore[type-arg]
    return max((float(np.nan_to_num(np.abs(z)).max()) for z in series), default=0.0)
