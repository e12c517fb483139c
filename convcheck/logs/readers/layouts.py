"""Reshapes a table with several runs or data splits, or in long format (a row per value), into one table per run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from convcheck.logs.column_names import find_best, find_role, is_held_out, split_words
from convcheck.logs.model import Column, Table
from convcheck.trace.signals import Series

_RUNS = ("run", "run name", "run id", "run uuid", "experiment", "dir name", "seed", "rank", "global rank")
_NAMES = ("tag", "metric", "metric name", "key")
_SPLITS = ("split", "phase", "mode", "stage")
_WANDB_SEPARATOR = " - "
"""A W&B export names its columns "RUN - METRIC"."""


def is_label(name: str) -> bool:
    """Test whether a column says which run, metric or data split a row belongs to."""
    return " ".join(split_words(name)) in _RUNS + _NAMES + _SPLITS


def strip_run_name(name: str) -> str:
    return name.rpartition(_WANDB_SEPARATOR)[2]


def split_runs(table: Table, rows: list[int], labels: dict[str, list[str]]) -> list[Table]:
    """Return a table for each run. `labels` holds the text of each row in the columns that pass `is_label`."""

    def groups(kinds: tuple[str, ...]) -> dict[str, Series]:
        found: dict[str, list[int]] = {}
        for name in [name for name in labels if " ".join(split_words(name)) in kinds][:1]:
            for row, label in zip(rows, labels[name], strict=True):
                found.setdefault(label, []).append(row)
        return {label: np.array(own, float) for label, own in found.items()}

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


def _restrict(column: Callable[[], Column], rows: Series) -> Callable[[], Column]:
    return cache(partial(_select_rows, column, rows))


def _select_rows(column: Callable[[], Column], rows: Series) -> Column:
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
