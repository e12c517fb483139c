"""Turns a table into a log: picks the columns to judge, and finds their steps."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import some
from convcheck.logs import restarts
from convcheck.logs.column_names import (
    Role,
    are_one_quantity,
    find_best,
    find_role,
    is_held_out,
    is_partial,
    name_quantity,
    should_rise,
    split_words,
)
from convcheck.logs.model import LINE, Column, Curve, Log, Table, Unreadable
from convcheck.trace.signals import Series

_MIN_REPEATS = 3
_NEAR_ZERO, _MAX_PLACEHOLDERS = 0.01, 0.25
"""Zeros are real if the loss also comes this near to 0, or if they are this share of its values."""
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
    columns = [column for roles in picked for column in roles.values()]
    # A gradient norm is no evidence, because it can be mostly NaN in a healthy run.
    has_fillers = any(_is_mostly_nan(table.columns[x]()) for x in columns if not find_best([x], "gradient"))
    parts: list[Log] = []
    remarks: dict[str, list[str]] = {}
    counted_by = ""
    for roles in picked:
        curves: dict[str, Curve] = {}
        for role, column in roles.items():
            curve, counter, remarks[column] = _build_curve(table, column, counters, has_fillers)
            if len(curve):
                curves[role] = curve
                counted_by = counted_by or counter
        loss, held_out, scale, gradient = map(curves.get, _ROLES)
        if loss:
            loss, dropped = _drop_placeholder_zeros(loss, gradient)
            remarks[loss.name] += dropped
        if loss or held_out:
            parts.append(Log(name, loss, held_out, scale, gradient, held_out_is_named=bool(choice.held_out)))
    if not parts:
        raise Unreadable(f"The log has no numbers under {some(columns)}.")
    _refuse_placeholder_loss(parts)
    terms, on_terms = _build_terms(table, columns, counters, has_fillers)
    notes = [_describe_columns(parts, counted_by), *_merge_remarks(remarks), *on_terms, *table.notes]
    losses = [x.loss for x in parts if x.loss] if counters and not table.shares_steps else []
    problem = next(filter(None, (_explain_missing_end(table, loss, counters[0]) for loss in losses)), None)
    return replace(parts[0], notes=notes, problem=problem, peers=parts[1:], terms=terms, ending=table.ending)


def _refuse_placeholder_loss(parts: list[Log]) -> None:
    """In torchtitan, a rank that does not hold the last stage of a pipeline logs -1, or a multiple of it."""
    loss = parts[0].loss
    if len(parts) == 1 and loss and loss.values[0] < 0 and len(loss) >= _MIN_REPEATS and np.ptp(loss.values) == 0:
        raise Unreadable(
            f"{loss.name} is {loss.values[0]:.4g} in every entry, so it is probably a placeholder. "
            "With pipeline parallelism, give the log of a rank in the last stage."
        )


def _describe_columns(parts: list[Log], counted_by: str) -> str:
    phrases = []
    for role, words in _ROLES.items():
        if names := [f"'{curve.name}'" for part in parts if (curve := getattr(part, role))]:
            phrases.append(f"{' and '.join(names)} as {words}{'es' if len(names) > 1 else ''}")
    return f"Columns used: {', '.join([*phrases, counted_by])}."


def _merge_remarks(remarks: dict[str, list[str]]) -> list[str]:
    """Give a remark that holds for several columns once, with all their names."""
    columns: dict[str, list[str]] = {}
    for column, own in remarks.items():
        for remark in own:
            columns.setdefault(remark, []).append(column)
    return [f"In {some(names, 6)}: {remark}" for remark, names in columns.items()]


def _build_terms(
    table: Table, judged: list[str], counters: list[str], has_fillers: bool
) -> tuple[list[Curve], list[str]]:
    """Return the losses that were not picked, and notes on them."""
    terms, notes = [], []
    for name in _list_losses(table):
        if name not in judged and "loss" in split_words(name):  # a perplexity can overflow in a healthy run
            try:
                is_filled = has_fillers or _is_mostly_nan(table.columns[name]())
                terms.append(_build_curve(table, name, counters, is_filled)[0])
            except Unreadable as error:
                notes.append(f"Did not check {name}. {error}")
    if terms := [term for term in terms if len(term)]:
        notes.insert(0, f"Checked only for inf and NaN: {some([term.name for term in terms], 6)}.")
    return terms, notes


def _is_mostly_nan(column: Column) -> bool:
    """Such a column shows that the program writes NaN where others leave a cell empty."""
    return bool(np.isnan(column.values).sum() >= len(column.values) / 2 > 0)


def _list_losses(table: Table) -> list[str]:
    return [name for name in table.columns if (found := find_role(name)) and found[0] in ("loss", "held_out")]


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
        f"{loss.describe_step(later.max())}. Some programs leave out a NaN, or write it as an empty cell or as null."
    )


def _pick_columns(table: Table, choice: Choice) -> list[dict[str, str]]:
    """Return the name of the column for each role. Several losses with no total give one such mapping each."""
    metric, held_out = choice.metric, choice.held_out
    if metric and not held_out and is_held_out(metric):
        metric, held_out = None, metric
    groups = [[_find_named(table, metric)]] if metric else _group_losses(table, "loss")
    if held_out:
        named = _find_named(table, held_out)
        matching = [x for x in groups if len(groups) == 1 or are_one_quantity([x[0], named])]
        found = [{"loss": matching[0] if matching else [], "held_out": [named]}]
        found += [] if choice.metric else [{"loss": x} for x in groups if x not in matching]
    elif groups:
        found = [{"loss": x, "held_out": _find_held_out(table, x[0], len(groups) == 1)} for x in groups]
    else:
        found = [{"held_out": _prefer_epochs(x)} for x in _group_losses(table, "held_out")]
    if not found:
        raise Unreadable(f"No column is named like a loss: {some(list(table.columns), 12)}. Choose with --metric.")
    found[0] |= {"scale": find_best(table.columns, "scale"), "gradient": find_best(table.columns, "gradient")}
    # If one quantity is logged at two intervals, use the column with more values.
    return [
        {role: max(x, key=lambda name: len(table.columns[name]().rows)) for role, x in roles.items() if x}
        for roles in found
    ]


def _group_losses(table: Table, role: Role) -> list[list[str]]:
    """Return the names of the total loss or, if there is none, the names of each of the losses."""
    names = find_best(table.columns, role)
    if names and is_partial(names[0]):
        names = [x for x in _list_losses(table) if is_partial(x) and find_best([x], role)]
    groups: dict[frozenset[str], list[str]] = {}
    for name in names:
        groups.setdefault(name_quantity(name), []).append(name)
    return list(groups.values())


def _find_held_out(table: Table, loss: str, is_only_loss: bool) -> list[str]:
    """Find the held-out column that matches the training loss, such as `val/box_loss` for `train/box_loss`."""
    held_out = [name for name in table.columns if is_held_out(name)]
    if same := [x for x in held_out if are_one_quantity([loss, x])]:
        best = find_best(same, "held_out") or same
    else:
        best = find_best(held_out, "held_out") if is_only_loss and not should_rise(loss) else []
    return _prefer_epochs(best) if are_one_quantity(best) else []


def _prefer_epochs(held_out: list[str]) -> list[str]:
    """Avoid Lightning's `val_loss_step`, which is counted by held-out batches and not by training steps."""
    return sorted(held_out, key=lambda name: "step" in split_words(name))[:1]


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
        notes.append(f"ignored {lost:,} of the values, because they have no {unit}.")
    curve = Curve(name, steps, column.values, unit)
    curve = curve.select(counted) if lost else curve
    if has_fillers and not table.shares_steps and _is_in_every_row(column):
        curve, filled = _drop_filler_nans(curve)
        notes += filled
    curve, other_ranks = _drop_placeholder_ranks(curve)
    curve, restarted = restarts.resolve(curve, table.restarts.get(name, {}))
    return curve, counter, notes + other_ranks + restarted


