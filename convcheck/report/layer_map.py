"""The data of the page's heat map: for each layer and step, the largest share of a band that its tensors use."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from convcheck.judge.evidence import Evidence
from convcheck.report import text
from convcheck.report.charts import band_shares, reference_signals
from convcheck.trace.signals import BUFFER, GRADIENT, UPDATE, Signal

MAX_ROWS, MAX_COLUMNS = 120, 50
_LEVELS = (0.25, 0.5, 1.0, 10.0)
"""The shares of a band at which a cell changes colour."""
_FAMILIES = {GRADIENT: "Gradients", UPDATE: "Updates", BUFFER: "Buffers"}


class Cell(NamedTuple):
    """The norm that uses most of its band, among the tensors and steps that the cell covers."""

    tensor: str
    step: int
    share: float
    value: float
    reference: float

    @property
    def level(self) -> int:
        return sum(self.share > limit for limit in _LEVELS)


@dataclass(frozen=True)
class Row:
    layers: list[str]
    cells: dict[str, list[Cell | None]]
    """For gradients, updates and buffers, one cell for each column. None where nothing was compared."""

    @property
    def name(self) -> str:
        return self.layers[0] if len(self.layers) == 1 else f"{self.layers[0]} to {self.layers[-1]}"

    @property
    def filled(self) -> dict[str, list[Cell | None]]:
        return {family: cells for family, cells in self.cells.items() if any(cells)}

    def describe(self, cell: Cell | None, column: range) -> str:
        """Describe a cell, without the layer or the step if the row or the column already names it."""
        if cell is None:
            return ""
        tensor = cell.tensor if len(self.layers) > 1 else cell.tensor.removeprefix(f"{self.name}.")
        step = f" at step {cell.step}" if len(column) > 1 else ""
        used = text.format_band_share(cell.share)
        return f"{text.one_line(tensor)}{step}: {cell.value:.4g} ({cell.reference:.4g}), {used}"

    @property
    def is_out_of_band(self) -> bool:
        return any(cell and cell.share > 1 for cells in self.cells.values() for cell in cells)


@dataclass(frozen=True)
class LayerMap:
    rows: list[Row]
    """In the model's order."""
    columns: list[range]
    """The steps that each column covers."""

    @property
    def families(self) -> list[str]:
        return list(self.rows[0].cells)

    @property
    def steps(self) -> int:
        return self.columns[-1][-1]

    @property
    def is_merged(self) -> bool:
        """Whether some cell covers several layers or steps."""
        return len(self.columns) < self.steps or any(len(row.layers) > 1 for row in self.rows)


def build_layer_map(evidence: Evidence) -> LayerMap | None:
    steps, comparison, reference = evidence.steps, evidence.comparison, reference_signals(evidence)
    used = band_shares(comparison)
    by_layer: dict[str, list[Signal]] = {}
    for name, share in used.items():
        if name.subject and name.family in _FAMILIES and not np.isnan(share).all():
            by_layer.setdefault(_layer_of(name.subject), []).append(name)
    if not by_layer:
        return None
    in_order = dict.fromkeys([*map(_layer_of, [*evidence.reference.tensors, *evidence.reference.buffers]), *by_layer])
    layers = [layer for layer in in_order if layer in by_layer]
    families = [x for x in _FAMILIES if any(name.family == x for names in by_layer.values() for name in names)]
    columns = [range(start + 1, end + 1) for start, end in _split_evenly(steps, MAX_COLUMNS)]

    def cells(names: list[Signal]) -> list[Cell | None]:
        if not names:
            return [None] * len(columns)
        grid = np.array([used[name] for name in names])
        grid[np.isnan(grid)] = -1
        farthest, largest = grid.argmax(axis=0).tolist(), grid.max(axis=0).tolist()
        found: list[Cell | None] = []
        for column in columns:
            at = max(column, key=lambda step: largest[step - 1]) - 1
            name = names[farthest[at]]
            value, expected = comparison.signals[name][at], reference[name][at]
            found.append(Cell(str(name.subject), at + 1, largest[at], value, expected) if largest[at] >= 0 else None)
        return found

    rows = []
    for first, end in _split_evenly(len(layers), MAX_ROWS):
        names = [name for layer in layers[first:end] for name in by_layer[layer]]
        by_family = {_FAMILIES[family]: cells([x for x in names if x.family == family]) for family in families}
        rows.append(Row(layers[first:end], by_family))
    return LayerMap(rows, columns)


def _split_evenly(length: int, most: int) -> list[tuple[int, int]]:
    """Return the start and the end of at most `most` parts of about equal length."""
    count = min(length, most)
    return list(pairwise(part * length // count for part in range(count + 1)))


def _layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor
