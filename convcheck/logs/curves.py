"""Picks a table's curves, and puts each in the order of its steps."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import some
from convcheck.logs import names
from convcheck.logs.model import Column, Curve, Log, Table, Unreadable
from convcheck.trace.signals import Series

_MOST_FRESH_STARTS = 2
"""A count that goes back to its start more often is more likely a count within each epoch."""
_FEWEST_FILLERS = 3
_IN_WORDS = {"loss": "the training loss", "held_out": "the held-out loss"}
_IN_WORDS |= {"scale": "the loss scale", "gradient": "the gradient norm"}


@dataclass(frozen=True)
class Choice:
    """The columns that the user named."""

    metric: str | None = None
    held_out: str | None = None
    step: str | None = None

    @property
    def named(self) -> list[str]:
        return [name for name in (self.metric, self.held_out, self.step) if name]


def log_of(name: str, table: Table, choice: Choice) -> Log:
    picked = _picked(table, choice)
    counters = [_named(table, choice.step)] if choice.step else names.best(table.columns, "step")[:1]
    counters += names.best(table.columns, "epoch")[:1]
    counters = counters or table.counters
    curves: dict[str, Curve] = {}
    notes, taken = [], []
    has_fillers = any(np.isnan(x).sum() >= len(x) / 2 > 0 for x in (table.columns[y]().values for y in picked.values()))
    for role, column in picked.items():
        curve, counter, remarks = _curve(table, column, counters, has_fillers)
        if len(curve):
            curves[role] = curve
            taken.append(f"{column} as {_IN_WORDS[role]}")
            taken += [counter] if len(curves) == 1 else []
            notes += remarks
    if not curves.keys() & {"loss", "held_out"}:
        raise Unreadable(f"There is no number under {some(list(picked.values()))}.")
    notes = list(dict.fromkeys([f"Took {', '.join(taken)}.", *notes, *table.notes]))
    loss, held_out, scale, gradient = map(curves.get, _IN_WORDS)
    unread = _unread(table, loss, counters[0]) if loss and counters and not table.shares_steps else None
    return Log(name, loss, held_out, scale, gradient, notes, unread, is_paired=bool(choice.held_out))


def _unread(table: Table, loss: Curve, counter: str) -> str | None:
    """pandas and JavaScript write NaN as an empty cell or as null, so a loss that stops may have diverged."""
    if (loss.unit == "epoch") != bool(names.best([counter], "epoch")):
        return None
    steps = table.columns[counter]()
    interval = np.diff(loss.steps, prepend=loss.steps[0]).max()
    later = steps.values[
        (steps.rows > table.columns[loss.name]().rows[-1]) & (steps.values > loss.steps[-1] + interval)
    ]
    if len(loss) < 2 or len(np.unique(later)) < _FEWEST_FILLERS or later.max() < loss.steps[-1] + 3 * interval:
        return None
    return (
        f"{loss.name} has no value after {loss.place(loss.steps[-1])}, though the log goes on to "
        f"{loss.place(later.max())}. Some programs write NaN as an empty cell or as null."
    )


def _picked(table: Table, choice: Choice) -> dict[str, str]:
    metric, held_out = choice.metric, choice.held_out
    if metric and not held_out and names.is_held_out(metric):
        metric, held_out = None, metric
    losses = [_named(table, metric)] if metric else names.best(table.columns, "loss")
    if len(losses) > 1 and not names.are_one_quantity(losses):
        if not choice.metric:
            raise Unreadable(f"The training loss could be any of {some(losses)}. Choose one with --metric.")
        losses = []
    found = {
        "loss": losses,
        "held_out": [_named(table, held_out)] if held_out else _held_out_of(table, losses),
        "scale": names.best(table.columns, "scale"),
        "gradient": names.best(table.columns, "gradient"),
    }
    if not losses and not found["held_out"]:
        raise Unreadable(f"No name is that of a loss: {some(list(table.columns), 12)}. Choose one with --metric.")
    # Of one quantity logged at two intervals, the denser shows more.
    return {role: max(x, key=lambda name: len(table.columns[name]().rows)) for role, x in found.items() if x}


def _held_out_of(table: Table, losses: list[str]) -> list[str]:
    """For `train/box_loss` that is `val/box_loss`, and for an accuracy it is no loss."""
    held_out = [name for name in table.columns if names.is_held_out(name)]
    if losses and (same := [x for x in held_out if names.are_one_quantity([losses[0], x])]):
        best = names.best(same, "held_out") or same
    else:
        best = [] if any(map(names.should_rise, losses)) else names.best(held_out, "held_out")
    # Lightning counts a held-out loss of each batch by the held-out batches, not by training's steps.
    return sorted(best, key=lambda name: "step" in names.words(name))[:1] if names.are_one_quantity(best) else []


def _named(table: Table, name: str) -> str:
    if name in table.columns:
        return name
    alike = [column for column in table.columns if names.words(column) == names.words(name)]
    if len(alike) != 1:
        raise Unreadable(f"It has no {name}. It has {some(list(table.columns), 12)}.")
    return alike[0]


def _curve(table: Table, name: str, counters: list[str], has_fillers: bool) -> tuple[Curve, str, list[str]]:
    """With what it was counted by, and what was done to it."""
    column = table.columns[name]()
    counts = {counter: _at(table.columns[counter](), column.rows) for counter in counters}
    counts = {counter: steps for counter, steps in counts.items() if np.isfinite(steps).any()}
    steps, unit, counter = _steps(counts, len(column.rows))
    counted = np.isfinite(steps)
    notes = []
    if lost := np.count_nonzero(~counted):
        notes.append(f"Left out {lost:,} of the values of {name}, which have no {unit}.")
    curve = Curve(name, steps[counted], column.values[counted], unit)
    if has_fillers and np.all(np.diff(column.rows) == 1):
        curve, filled = _without_fillers(curve)
        notes += filled
    curve, restarted = _in_order(curve)
    return curve, counter, notes + restarted


def _at(column: Column, rows: Series) -> Series:
    _, ours, theirs = np.intersect1d(rows, column.rows, assume_unique=True, return_indices=True)
    found = np.full(len(rows), np.nan)
    found[ours] = column.values[theirs]
    return found


def _steps(counts: dict[str, Series], size: int) -> tuple[Series, str, str]:
    if not counts:
        return np.arange(1.0, size + 1), "entry", "its entries in order, since it has no step"
    (name, steps), *rest = counts.items()
    if rest:
        epoch_name, epochs = rest[0]
        if np.any((np.diff(steps) <= 0) & (np.diff(epochs) >= 1)) and np.nanmax(steps) > 0:
            within = steps / (np.nanmax(steps) + 1)
            return np.floor(epochs) + within, "epoch", f"{epoch_name} and {name} as the epoch and the step within it"
    unit = "epoch" if names.best([name], "epoch") else "step"
    return steps, unit, f"{name} as the {unit}"


def _without_fillers(curve: Curve) -> tuple[Curve, list[str]]:
    """Some programs write NaN where others leave a cell empty. Such gaps come at fixed intervals."""
    is_nan = np.isnan(curve.values)
    last = np.flatnonzero(~is_nan).max(initial=0)
    ends = np.flatnonzero(is_nan[:last] & ~is_nan[1 : last + 1]) + 1
    if len(ends) < _FEWEST_FILLERS:
        return curve, []
    intervals = np.diff(curve.steps[ends])
    usual = np.median(intervals)
    if np.mean(np.abs(intervals - usual) <= 0.1 * usual) < 0.8 or curve.steps[ends[0]] - curve.steps[0] > 2 * usual:
        return curve, []
    # One that stands where the next value was due, with no number after it, is the curve's own.
    is_own = is_nan & (curve.steps >= curve.steps[last] + usual)
    note = f"Took NaN under {curve.name} for an empty cell, since it comes at fixed intervals."
    return curve.part(~is_nan | is_own), [note]


def _in_order(curve: Curve) -> tuple[Curve, list[str]]:
    steps, notes, abandoned_nan = curve.steps, [], None
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(back) and (len(np.unique(steps)) == len(steps) or not np.any(np.diff(steps) > 0)):
        curve = curve.part(np.argsort(steps, kind="stable"))  # sorted by something else, or the newest first
    elif len(back):
        if (fresh := np.count_nonzero(steps[back] <= steps[0])) > _MOST_FRESH_STARTS:
            raise Unreadable(
                f"The {curve.unit} of {curve.name} goes back to its start {fresh} times. It may count within each "
                "epoch, or these may be several runs. Name a count that only grows with --step, or split the file."
            )
        # After a restart, all that came before from that step on was abandoned.
        restarts = np.full(len(steps), np.inf)
        restarts[back - 1] = steps[back]
        kept = steps < np.minimum.accumulate(restarts[::-1])[::-1]
        places = some([curve.place(step) for step in np.unique(steps[back])])
        notes.append(f"{curve.name} goes back to {places}, as after a restart. The later values count.")
        abandoned_nan = min(steps[~kept & ~np.isfinite(curve.values)].tolist(), default=None)
        curve = curve.part(kept)
    unique, starts, counts = np.unique(curve.steps, return_index=True, return_counts=True)
    if len(unique) < len(curve):  # as when each rank, or each batch of an epoch, has a line
        curve = Curve(curve.name, unique, np.add.reduceat(curve.values, starts) / counts, curve.unit)
        notes.append(f"Took the mean where {curve.name} has several values for one {curve.unit}.")
    return replace(curve, abandoned_nan=abandoned_nan), notes
