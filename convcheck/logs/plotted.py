"""What is kept of a log for its plots, so that `convcheck report` can draw them again without it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from convcheck.logs.model import Curve, Log
from convcheck.trace.folder import CURVES

if TYPE_CHECKING:  # every report reads this file, and only `compare` needs scipy
    from convcheck.logs.against import Banded

_MOST_POINTS = 160


@dataclass(frozen=True)
class Plotted:
    name: str
    unit: str
    steps: list[float]
    values: list[float]
    not_finite: list[float]
    """The steps."""
    each: int
    """How many logged values a point is the mean of."""
    is_scale: bool = False
    band: list[tuple[float, float, float, float]] | None = None
    """For each point: the references' mean, the band's two ends, and the share of it that is used."""
    departs: float | None = None


_FILE = TypeAdapter(list[Plotted], config=ConfigDict(ser_json_inf_nan="constants"))


def save(log: Log, bands: list[Banded], folder: Path) -> None:
    plots = [_of_curve(x, x is log.scale) for x in (log.loss, log.held_out, log.scale, log.gradient) if x]
    plots[:0] = map(_of_band, bands)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CURVES).write_bytes(_FILE.dump_json(plots))


def load(folder: Path) -> list[Plotted]:
    return _FILE.validate_json((folder / CURVES).read_bytes())


def _of_curve(whole: Curve, is_scale: bool) -> Plotted:
    curve, broken = whole.finite(), whole.steps[~np.isfinite(whole.values)]
    each = max(-(-len(curve) // _MOST_POINTS), 1)
    starts = np.arange(0, len(curve), each)
    values = np.add.reduceat(curve.values, starts) / np.diff(starts, append=len(curve)) if len(curve) else curve.values
    shown = broken[:: max(len(broken) // _MOST_POINTS, 1)].tolist()
    return Plotted(curve.name, curve.unit, curve.steps[starts].tolist(), values.tolist(), shown, each, is_scale)


def _of_band(band: Banded) -> Plotted:
    curve = band.curve
    each = np.count_nonzero((curve.steps >= band.steps[0]) & (curve.steps <= band.last)) // len(band.steps)
    rows = list(zip(band.theirs.tolist(), band.low.tolist(), band.high.tolist(), band.used.tolist(), strict=True))
    departs = None if band.departs is None else float(band.steps[band.departs])
    return Plotted(curve.name, curve.unit, band.steps.tolist(), band.ours.tolist(), [], int(each), False, rows, departs)
