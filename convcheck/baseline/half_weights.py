"""Makes room in the bands for the grid on which an optimizer holds its weights.

On a half-precision grid, stochastic rounding and Kahan summation move few elements far where fp32 moves all a little.
So one step's update says little. The distance that the elements travel over several steps is the same as in fp32.
"""

from __future__ import annotations

import math

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, Band
from convcheck.baseline.early import linear_band
from convcheck.core.formats import FORMATS, HALF_DTYPES, coarser_than, name_of
from convcheck.trace.reader import Trace
from convcheck.trace.signals import RATIO, TRAVEL, UPDATE, UPDATE_TURN, Series, Signal

_HELD_BACK = 0.75
"""Grid spacings of travel that Kahan summation may keep in each element's remainder, if updates go to and fro."""
_DICE = 6.0
"""Standard deviations of the travel that stochastic rounding gives."""


def held_in_half(trace: Trace) -> dict[str, int]:
    """The trained tensors that have no master weights, each with its optimizer."""
    return {
        name: optimizer
        for name, (optimizer, tensor) in trace.tensors.items()
        if tensor.group is not None and tensor.dtype in HALF_DTYPES and not tensor.master
    }


def starts_on_grid(trace: Trace, precision: str) -> bool:
    """Whether most trained elements start as numbers of that precision: cast to it, or loaded from such a file."""
    precision = FORMATS[precision].within or precision
    grids = [precision, *coarser_than(precision)] if FORMATS[precision].is_half else []
    trained = [x for _, x in trace.tensors.values() if x.start_holds and any(x.start)]  # zeros lie on any grid
    on_grid = sum(math.prod(x.shape) for x in trained if name_of(str(x.start_holds)) in grids)
    return 2 * on_grid > sum(math.prod(x.shape) for x in trained)


def on_its_grid(bands: dict[Signal, Band], trace: Trace, steps: int) -> dict[Signal, Band]:
    """Travel is judged only in tensors that are held in half precision. In the others, each update is."""
    spacings, half, tensors = _spacings(trace, steps), held_in_half(trace), trace.tensors
    found = {name: band for name, band in bands.items() if name.family != TRAVEL}
    for name, spacing in spacings.items():
        turned, update, travel = UPDATE_TURN.of(name), UPDATE.of(name), TRAVEL.of(name)
        if turned in bands and update in bands:
            share = spacing / np.maximum(bands[update].at(0), 1e-30)
            found[turned] = linear_band(bands[turned].at(0), bands[turned].at(ALARM) + np.minimum(share, 2))
        if name in half and update in bands:
            found[update] = _widened(bands[update], spacing, ALARM)
        if name in half and travel in bands:
            found[travel] = _for_travel(bands[travel], spacing, max(math.prod(tensors[name][1].shape), 1))
    for optimizer in set(half.values()):
        update, ratio = UPDATE.of_optimizer(optimizer), RATIO.of_optimizer(optimizer)
        own = [x for name, x in spacings.items() if half.get(name) == optimizer]
        if own and update in bands:
            spacing = np.linalg.norm(own, axis=0)
            found[update] = _widened(bands[update], spacing, DRIFT_ALARM)
            if ratio in bands:
                share = spacing / np.maximum(bands[update].at(0), 1e-30)
                found[ratio] = _widened(bands[ratio], share * bands[ratio].at(0), DRIFT_ALARM)
    return found


def _spacings(trace: Trace, steps: int) -> dict[str, Series]:
    found: dict[str, Series] = {}
    for record in trace.records:
        for name, spacing in record.spacing.items():
            if 1 <= record.step <= steps and math.isfinite(spacing):
                found.setdefault(name, np.zeros(steps))[record.step - 1] = spacing
    return found


def _widened(band: Band, room: Series, alarm: float) -> Band:
    """No way of rounding puts an element farther than one spacing from where the exact update would."""
    below, above = (np.arcsinh(np.maximum(band.at(0) + side * room, 0) / band.knee) for side in (-1, 1))
    sigma = band.sigma + np.maximum(band.centre - below, above - band.centre) / alarm
    # An update that is smaller than the spacing may come out as anything, down to nothing at all.
    return Band(np.where(room > band.at(0), np.nan, band.centre), sigma, band.knee)


def _for_travel(band: Band, spacing: Series, elements: int) -> Band:
    centre, of_one = band.at(0), spacing / math.sqrt(elements)
    rounding = _HELD_BACK * elements * of_one + _DICE * np.sqrt(centre * of_one)
    return linear_band(centre, band.at(ALARM) - centre + rounding)
