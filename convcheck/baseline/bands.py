"""Computes bands: the range of each signal that rounding alone explains.

A band is centred on the mean of the reference and its twins, and reaches `ALARM` of their standard deviations to each
side. docs/verdicts.md gives the reason for each refinement.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from convcheck.baseline.model import Baseline, Spread
from convcheck.core.formats import FORMATS, band_format
from convcheck.trace.signals import (
    BUFFER,
    GRADIENT,
    GRADIENT_DIRECTION,
    LOSS,
    METRIC,
    RATIO,
    UPDATE,
    Series,
    Signal,
    Signals,
)

ALARM = 12.0
"""The largest |z| that a healthy run may reach."""
DRIFT_ALARM = 6.0
"""The limit for the mean of z over DRIFT_STEPS steps. It applies only to signals of the whole network."""
DRIFT_STEPS = 10
POOLED_STEPS = 2
"""The twins' variance is averaged over this many steps to each side."""
_FIRST_UPDATE_MARGIN = 3
"""At the first update, the pooled standard deviation is capped at this many times the unpooled one."""
_LEAST_TENSOR_SPREAD = 1e-3
NEGLIGIBLE_GRADIENT = 1e-4
"""A gradient below this share of the total norm may be only cancellation noise, as in a bias before BatchNorm."""
_NOISE_OVER_FP32 = 10
"""Such a gradient is noise if the twins' is this many times the reference's. A real one has the same size in both."""
_HALF_NOISE_ROUNDOFFS, _RANDOM_DIRECTION = 4, 0.5
"""In half precision, such noise reaches this many roundoffs of the total norm. Twins turn it by this distance."""
_NOISE_REACH = 4
"""A band reaches at least this many times the typical difference between identical runs of the case."""
MOST_WIDENING = 5.0
"""Noise that needs a band wider than this is over ten times the format's rounding, and is a fault of its own."""


def linear_thresholds(reference: Signals) -> Signals:
    """Return each signal's threshold. Signals are compared as asinh(value / threshold), which is linear below it.

    A plain logarithm would magnify noise without limit in a loss that converges to zero, or in a gradient whose true
    value is zero. So the threshold is a small share of the signal's peak so far, or of the whole network's norm.
    """
    sizes = {name: np.nan_to_num(np.abs(series)) for name, series in reference.items()}
    result = {}
    for name, size in sizes.items():
        family, subject = name.family, name.subject
        threshold = 0.02 * np.maximum.accumulate(size)
        if family in (LOSS, METRIC) and (reference[name] <= 0).any():  # it may cross zero at any step
            threshold = np.full_like(size, size.max())
        elif subject and family in (GRADIENT, UPDATE) and family in sizes:
            whole = np.maximum.accumulate(sizes[family])
            # In a replay, the first optimizer may skip its first steps while another takes them.
            threshold = np.maximum(threshold, 1e-4 * np.maximum(whole, whole[np.argmax(whole > 0)]))
        elif family == BUFFER:
            threshold = np.maximum(threshold, 1e-4)
        result[name] = np.maximum(threshold, 1e-20)
    return result


def spreads(reference: Signals, twins: list[Signals]) -> dict[Signal, Spread]:
    """Measure how far the twins scatter around the reference in each signal."""
    result = {}
    for name, threshold in linear_thresholds(reference).items():
        runs = np.array([run.get(name, np.full_like(threshold, np.nan)) for run in (reference, *twins)])
        compressed = np.arcsinh(runs / threshold)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # steps at which the signal has no value
            offset, deviation = np.nanmean(compressed, 0) - compressed[0], np.nanstd(compressed, 0, ddof=1)
        if name.family == METRIC:
            deviation = np.maximum(deviation, _half_count(runs) / np.hypot(runs[0], threshold))
        result[name] = Spread(offset, deviation)
    return result


