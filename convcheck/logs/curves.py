"""Turns a table into a log: picks the columns to judge, finds their steps, and resolves restarts and duplicates."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import some
from convcheck.logs.column_names import are_one_quantity, find_best, is_held_out, should_rise, split_words
from convcheck.logs.model import Column, Curve, Log, Table, Unreadable
from convcheck.trace.signals import Series

_MAX_FRESH_STARTS = 2
"""A step that returns to its start more often than this is probably counted within each epoch."""
_MIN_REPEATS = 3
_ROLES = {"loss": "the training loss", "held_out": "the held-out loss"}
_ROLES |= {"scale": "the loss scale", "gradient": "the gradient norm"}


@dataclass(frozen=True)
class Choice:
    """The columns that the user named with --metric, --held-out and --step."""

    metric: str | None = None
    held_out: str | None = None
    step: str | None = None

    @property
    def named(self) -> list[str]:
        return [name for name in (self.metric, self.held_out, self.step) if name]


def extract_log(name: str, table: Table, choice: Choice) -> Log:
    picked = _pick_columns(table, choice)
    counters = [_find_named(table, choice.step)] if choice.step else find_best(table.columns, "step")[:1]
    counters += find_best(table.columns, "epoch")[:1]
    counters = counters or table.step_columns
    curves: dict[str, Curve] = {}
    notes, taken = [], []
    # Some programs write NaN where others leave a cell empty. A column that is mostly NaN indicates this.
    values = [table.columns[column]().values for column in picked.values()]
    has_fillers = any(np.isnan(x).sum() >= len(x) / 2 > 0 for x in values)
    for role, column in picked.items():
        curve, counter, remarks = _build_curve(table, column, counters, has_fillers)
        if len(curve):
            curves[role] = curve
            taken.append(f"'{column}' as {_ROLES[role]}")
            taken += [counter] if len(curves) == 1 else []
            notes += remarks
    if not curves.keys() & {"loss", "held_out"}:
        raise Unreadable(f"The log has no numbers under {some(list(picked.values()))}.")
    notes = list(dict.fromkeys([f"Columns used: {', '.join(taken)}.", *notes, *table.notes]))
    loss, held_out, scale, gradient = map(curves.get, _ROLES)
    problem = _explain_missing_end(table, loss, counters[0]) if loss and counters and not table.shares_steps else None
    return Log(name, loss, held_out, scale, gradient, notes, problem, held_out_is_named=bool(choice.held_out))


def _explain_missing_end(table: Table, loss: Curve, counter: str) -> str | None:
    """Describe a loss that ends before the step column does. It may have diverged: pandas writes NaN as empty."""
    if (loss.unit == "epoch") != bool(find_best([counter], "epoch")):
        return None
    steps = table.columns[counter]()
    interval = np.diff(loss.steps, prepend=loss.steps[0]).max()
    later = steps.values[
        (steps.rows > table.columns[loss.name]().rows[-1]) & (steps.values > loss.steps[-1] + interval)
    ]
    if len(loss) < 2 or len(np.unique(later)) < _MIN_REPEATS or later.max() < loss.steps[-1] + 3 * interval:
        return None
    return (
        f"{loss.name} has no value after {loss.describe_step(loss.steps[-1])}, though the log goes on to "
        f"{loss.describe_step(later.max())}. Some programs write NaN as an empty cell or as null."
    )


def _pick_columns(table: Table, choice: Choice) -> dict[str, str]:
    """Return the name of the column for each role that the table has."""
    metric, held_out = choice.metric, choice.held_out
    if metric and not held_out and is_held_out(metric):
        metric, held_out = None, metric
    losses = [_find_named(table, metric)] if metric else find_best(table.columns, "loss")
    if len(losses) > 1 and not are_one_quantity(losses):
        if not choice.metric:
            raise Unreadable(f"The training loss could be any of {some(losses)}. Choose one with --metric.")
        losses = []
    found = {
        "loss": losses,
        "held_out": [_find_named(table, held_out)] if held_out else _find_held_out(table, losses),
        "scale": find_best(table.columns, "scale"),
        "gradient": find_best(table.columns, "gradient"),
    }
    if not losses and not found["held_out"]:
        raise Unreadable(f"No column is named like a loss: {some(list(table.columns), 12)}. Choose with --metric.")
    # If one quantity is logged at two intervals, use the column with more values.
    return {role: max(x, key=lambda name: len(table.columns[name]().rows)) for role, x in found.items() if x}


def _find_held_out(table: Table, losses: list[str]) -> list[str]:
    """Find the held-out column that matches the training loss, such as `val/box_loss` for `train/box_loss`."""
    held_out = [name for name in table.columns if is_held_out(name)]
    if losses and (same := [x for x in held_out if are_one_quantity([losses[0], x])]):
        best = find_best(same, "held_out") or same
    else:
        best = [] if any(map(should_rise, losses)) else find_best(held_out, "held_out")
    # Avoid Lightning's `val_loss_step`, which is counted by held-out batches and not by training steps.
    return sorted(best, key=lambda name: "step" in split_words(name))[:1] if are_one_quantity(best) else []


def _find_named(table: Table, name: str) -> str:
    if name in table.columns:
        return name
    alike = [column for column in table.columns if split_words(column) == split_words(name)]
    if len(alike) != 1:
        raise Unreadable(f"The log has no column {name}. Its columns are {some(list(table.columns), 12)}.")
    return alike[0]


def _build_curve(table: Table, name: str, counters: list[str], has_fillers: bool) -> tuple[Curve, str, list[str]]:
    """Return the curve, a phrase that says what its steps are, and notes on how it was cleaned."""
    column = table.columns[name]()
    counts = {counter: _look_up(table.columns[counter](), column.rows) for counter in counters}
    counts = {counter: steps for counter, steps in counts.items() if np.isfinite(steps).any()}
    steps, unit, counter = _derive_steps(counts, len(column.rows))
    counted = np.isfinite(steps)
    notes = []
    if lost := np.count_nonzero(~counted):
        notes.append(f"Ignored {lost:,} of the values of {name}, because they have no {unit}.")
    curve = Curve(name, steps[counted], column.values[counted], unit)
    if has_fillers and np.all(np.diff(column.rows) == 1):
        curve, filled = _drop_filler_nans(curve)
        notes += filled
    curve, restarted = _sort_by_step(curve)
    return curve, counter, notes + restarted


def _look_up(column: Column, rows: Series) -> Series:
    """Return the column's values in these rows, with NaN for empty cells."""
    _, in_rows, in_column = np.intersect1d(rows, column.rows, assume_unique=True, return_indices=True)
    found = np.full(len(rows), np.nan)
    found[in_rows] = column.values[in_column]
    return found


