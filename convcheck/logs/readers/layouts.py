"""Tables that hold several runs, or have a row for each value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from convcheck.logs import names
from convcheck.logs.model import Column, Table
from convcheck.trace.signals import Series

_RUNS = ("run", "run name", "run id", "run uuid", "experiment", "dir name", "seed", "rank", "global rank")
_NAMES = ("tag", "metric", "metric name", "key")
_SPLITS = ("split", "phase", "mode", "stage")
_OF_A_RUN = " - "
"""W&B's export heads a column with the run, this, and the name."""


def is_label(name: str) -> bool:
    return " ".join(names.words(name)) in _RUNS + _NAMES + _SPLITS


def without_run(name: str) -> str:
    return name.rpartition(_OF_A_RUN)[2]


def runs_of(table: Table, rows: list[int], labels: dict[str, list[str]]) -> list[Table]:
    """`labels` has the text of each row under the names that pass `is_label`."""

    def groups(kinds: tuple[str, ...]) -> dict[str, Series]:
        found: dict[str, list[int]] = {}
        for name in [name for name in labels if " ".join(names.words(name)) in kinds][:1]:
            for row, label in zip(rows, labels[name], strict=True):
                found.setdefault(label, []).append(row)
        return {label: np.array(own, float) for label, own in found.items()}

    columns = {name: column for name, column in table.columns.items() if name not in labels}
    if value := next((name for name in columns if name.lower() == "value"), None):
        columns |= {label: _within(columns[value], own) for label, own in groups(_NAMES).items()}
    if any(map(names.is_held_out, splits := groups(_SPLITS))):
        for name in [name for name in columns if (names.role_of(name) or [""])[0] == "loss"]:
            whole = columns.pop(name)
            columns |= {f"{split}/{name}": _within(whole, own) for split, own in splits.items()}
    if len(runs := groups(_RUNS)) > 1:
        return [
            replace(table, run=run, columns={name: _within(x, own) for name, x in columns.items()})
            for run, own in runs.items()
        ]
    return _side_by_side(replace(table, columns=columns))


def _within(column: Callable[[], Column], rows: Series) -> Callable[[], Column]:
    return cache(partial(_of_rows, column, rows))


def _of_rows(column: Callable[[], Column], rows: Series) -> Column:
    whole = column()
    kept = np.isin(whole.rows, rows)
    return Column(whole.rows[kept], whole.values[kept])


def _side_by_side(table: Table) -> list[Table]:
    shared = {name: x for name, x in table.columns.items() if _OF_A_RUN not in name}
    runs: dict[str, dict[str, Callable[[], Column]]] = {}
    for name, column in table.columns.items():
        run, _, own = name.rpartition(_OF_A_RUN)
        # A run's own count of steps is not the chart's, which is the first column.
        if run and not own.endswith(("__MIN", "__MAX")) and not names.best([own], "step"):
            runs.setdefault(run, {})[own] = column
    if not runs or any(names.best(shared, role) for role in ("loss", "held_out")):
        return [table]
    return [
        replace(table, run=run, columns=shared | own, counters=list(shared)[:1], shares_steps=True)
        for run, own in runs.items()
    ]
