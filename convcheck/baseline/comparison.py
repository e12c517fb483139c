"""A run's signals, scored against their bands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, DRIFT_STEPS, Band
from convcheck.trace.signals import LOSS, Series, Signal, Signals


@dataclass(frozen=True)
class Departure:
    signal: Signal
    step: int
    z: float
    value: float
    expected: float
    low: float
    high: float
    drift: bool = False

    @property
    def family(self) -> Signal:
        return self.signal.family

    @property
    def subject(self) -> str | None:
        return self.signal.subject

    def prominence(self) -> tuple[int, bool, bool]:
        """Sorts the earliest first, and within a step the whole network's signals, which are the easier to read."""
        return self.step, self.family != LOSS, self.subject is not None


class Comparison:
    def __init__(
        self,
        signals: Signals,
        bands: dict[Signal, Band],
        confirming: Sequence[Comparison] = (),
        confirmed: Sequence[tuple[str, int, bool]] | None = None,
    ) -> None:
        """`confirming` holds reruns under other rounding. A departure counts only where all go half as far its way.

        Rounding has heavy tails: a ReLU that flips, or a tie in a saturated softmax, can throw one run in twenty far
        beyond all twins. Other rounding undoes that, and it does not undo a fault. A report, which has no
        such reruns, is told the departures that they `confirmed`.
        """
        self.signals, self.confirming, self._confirmed = signals, confirming, confirmed
        self.bands = {name: band for name, band in bands.items() if name in signals}
        self.z = {name: band.z(signals[name]) for name, band in self.bands.items()}

    @cached_property
    def drifts(self) -> Signals:
        """The mean of z over the stretch of steps that ends at each step."""
        found = {}
        for name, z in self.z.items():
            present = ~np.isnan(z)
            if name.subject is None and present.sum() >= DRIFT_STEPS:
                found[name] = np.full_like(z, np.nan)
                means = np.convolve(z[present], np.ones(DRIFT_STEPS) / DRIFT_STEPS, "valid")
                found[name][np.flatnonzero(present)[DRIFT_STEPS - 1 :]] = means
        return found

    @cached_property
    def departures(self) -> list[Departure]:
        """Where each signal first leaves its band: the earliest first, and then the farthest."""
        if self._confirmed is not None:
            return [
                self.departure(Signal(name), step, drift)
                for name, step, drift in self._confirmed
                if name in self._scores(drift)
            ]
        found = {}
        for limit, drift in ((DRIFT_ALARM, True), (ALARM, False)):
            for name, z in self._scores(drift).items():
                outside = np.abs(z) > limit
                for rerun in self.confirming:  # one that has no value there excuses nothing
                    outside &= ~(rerun._scores(drift).get(name, np.nan) * np.sign(z) < limit / 2)
                if outside.any():
                    found[name] = self.departure(name, int(outside.argmax()) + 1, drift)
        return sorted(found.values(), key=lambda departure: (departure.step, -abs(departure.z)))

    @property
    def first(self) -> Departure | None:
        return min(self.departures, key=Departure.prominence, default=None)

    def _scores(self, drift: bool) -> Signals:
        return self.drifts if drift else self.z

    def departure(self, name: Signal, step: int, drift: bool = False) -> Departure:
        band, at = self.bands[name], step - 1
        z = self._scores(drift)[name][at]
        expected, low, high = (float(band.at(score)[at]) for score in (0, -ALARM, ALARM))
        return Departure(name, step, float(z), float(self.signals[name][at]), expected, low, high, drift)

    @property
    def band_used(self) -> float:
        """How much of the room before an alarm the run took up. Above 1 it fails."""
        return max(_peak(self.z.values()) / ALARM, _peak(self.drifts.values()) / DRIFT_ALARM)


def _peak(series: Iterable[Series]) -> float:
    return max((float(np.nan_to_num(np.abs(z)).max()) for z in series), default=0.0)
