"""Widens the bands for weights that are stored in half precision, with no fp32 master weights.

Stochastic rounding and Kahan summation move a few elements far, where fp32 moves all of them a little, so single
updates are not comparable. The cumulative weight change over several steps matches fp32's, so that is checked too.
"""

from __future__ import annotations

import math

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, Band
from convcheck.baseline.early import linear_band
from convcheck.core.formats import HALF_DTYPES, coarser_than, main_format, name_of
from convcheck.trace.reader import Trace
from convcheck.trace.signals import RATIO, UPDATE, UPDATE_DIRECTION, WEIGHT_CHANGE, Series, Signal

_KAHAN_REMAINDER = 0.75
"""If updates alternate in sign, Kahan summation can hold back this many rounding intervals of each element's change."""
_STOCHASTIC_DEVIATIONS = 6.0
"""The allowance for the noise of stochastic rounding, in standard deviations."""


def find_half_weights(trace: Trace) -> dict[str, int]:
    """Map each trained half-precision tensor that has no master weights to its optimizer's index."""
    return {
        name: optimizer
        for name, (optimizer, tensor) in trace.tensors.items()
        if tensor.group is not None and tensor.dtype in HALF_DTYPES and not tensor.master
    }


def starts_on_grid(trace: Trace, precision: str) -> bool:
    """Whether most initial weights are exactly representable in that precision, as after a cast or a checkpoint."""
    main = main_format(precision)
    grids = [main.name, *coarser_than(main.name)] if main.is_half else []
    trained = [x for _, x in trace.tensors.values() if x.start_holds and any(x.start)]  # zeros lie on any grid
    on_grid = sum(math.prod(x.shape) for x in trained if name_of(str(x.start_holds)) in grids)
    return 2 * on_grid > sum(math.prod(x.shape) for x in trained)


def widen_for_half_weights(bands: dict[Signal, Band], trace: Trace, steps: int) -> dict[Signal, Band]:
    """Return the bands for this run. Only half-precision tensors keep a band on their cumulative weight change."""
    spacings, half, sizes = _collect_spacings(trace, steps), find_half_weights(trace), trace.sizes
    result = {name: band for name, band in bands.items() if name.family != WEIGHT_CHANGE}
    for name, spacing in spacings.items():
        direction, update, change = UPDATE_DIRECTION.of(name), UPDATE.of(name), WEIGHT_CHANGE.of(name)
        if direction in bands and update in bands:
            share = spacing / np.maximum(bands[update].at(0), 1e-30)
            result[direction] = linear_band(bands[direction].at(0), bands[direction].at(ALARM) + np.minimum(share, 2))
        if name in half and update in bands:
            result[update] = _widen_update(bands[update], spacing, ALARM)
        if name in half and change in bands:
            result[change] = _widen_weight_change(bands[change], spacing, sizes[name])
    for optimizer in set(half.values()):
        update, ratio = UPDATE.of_optimizer(optimizer), RATIO.of_optimizer(optimizer)
        own = [x for name, x in spacings.items() if half.get(name) == optimizer]
        if own and update in bands:
            spacing = np.linalg.norm(own, axis=0)
            result[update] = _widen_update(bands[update], spacing, DRIFT_ALARM)
            if ratio in bands:
                share = spacing / np.maximum(bands[update].at(0), 1e-30)
                result[ratio] = _widen_update(bands[ratio], share * bands[ratio].at(0), DRIFT_ALARM)
    return result


def _collect_spacings(trace: Trace, steps: int) -> dict[str, Series]:
    result: dict[str, Series] = {}
    for record in trace.records:
        for name, spacing in record.spacing.items():
            if 1 <= record.step <= steps and math.isfinite(spacing):
                result.setdefault(name, np.zeros(steps))[record.step - 1] = spacing
    return result


def _widen_update(band: Band, spacing: Series, alarm: float) -> Band:
    """Allow for rounding, which puts no element more than one spacing away from the exact result."""
    below, above = (np.arcsinh(np.maximum(band.at(0) + side * spacing, 0) / band.threshold) for side in (-1, 1))
    sigma = band.sigma + np.maximum(band.centre - below, above - band.centre) / alarm
    # An update that is smaller than the spacing can round to any size, including zero, so it has no band.
    return Band(np.where(spacing > band.at(0), np.nan, band.centre), sigma, band.threshold)


def _widen_weight_change(band: Band, spacing: Series, elements: int) -> Band:
    centre, per_element = band.at(0), spacing / math.sqrt(elements)
    rounding = _KAHAN_REMAINDER * elements * per_element + _STOCHASTIC_DEVIATIONS * np.sqrt(centre * per_element)
    return linear_band(centre, band.at(ALARM) - centre + rounding)
