"""Stores a downsampled copy of a log's curves, so that `convcheck report` can redraw the plots without the log."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from convcheck.logs.model import Curve, Log
from convcheck.trace.folder import CURVES

if TYPE_CHECKING:  # every report imports this file, and only `compare` needs scipy
    from convcheck.logs.reference_band import BandedCurve

_MAX_SEGMENTS = 160
_GAP = 5
"""An interval between entries counts as a gap if it is this many times as long as both of its neighbours."""


@dataclass(frozen=True)
class PlotData:
    """One plot. The field names are the keys of the stored file."""

    name: str
    unit: str
    steps: list[float]
    values: list[float]
    not_finite: list[float]
    """Steps at which the value is inf or NaN."""
    each: int
    """The number of logged values that are averaged into each point. It is 1 unless the plot has a band."""
    is_scale: bool = False
    band: list[tuple[float, float, float, float]] | None = None
    """For each point: the references' mean, the band's lower and upper edge, and the share of the band used."""
    departs: float | None = None
    """The step from which the curve stays outside the band."""
    gaps: list[float] = field(default_factory=list)
    """One step inside each part of the run that has no entries."""


_FILE = TypeAdapter(list[PlotData], config=ConfigDict(ser_json_inf_nan="constants"))


def save(log: Log, bands: list[BandedCurve], folder: Path) -> None:
    plots = [_plot_band(band, next(x for x in log.losses if x.name == band.curve.name)) for band in bands]
    broken = [term for term in log.terms if not np.isfinite(term.values).all()]
    plots += [_plot_curve(x, x is log.scale) for x in (*log.losses, *broken, log.scale, log.gradient) if x]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CURVES).write_bytes(_FILE.dump_json(plots))


def load(folder: Path) -> list[PlotData]:
    return _FILE.validate_json((folder / CURVES).read_bytes())


def _plot_curve(curve: Curve, is_scale: bool) -> PlotData:
    """Keep the first, last, lowest and highest value of each segment. Averaging would flatten a spike."""
    finite = curve.finite()
    kept: set[int] = set()
    for segment in _split(finite):
        values = finite.values[segment]
        kept.update(segment[[0, values.argmin(), values.argmax(), -1]])
    shown = finite.select(sorted(kept))
    steps, values = shown.steps.tolist(), shown.values.tolist()
    return PlotData(curve.name, curve.unit, steps, values, _find_non_finite(curve), 1, is_scale, gaps=_find_gaps(curve))


def _plot_band(band: BandedCurve, curve: Curve) -> PlotData:
    """Put each mean at the middle of its window. `curve` is `band.curve` before inf and NaN were removed."""
    finite = band.curve
    compared = np.count_nonzero((finite.steps >= band.first_steps[0]) & (finite.steps <= band.last_step))
    # The comparison interpolates over windows that have no finite value. Leave those windows out of the plot.
    is_logged = np.diff(np.searchsorted(finite.steps, band.first_steps), append=len(finite)) > 0
    is_logged &= np.isfinite(np.interp(band.middle_steps, curve.steps, curve.values))
    means, used = (np.where(is_logged, x, np.nan).tolist() for x in (band.means, band.used))
    return PlotData(
        curve.name,
        curve.unit,
        band.middle_steps.tolist(),
        means,
        _find_non_finite(curve),
        each=int(compared // len(means)),
        band=list(zip(band.reference.tolist(), band.low.tolist(), band.high.tolist(), used, strict=True)),
        departs=None if band.departure is None else float(band.middle_steps[band.departure]),
        gaps=_find_gaps(curve),
    )


def _split(curve: Curve) -> list[np.ndarray]:
    return np.array_split(np.arange(len(curve)), min(len(curve), _MAX_SEGMENTS)) if len(curve) else []


def _find_non_finite(curve: Curve) -> list[float]:
    """Return the first and the last step with an inf or NaN in each segment."""
    by_segment = (curve.steps[segment][~np.isfinite(curve.values[segment])] for segment in _split(curve))
    return sorted({float(step) for steps in by_segment if len(steps) for step in steps[[0, -1]]})


def _find_gaps(curve: Curve) -> list[float]:
    intervals = np.diff(curve.steps)
    if len(intervals) < 3:
        return []
    padded = np.pad(intervals, 1, "reflect")
    long = np.flatnonzero(intervals > _GAP * np.maximum(padded[:-2], padded[2:]))
    # Frequent long intervals are not gaps: the program may log only the first few steps of each epoch, for example.
    return (curve.steps[long] + intervals[long] / 2).tolist() if len(long) <= _MAX_SEGMENTS / 8 else []
