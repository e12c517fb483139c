"""What is kept of a log for its plots, so that `convcheck report` can draw them again without it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from convcheck.logs.model import Curve, Log
from convcheck.trace.folder import CURVES
from convcheck.trace.signals import Series

if TYPE_CHECKING:  # every report reads this file, and only `compare` needs scipy
    from convcheck.logs.against import Banded

_STRETCHES = 160
_GAP = 5
"""An interval that is so many times as long as those on both sides of it is a gap in the log."""


@dataclass(frozen=True)
class Plotted:
    name: str
    unit: str
    steps: list[float]
    values: list[float]
    not_finite: list[float]
    """The steps."""
    each: int
    """How many logged values a point is the mean of. Only a plot with a band has means."""
    is_scale: bool = False
    band: list[tuple[float, float, float, float]] | None = None
    """For each point: the references' mean, the band's two ends, and the share of it that is used."""
    departs: float | None = None
    gaps: list[float] = field(default_factory=list)
    """A step inside each stretch of the run that has no entries."""


_FILE = TypeAdapter(list[Plotted], config=ConfigDict(ser_json_inf_nan="constants"))


def save(log: Log, bands: list[Banded], folder: Path) -> None:
    plots = [_of_curve(x, x is log.scale) for x in (log.loss, log.held_out, log.scale, log.gradient) if x]
    plots[:0] = [_of_band(band, next(x for x in log.losses if x.name == band.curve.name)) for band in bands]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CURVES).write_bytes(_FILE.dump_json(plots))


def load(folder: Path) -> list[Plotted]:
    return _FILE.validate_json((folder / CURVES).read_bytes())


def _of_curve(whole: Curve, is_scale: bool) -> Plotted:
    """Keeps logged values as they are: the first, last, lowest and highest of each stretch."""
    curve = whole.finite()
    kept = {at for part in _stretches(curve.values) for at in part[_outline(curve.values[part])]}
    shown = curve.part(sorted(kept))
    steps, values = shown.steps.tolist(), shown.values.tolist()
    return Plotted(curve.name, curve.unit, steps, values, _not_finite(whole), 1, is_scale, gaps=_gaps(whole))


def _of_band(band: Banded, whole: Curve) -> Plotted:
    """Each mean is drawn at the middle of its window."""
    curve = band.curve
    each = np.count_nonzero((curve.steps >= band.steps[0]) & (curve.steps <= band.last)) // len(band.steps)
    # Where the log has no finite value, the band's rule interpolates. That is not drawn as if it had been logged.
    is_logged = np.diff(np.searchsorted(curve.steps, band.steps), append=len(curve)) > 0
    is_logged &= np.isfinite(np.interp(band.middles, whole.steps, whole.values))
    ours, used = (np.where(is_logged, x, np.nan).tolist() for x in (band.ours, band.used))
    rows = list(zip(band.theirs.tolist(), band.low.tolist(), band.high.tolist(), used, strict=True))
    departs = None if band.departs is None else float(band.middles[band.departs])
    steps, broken = band.middles.tolist(), _not_finite(whole)
    return Plotted(curve.name, curve.unit, steps, ours, broken, int(each), False, rows, departs, _gaps(whole))


def _stretches(values: Series) -> list[np.ndarray]:
    return np.array_split(np.arange(len(values)), min(len(values), _STRETCHES)) if len(values) else []


def _outline(values: Series) -> list[int]:
    return [0, int(values.argmin()), int(values.argmax()), -1]


def _not_finite(whole: Curve) -> list[float]:
    """The first and the last such step in each stretch."""
    broken = (whole.steps[part][~np.isfinite(whole.values[part])] for part in _stretches(whole.values))
    return sorted({float(step) for steps in broken if len(steps) for step in steps[[0, -1]]})


def _gaps(whole: Curve) -> list[float]:
    intervals = np.diff(whole.steps)
    if len(intervals) < 3:
        return []
    beside = np.pad(intervals, 1, "reflect")
    long = np.flatnonzero(intervals > _GAP * np.maximum(beside[:-2], beside[2:]))
    # Many such intervals are the log's own rhythm, as when it logs a few steps of each epoch.
    return (whole.steps[long] + intervals[long] / 2).tolist() if len(long) <= _STRETCHES / 8 else []