def _half_count(runs: Series) -> float:
    """Return half the step size of a discrete metric, such as accuracy. A healthy case may differ by one count."""
    present = runs[:, ~np.isnan(runs).any(0)]
    if not present.size or not any(len(set(column)) < len(column) - 1 for column in present.T):
        return 0.0
    peak, gaps = float(np.abs(present).max()), np.diff(np.unique(present))
    return float(np.clip(gaps.min() / 2 if gaps.size else peak, 1e-3 * peak, 0.02 * peak))


def _pooled(deviation: Series) -> Series:
    """Take the root mean square over neighbouring steps, since a few twins give a poor estimate at any one step."""
    present = ~np.isnan(deviation)
    window = np.ones(2 * POOLED_STEPS + 1)
    inner = slice(POOLED_STEPS, -POOLED_STEPS)
    pooled = np.full_like(deviation, np.nan)
    if present.any():
        squares = deviation[present] ** 2
        pooled[present] = np.sqrt(
            np.convolve(squares, window)[inner] / np.convolve(np.ones_like(squares), window)[inner]
        )
    return pooled


@dataclass(frozen=True)
class Band:
    """One signal's band at every step. `centre` and `sigma` are on the axis asinh(value / threshold)."""

    centre: Series
    sigma: Series
    threshold: Series

    def z(self, values: Series) -> Series:
        scores: Series = (np.arcsinh(values / self.threshold) - self.centre) / self.sigma
        return scores

    def until(self, step: int) -> Band:
        """Return a copy that ends with that step."""
        return Band(np.where(np.arange(len(self.centre)) < step, self.centre, np.nan), self.sigma, self.threshold)

    def widened(self, factors: Series) -> Band:
        return replace(self, sigma=self.sigma * np.minimum(factors, MOST_WIDENING))

    def at(self, z: float) -> Series:
        """Return the values that would score z."""
        values: Series = np.sinh(np.clip(self.centre + z * self.sigma, -100, 100)) * self.threshold
        return values


def measure_widening(band: Band, values: Series, repeats: list[Series]) -> Series:
    """Return the factor by which a band must widen at each step, to hold the noise between a run and its repeats."""
    squares = np.array([band.z(x) - band.z(values) for x in repeats]) ** 2
    present = np.isfinite(squares)
    # Only earlier steps are pooled. Later ones would let the chaos that a fault causes hide the fault's beginning.
    window = np.ones(2 * POOLED_STEPS + 1)
    total, count = (np.convolve(x.sum(0), window)[: len(values)] for x in (np.where(present, squares, 0), present))
    factors: Series = np.maximum(_NOISE_REACH * np.sqrt(total / np.maximum(count, 1)) / ALARM, 1)
    return factors


def bands_of(baseline: Baseline, precision: str, replay: Signals | None = None) -> dict[Signal, Band]:
    """Return the bands for a precision, centred on the replay if there is one. Without its twins there are none."""
    number_format = band_format(precision, baseline.precision)
    if number_format not in baseline.spreads:
        return {}
    if replay is not None:
        return _compute_bands(baseline, number_format, replay)
    if number_format not in baseline.cached_bands:
        baseline.cached_bands[number_format] = _compute_bands(baseline, number_format, None)
    return dict(baseline.cached_bands[number_format])


def _compute_bands(baseline: Baseline, number_format: str, replay: Signals | None) -> dict[Signal, Band]:
    spreads = baseline.spreads[number_format]
    signals = baseline.signals if replay is None else replay
    sigmas = {name: _pooled(spread.deviation) for name, spread in spreads.items()}
    floors = _least_sigmas(baseline, sigmas, FORMATS[number_format].roundoff)
    result = {}
    for name, threshold in linear_thresholds(signals).items():
        if name not in spreads:
            continue
        centre, sigma = np.arcsinh(signals[name] / threshold), sigmas[name]
        if replay is None:
            centre = centre + spreads[name].offset
        else:
            sigma = _widen_for_replay(np.hypot(sigma, spreads[name].offset), name, replay, baseline.signals)
        if name in (UPDATE, RATIO) and np.isfinite(centre).any():
            # Errors have not yet compounded at the first update, so it tests the learning rate best. Keep it narrow.
            first = int(np.isfinite(centre).argmax())
            deviation = spreads[name].deviation
            sigma[first] = min(sigma[first], _FIRST_UPDATE_MARGIN * deviation[np.isfinite(deviation).argmax()])
        result[name] = Band(centre, np.maximum(sigma, floors[name]), threshold)
    # Such noise comes mostly from outside matmuls, so it can be 30 times the twins'. Adam scales it up to any size.
    for tensor, is_noise in _find_noise_gradients(baseline, number_format).items():
        for name in {GRADIENT.of(tensor), UPDATE.of(tensor)} & result.keys():
            result[name] = replace(result[name], centre=np.where(is_noise, np.nan, result[name].centre))
    return result


