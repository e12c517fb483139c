"""Collects the cells of a file into one table for each run.

A file may hold several runs or data splits, or be in long format, with a row for each value.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl

from convcheck.logs.column_names import find_best, find_role, is_held_out, is_wanted, split_words
from convcheck.logs.model import Column, Ending, Table
from convcheck.logs.readers.cells import ColumnParser
from convcheck.trace.signals import Series

_RUNS = ("run", "run name", "run id", "run uuid", "experiment", "dir name", "seed", "rank", "global rank")
_NAMES = ("tag", "metric", "metric name", "key", "event name", "variable")
_SPLITS = ("split", "phase", "mode", "stage")
_WANDB_SEPARATOR = " - "
"""A W&B export names its columns "RUN - METRIC"."""


class TableBuilder:
    """Takes the cells of each column, block by block. `named` lists the columns that the user asked for."""

    def __init__(self, named: list[str], row: str = "Line") -> None:
        self._named, self._row = named, row
        self.parsers: dict[str, ColumnParser] = {}
        self._labels: dict[str, dict[str, array[int]]] = {}
        """The rows of each label, in each column that says which run, metric or data split a row belongs to."""

    def needs(self, name: str) -> bool:
        """Test whether a column's cells can matter. Of any other column, only the name is kept, for messages."""
        self.parsers.setdefault(name, ColumnParser(name, self._row))
        is_first = name == next(iter(self.parsers))  # a W&B export has its steps there, under any name
        return is_first or _is_label(name) or name.lower() == "value" or is_known(name, self._named)

    def add(self, name: str, rows: np.ndarray, cells: pl.Series, mark: str = ".") -> None:
        """Add cells to a column for which `needs` was true."""
        if not _is_label(name):
            self.parsers[name].add(rows, cells, mark)
            return
        block = pl.DataFrame({"label": cells.fill_null(""), "row": rows})
        for (label,), own in block.group_by("label", maintain_order=True):
            self._labels.setdefault(name, {}).setdefault(label, array("i")).extend(own["row"].to_list())

    def build(self, row_count: int, notes: list[str], ending: Ending | None = None) -> list[Table]:
        # A label that only a few rows have, such as a seed among the settings, does not identify runs.
        labels = {
            name: {label: np.asarray(rows) for label, rows in groups.items()}
            for name, groups in self._labels.items()
            if _is_one_of(name, _NAMES) or 2 * sum(len(rows) for label, rows in groups.items() if label) > row_count
        }
        columns: dict[str, Callable[[], Column]] = {name: x.column for name, x in self.parsers.items()}
        return _split_runs(Table(columns, notes=notes, ending=ending), labels)


def join_series(series: dict[str, tuple[Series, Series]], run: str, notes: list[str]) -> Table:
    """Build a table from the steps and values of metrics that each have their own steps."""
    steps = np.concatenate([own for own, _ in series.values()])
    rows = np.arange(len(steps), dtype=np.int32)
    parts = np.split(rows, np.cumsum([len(own) for own, _ in series.values()])[:-1])
    # A metric that is itself a counter, such as Lightning's `epoch`, is not needed.
    columns: dict[str, Callable[[], Column]] = {
        name: partial(Column, own, values)
        for (name, (_, values)), own in zip(series.items(), parts, strict=True)
        if not find_best([name], "step") and not find_best([name], "epoch")
    }
    return Table({"step": partial(Column, rows, steps), **columns}, run, notes, shares_steps=True)


def is_known(name: str, named: list[str]) -> bool:
    return is_wanted(name.rpartition(_WANDB_SEPARATOR)[2], named)


def _is_label(name: str) -> bool:
    return _is_one_of(name, _RUNS + _NAMES + _SPLITS)


def _is_one_of(name: str, kinds: tuple[str, ...]) -> bool:
    return " ".join(split_words(name)) in kinds


def _split_runs(table: Table, labels: dict[str, dict[str, np.ndarray]]) -> list[Table]:
    def groups(kinds: tuple[str, ...]) -> dict[str, np.ndarray]:
        return next((rows for name, rows in labels.items() if _is_one_of(name, kinds)), {})

    columns = {name: column for name, column in table.columns.items() if name not in labels}
    if value := next((name for name in columns if name.lower() == "value"), None):
        columns |= {label: _restrict(columns[value], own) for label, own in groups(_NAMES).items()}
    if any(map(is_held_out, splits := groups(_SPLITS))):
        for name in [name for name in columns if (find_role(name) or [""])[0] == "loss"]:
            whole = columns.pop(name)
            columns |= {f"{split}/{name}": _restrict(whole, own) for split, own in splits.items()}
    if len(runs := groups(_RUNS)) > 1:
        return [
            replace(table, run=run, columns={name: _restrict(x, own) for name, x in columns.items()})
            for run, own in runs.items()
        ]
    return _split_wandb_export(replace(table, columns=columns))


def _restrict(column: Callable[[], Column], rows: np.ndarray) -> Callable[[], Column]:
    return cache(partial(_select_rows, column, rows))


def _select_rows(column: Callable[[], Column], rows: np.ndarray) -> Column:
    whole = column()
    kept = np.isin(whole.rows, rows)
    return Column(whole.rows[kept], whole.values[kept])


def _split_wandb_export(table: Table) -> list[Table]:
    """Separate the runs of a W&B export, in which each run has its own columns."""
    shared = {name: x for name, x in table.columns.items() if _WANDB_SEPARATOR not in name}
    runs: dict[str, dict[str, Callable[[], Column]]] = {}
    for name, column in table.columns.items():
        run, _, own = name.rpartition(_WANDB_SEPARATOR)
        # The steps are in the first column. A run's own `_step` column counts something else.
        if run and not own.endswith(("__MIN", "__MAX")) and not find_best([own], "step"):
            runs.setdefault(run, {})[own] = column
    if not runs or any(find_best(shared, role) for role in ("loss", "held_out")):
        return [table]
    return [
        replace(table, run=run, columns=shared | own, step_columns=list(shared)[:1], shares_steps=True)
        for run, own in runs.items()
    ]