def _is_in_every_row(column: Column) -> bool:
    """Allow for a blank line after each row, which Python's csv module leaves on Windows."""
    return bool(np.all(np.diff(column.rows) <= 2))


def _look_up(column: Column, rows: np.ndarray) -> Series:
    """Return the column's values in these rows, with NaN for empty cells."""
    if np.array_equal(rows, column.rows):
        return column.values
    if not len(column.rows):
        return np.full(len(rows), np.nan)
    at = np.searchsorted(column.rows, rows).clip(max=len(column.rows) - 1)
    return np.where(column.rows[at] == rows, column.values[at], np.nan)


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
    if name == LINE:
        return steps, "line", "the line number in place of a step"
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
    return curve.select(~is_nan | is_real), ["read NaN as an empty cell, because the numbers come at fixed intervals."]


def _drop_placeholder_ranks(curve: Curve) -> tuple[Curve, list[str]]:
    """Drop a negative constant that some ranks log beside another rank's value, as in torchtitan's pipelines."""
    is_negative = curve.values < 0
    negative = curve.values[is_negative]
    if len(negative) < _MIN_REPEATS or np.ptp(negative) != 0:
        return curve, []
    if not np.isin(curve.steps[is_negative], curve.steps[~is_negative]).all():
        return curve, []
    return curve.select(~is_negative), [f"ignored {negative[0]:.4g} where the same step has another value."]


def _drop_placeholder_zeros(loss: Curve, gradient: Curve | None) -> tuple[Curve, list[str]]:
    """Drop the occasional 0 of a loss that is otherwise far from 0. Megatron-LM logs that for a skipped step.

    Zeros at the end, or beside a gradient norm, can show a dead run, and are left for the checks.
    """
    is_zero = loss.values == 0
    if is_zero[-1] or not 0 < is_zero.mean() < _MAX_PLACEHOLDERS or np.any(loss.values[~is_zero] <= _NEAR_ZERO):
        return loss, []
    if gradient:
        is_zero &= ~np.isin(loss.steps, gradient.steps[gradient.values != 0])
    notes = [f"read 0 as a step with no loss, in {is_zero.sum():,} of the entries."] if is_zero.any() else []
    return replace(loss, steps=loss.steps[~is_zero], values=loss.values[~is_zero]), notes