def _find_noise_gradients(baseline: Baseline, number_format: str) -> dict[str, NDArray[np.bool_]]:
    """Find the tensors whose gradient is zero in exact arithmetic, each with the steps at which it is.

    Examples are a bias before a normalisation, and the key bias of attention.
    """
    signals, thresholds, found = baseline.signals, linear_thresholds(baseline.signals), {}
    spreads = baseline.spreads[number_format]
    for tensor, (optimizer, _) in baseline.reference.tensors.items():
        if (name := GRADIENT.of(tensor)) not in spreads:
            continue
        norm, threshold, total = signals[name], thresholds[name], signals[GRADIENT.of_optimizer(optimizer)]
        is_noise = norm < NEGLIGIBLE_GRADIENT * total
        if baseline.precision == "fp32":
            in_twins = np.sinh(np.arcsinh(norm / threshold) + spreads[name].offset) * threshold
            is_noise &= in_twins > _NOISE_OVER_FP32 * norm
        else:  # the reference has as much noise as its twins, so only the direction gives it away
            direction = baseline.early.get(GRADIENT_DIRECTION.of(tensor))
            if direction and min(direction.spreads.get(number_format, [0])) > _RANDOM_DIRECTION:
                is_noise = norm < _HALF_NOISE_ROUNDOFFS * FORMATS[number_format].roundoff * total
            is_noise &= norm > 0
            is_noise |= np.isnan(norm) & is_noise.any()  # a case may apply a step that the reference skips
        if is_noise.any():
            found[tensor] = is_noise
    return found


def _least_sigmas(baseline: Baseline, sigmas: Signals, roundoff: float) -> dict[Signal, Series | float]:
    """Return a floor for each standard deviation. Among a thousand tensors, some have twins that agree by luck."""
    floors: dict[Signal, Series | float] = dict.fromkeys(sigmas, roundoff)
    sizes = baseline.reference.sizes
    for family in (GRADIENT, UPDATE, BUFFER):
        names = [name for name in sigmas if name.family == family and name.subject]
        if not names:
            continue
        typical = np.median(np.nan_to_num([sigmas[name] for name in names]), 0) if family != BUFFER else 0.0
        for name in names:
            # Adam moves an element whose gradient is near zero by a whole step either way. That is too rare for
            # the twins to show, and in a small tensor it is a large share of the update.
            one_element = 0.1 / sizes.get(str(name.subject), math.inf) if family == UPDATE else 0.0
            floors[name] = np.maximum(typical / 2, max(roundoff, _LEAST_TENSOR_SPREAD, one_element))
    return floors


def _widen_for_replay(sigma: Series, name: Signal, replay: Signals, reference: Signals) -> Series:
    # After skipped steps, a run has the weights of an earlier step and the batch of this one. Use the wider spread.
    updates, expected = (np.cumsum(~np.isnan(x.get(GRADIENT, np.zeros_like(sigma)))) for x in (replay, reference))
    same_updates = sigma[np.searchsorted(expected, np.minimum(updates, expected[-1]))]
    # The replay is a single run, as noisy as the case, and its trajectory differs from the twins'.
    widened: Series = np.fmax(sigma, same_updates) * np.sqrt(2)
    return widened
