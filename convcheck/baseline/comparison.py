"""Scores a run's signals against their bands, and finds where they leave them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, DRIFT_STEPS, Band
from convcheck.trace.signals import LOSS, Series, Signal, Signals

_LIMITS = {True: DRIFT_ALARM, False: ALARM}
"""The largest healthy |z|, by whether it is a drift."""


@dataclass(frozen=True)
class Departure:
    """A signal's value at one step, with its band. With `drift`, `z` is the mean over the last DRIFT_STEPS steps."""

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
        """A sort key: the earliest step first, then the loss, then the other signals of the whole network."""
        return self.step, self.family != LOSS, self.subject is not None


class Comparison:
    def __init__(
        self,
        signals: Signals,
        bands: dict[Signal, Band],
        confirming: Sequence[Comparison] = (),
        confirmed: Sequence[tuple[str, int, bool]] | None = None,
    ) -> None:
        """A departure counts only if every `confirming` rerun goes at least half as far in the same direction.

        Rounding error has heavy tails: a ReLU that flips, or a tie in a saturated softmax, can put one run in twenty
        far beyond all twins. A rerun with different rounding removes such an outlier, but not a fault. A report does
        not have those reruns, so it passes their result as `confirmed` instead.
        """
        self.signals, self.confirming, self._confirmed = signals, confirming, confirmed
        self.bands = {name: band for name, band in bands.items() if name in signals}
        self.z = {name: band.z(signals[name]) for name, band in self.bands.items()}

    @cached_property
    def drifts(self) -> Signals:
        """The moving average of z, for each signal of the whole network."""
        result = {}
        for name, z in self.z.items():
            present = ~np.isnan(z)
            if name.subject is None and present.sum() >= DRIFT_STEPS:
                result[name] = np.full_like(z, np.nan)
                means = np.convolve(z[present], np.ones(DRIFT_STEPS) / DRIFT_STEPS, "valid")
                result[name][np.flatnonzero(present)[DRIFT_STEPS - 1 :]] = means
        return result

    @cached_property
    def departures(self) -> list[Departure]:
        """Each signal's first departure from its band, sorted by step and then by size."""
        if self._confirmed is not None:
            return [
                self.departure(Signal(name), step, drift)
                for name, step, drift in self._confirmed
                if name in self._scores(drift)
            ]
        result = {}
        for drift, limit in _LIMITS.items():
            for name, z in self._scores(drift).items():
                outside = np.abs(z) > limit
                for rerun in self.confirming:
                    outside &= ~self._is_vetoed_by(rerun, name, drift)
                if outside.any():
                    result[name] = self.departure(name, int(outside.argmax()) + 1, drift)
        return sorted(result.values(), key=lambda departure: (departure.step, -abs(departure.z)))

    def _is_vetoed_by(self, rerun: Comparison, name: Signal, drift: bool) -> NDArray[np.bool_]:
        """At each step, whether the rerun goes less than halfway to the limit. With no value there, it cannot veto."""
        along = rerun._scores(drift).get(name, np.nan) * np.sign(self._scores(drift)[name])
        return np.less(along, _LIMITS[drift] / 2)

    def count_vetoes(self, departure: Departure) -> int:
        name, drift = departure.signal, departure.drift
        return sum(bool(self._is_vetoed_by(x, name, drift)[departure.step - 1]) for x in self.confirming)

    @property
    def peak(self) -> Departure:
        """The deviation that `band_used` measures, whether or not it counts as a departure."""
        shares = {
            (name, drift): np.nan_to_num(np.abs(z)) / limit
            for drift, limit in _LIMITS.items()
            for name, z in self._scores(drift).items()
        }
        name, drift = max(shares, key=lambda x: shares[x].max())
        return self.departure(name, int(shares[name, drift].argmax()) + 1, drift)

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
        """The largest deviation, as a share of its limit. A value above 1 is a departure, if reruns confirm it."""
        return max(_peak(self.z.values()) / ALARM, _peak(self.drifts.values()) / DRIFT_ALARM)


def _peak(series: Iterable[Series]) -> float:
    return max((float(np.nan_to_num(np.abs(z)).max()) for z in series), default=0.0)
