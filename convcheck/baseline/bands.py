"""The band rule: how far a signal is from where rounding alone would put it."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

import numpy as np

from convcheck.baseline.model import Baseline, Spread
from convcheck.core.formats import FORMATS, band_format
from convcheck.trace.signals import BUFFER, GRADIENT, LOSS, METRIC, RATIO, UPDATE, Series, Signal, Signals

ALARM = 12.0
"""The largest |z| that a healthy run may reach."""
DRIFT_ALARM = 6.0
"""The same for the mean of z over DRIFT_STEPS steps, in signals of the whole network."""
DRIFT_STEPS = 10
_POOLED_STEPS = 2
_FIRST_UPDATE_MARGIN = 3
_LEAST_IN_A_TENSOR = 1e-3


def knees(reference: Signals) -> Signals:
    """Signals are compared as asinh(value / knee): a logarithm above the knee, and linear below it.

    A plain logarithm would magnify noise without limit in a loss that converges to zero, or in a gradient whose true
    value is zero. So the knee is a small share of the signal's own peak so far, and of its family's size.
    """
    sizes = {name: np.nan_to_num(np.abs(series)) for name, series in reference.items()}
    found = {}
    for name, size in sizes.items():
        family, subject = name.family, name.subject
        knee = 0.02 * np.maximum.accumulate(size)
        if family in (LOSS, METRIC) and (reference[name] <= 0).any():  # it may cross zero at any step
            knee = np.full_like(size, size.max())
        elif subject and family in (GRADIENT, UPDATE) and family in sizes:
            whole = np.maximum.accumulate(sizes[family])
            # In a replay, the first optimizer may skip its first steps while another takes them.
            knee = np.maximum(knee, 1e-4 * np.maximum(whole, whole[np.argmax(whole > 0)]))
        elif family == BUFFER:
            knee = np.maximum(knee, 1e-4)
        found[name] = np.maximum(knee, 1e-20)
    return found


def spreads(reference: Signals, twins: list[Signals]) -> dict[Signal, Spread]:
    found = {}
    for name, knee in knees(reference).items():
        runs = np.array([run.get(name, np.full_like(knee, np.nan)) for run in (reference, *twins)])
        bent = np.arcsinh(runs / knee)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # steps at which the signal has no value
            offset, deviation = np.nanmean(bent, 0) - bent[0], np.nanstd(bent, 0, ddof=1)
        if name.family == METRIC:
            deviation = np.maximum(deviation, _grain(runs) / np.hypot(runs[0], knee))
        found[name] = Spread(offset, deviation)
    return found


def _grain(runs: Series) -> float:
    """For a metric that counts, such as accuracy, half of one count. Its twins may all agree, and a case be one off."""
    present = runs[:, ~np.isnan(runs).any(0)]
    if not present.size or not any(len(set(column)) < len(column) - 1 for column in present.T):
        return 0.0
    peak, gaps = float(np.abs(present).max()), np.diff(np.unique(present))
    return float(np.clip(gaps.min() / 2 if gaps.size else peak, 1e-3 * peak, 0.02 * peak))


def _pooled(deviation: Series) -> Series:
    """Root mean square over neighbouring steps: a handful of twins gives a poor estimate at any single one."""
    present = ~np.isnan(deviation)
    window = np.ones(2 * _POOLED_STEPS + 1)
    inner = slice(_POOLED_STEPS, -_POOLED_STEPS)
    pooled = np.full_like(deviation, np.nan)
    if present.any():
        squares = deviation[present] ** 2
        pooled[present] = np.sqrt(
            np.convolve(squares, window)[inner] / np.convolve(np.ones_like(squares), window)[inner]
        )
    return pooled


@dataclass(frozen=True)
class Band:
    centre: Series
    sigma: Series
    knee: Series

    def z(self, values: Series) -> Series:
        scores: Series = (np.arcsinh(values / self.knee) - self.centre) / self.sigma
        return scores

    def until(self, step: int) -> Band:
        return Band(np.where(np.arange(len(self.centre)) < step, self.centre, np.nan), self.sigma, self.knee)

    def at(self, z: float) -> Series:
        """The values that would score z."""
        values: Series = np.sinh(np.clip(self.centre + z * self.sigma, -100, 100)) * self.knee
        return values


def bands_of(baseline: Baseline, precision: str, replay: Signals | None = None) -> dict[Signal, Band]:
    """None without twins of that format. With a replay they are centred on it instead, and keep the twins' spread."""
    number_format = band_format(precision)
    if number_format not in baseline.spreads:
        return {}
    if replay is not None:
        return _bands(baseline, number_format, replay)
    if number_format not in baseline.derived:
        baseline.derived[number_format] = _bands(baseline, number_format, None)
    return dict(baseline.derived[number_format])


def _bands(baseline: Baseline, number_format: str, replay: Signals | None) -> dict[Signal, Band]:
    spreads = baseline.spreads[number_format]
    signals = baseline.signals if replay is None else replay
    sigmas = {name: _pooled(spread.deviation) for name, spread in spreads.items()}
    floors = _floors(baseline, sigmas, FORMATS[number_format].roundoff)
    found = {}
    for name, knee in knees(signals).items():
        if name not in spreads:
            continue
        centre, sigma = np.arcsinh(signals[name] / knee), sigmas[name]
        if replay is None:
            centre = centre + spreads[name].offset
        else:
            sigma = _for_replay(np.hypot(sigma, spreads[name].offset), name, replay)
        if name in (UPDATE, RATIO) and np.isfinite(centre).any():
            # The first update is free of chaos, and so the sharpest test of a learning rate. Pooling would blunt it.
            first = int(np.isfinite(centre).argmax())
            sigma[first] = min(sigma[first], _FIRST_UPDATE_MARGIN * spreads[name].deviation[0])
        found[name] = Band(centre, np.maximum(sigma, floors[name]), knee)
    return found


def _floors(baseline: Baseline, sigmas: Signals, roundoff: float) -> dict[Signal, Series | float]:
    """The least spread of each signal. Among a thousand tensors, some have twins that agree by luck."""
    floors: dict[Signal, Series | float] = dict.fromkeys(sigmas, roundoff)
    sizes = {name: max(math.prod(tensor.shape), 1) for name, (_, tensor) in baseline.reference.tensors.items()}
    for family in (GRADIENT, UPDATE, BUFFER):
        names = [name for name in sigmas if name.family == family and name.subject]
        if not names:
            continue
        typical = np.median(np.nan_to_num([sigmas[name] for name in names]), 0) if family != BUFFER else 0.0
        for name in names:
            # Adam moves an element whose gradient is near zero by a whole step either way. That is too rare for
            # the twins to show, and in a small tensor it is a large share of the update.
            one_element = 0.1 / sizes.get(str(name.subject), math.inf) if family == UPDATE else 0.0
            floors[name] = np.maximum(typical / 2, max(roundoff, _LEAST_IN_A_TENSOR, one_element))
    return floors


def _for_replay(sigma: Series, name: Signal, replay: Signals) -> Series:
    # After skipped steps a run is as far along as the reference was earlier, yet it sees the later batches.
    behind = np.cumsum(np.isnan(replay.get(GRADIENT, np.zeros_like(sigma))))
    earlier = sigma[np.maximum(np.arange(len(sigma)) - behind, 0)]
    # The replay is a single run, as noisy as the case. It also takes another path than the twins took.
    widened: Series = np.fmax(sigma, earlier) * np.sqrt(2)
    return widened