def _derive_steps(counts: dict[str, Series], size: int) -> tuple[Series, str, str]:
    """Return the steps, their unit, and a phrase that says which columns they come from."""
    if not counts:
        return np.arange(1.0, size + 1), "entry", "the order of the entries in place of a step"
    (name, steps), *rest = counts.items()
    if rest:
        epoch_name, epochs = rest[0]
        # A step counter that resets in each epoch is converted to a fraction of the epoch.
        if np.any((np.diff(steps) <= 0) & (np.diff(epochs) >= 1)) and np.nanmax(steps) > 0:
            within = steps / (np.nanmax(steps) + 1)
            return (
                np.floor(epochs) + within,
                "epoch",
                f"'{epoch_name}' and '{name}' as the epoch and the step within it",
            )
    unit = "epoch" if find_best([name], "epoch") else "step"
    return steps, unit, f"'{name}' as the {unit}"


def _drop_filler_nans(curve: Curve) -> tuple[Curve, list[str]]:
    """Drop NaNs that only stand for empty cells. They are recognised by the numbers coming at fixed intervals."""
    is_nan = np.isnan(curve.values)
    last = np.flatnonzero(~is_nan).max(initial=0)
    ends = np.flatnonzero(is_nan[:last] & ~is_nan[1 : last + 1]) + 1
    if len(ends) < _MIN_REPEATS:
        return curve, []
    intervals = np.diff(curve.steps[ends])
    usual = np.median(intervals)
    if np.mean(np.abs(intervals - usual) <= 0.1 * usual) < 0.8 or curve.steps[ends[0]] - curve.steps[0] > 2 * usual:
        return curve, []
    # NaNs count as real from the step at which the next number should have been logged.
    is_real = is_nan & (curve.steps >= curve.steps[last] + usual)
    note = f"Read NaN under {curve.name} as an empty cell, because its numbers come at fixed intervals."
    return curve.select(~is_nan | is_real), [note]


def _sort_by_step(curve: Curve) -> tuple[Curve, list[str]]:
    """Make the steps strictly increasing, and return notes on what was changed."""
    steps, notes, nan_before_restart = curve.steps, [], None
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(back) and (len(np.unique(steps)) == len(steps) or not np.any(np.diff(steps) > 0)):
        curve = curve.select(np.argsort(steps, kind="stable"))  # not a restart: the rows are in another order
    elif len(back):
        if (fresh := np.count_nonzero(steps[back] <= steps[0])) > _MAX_FRESH_STARTS:
            raise Unreadable(
                f"The {curve.unit} of {curve.name} goes back to its start {fresh} times. It may count within each "
                "epoch, or these may be several runs. Use --step to name a column that only grows, or split the file."
            )
        # A restart from step N replaces all earlier entries for N and later steps.
        restarts = np.full(len(steps), np.inf)
        restarts[back - 1] = steps[back]
        kept = steps < np.minimum.accumulate(restarts[::-1])[::-1]
        places = some([curve.describe_step(step) for step in np.unique(steps[back])])
        notes.append(f"{curve.name} goes back to {places}, as after a restart. The later values are used.")
        nan_before_restart = min(steps[~kept & ~np.isfinite(curve.values)].tolist(), default=None)
        curve = curve.select(kept)
    unique, starts, counts = np.unique(curve.steps, return_index=True, return_counts=True)
    if len(unique) < len(curve):  # as when each rank, or each batch of an epoch, has a line
        curve = Curve(curve.name, unique, np.add.reduceat(curve.values, starts) / counts, curve.unit)
        notes.append(f"Used the mean where {curve.name} has several values for one {curve.unit}.")
    return replace(curve, nan_before_restart=nan_before_restart), notes
