"""The map of deviations: for each layer and step, the share of its band that its farthest tensor uses."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from convcheck.facts.evidence import Evidence
from convcheck.report.charts import shares, title
from convcheck.report.thinning import starts
from convcheck.trace.signals import BUFFER, GRADIENT, UPDATE

MOST_ROWS, MOST_COLUMNS, MOST_NAMED = 120, 50, 5
LIMITS = (0.25, 0.5, 1.0, 10.0)
"""A cell's level is the number of these that its share is over."""
NO_VALUE = -1
_FAMILIES = {GRADIENT: "Gradients", UPDATE: "Updates", BUFFER: "Buffers"}


@dataclass(frozen=True)
class Named:
    signal: str
    share: float
    departs: int | None


@dataclass(frozen=True)
class LayerMap:
    rows: list[str]
    """In the model's order. A row that holds several layers has the name of its first."""
    levels: dict[str, NDArray[np.intp]]
    """By family, a grid of rows and stretches of steps."""
    steps: int
    merged: bool
    farthest: list[Named]
    """The earliest to depart, and then the farthest."""


def layer_map(evidence: Evidence) -> LayerMap | None:
    steps, reference = evidence.baseline.steps, evidence.reference
    found = {
        name: (name.family, _layer(name.subject), share)
        for name, share in shares(evidence.comparison).items()
        if name.subject and name.family in _FAMILIES and not np.isnan(share).all()
    }
    if not found:
        return None
    seen = dict.fromkeys(layer for _, layer, _ in found.values())
    in_order = dict.fromkeys(map(_layer, [*reference.tensors, *reference.buffers]))
    layers = [layer for layer in in_order | seen if layer in seen]
    firsts, columns = starts(len(layers), MOST_ROWS), starts(steps, MOST_COLUMNS)
    row_of = {layer: row for row, (a, b) in enumerate(pairwise([*firsts, len(layers)])) for layer in layers[a:b]}
    grids = {family: np.full((len(firsts), len(columns)), np.nan) for family in _FAMILIES}
    for family, layer, share in found.values():
        row = grids[family][row_of[layer]]
        np.fmax(row, np.fmax.reduceat(share, columns), out=row)
    levels = {
        _FAMILIES[family]: np.where(np.isnan(grid), NO_VALUE, np.searchsorted(LIMITS, grid))
        for family, grid in grids.items()
        if not np.isnan(grid).all()
    }
    departs = {x.signal: x.step for x in evidence.comparison.departures}
    named = [Named(title(name), float(np.fmax.reduce(x[2])), departs.get(name)) for name, x in found.items()]
    named.sort(key=lambda x: (x.departs or steps + 1, -x.share))
    merged = len(firsts) < len(layers) or len(columns) < steps
    return LayerMap([layers[at] for at in firsts], levels, steps, merged, named[:MOST_NAMED])


def _layer(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor
