"""Makes a curve's steps strictly increasing: resolves restarts, rows out of order, and several values for one step."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from convcheck.core.findings import some
from convcheck.logs.model import Curve, Unreadable
from convcheck.trace.signals import Series

_MAX_FRESH_STARTS = 2
"""A step that returns to its start more often than this is probably counted within each epoch."""
_MAX_ATTEMPTS = 5


def resolve(curve: Curve, marked: dict[int, float]) -> tuple[Curve, list[str]]:
    """Return the curve, and notes on what was changed. `marked` holds the restarts that the file itself records."""
    steps, notes = curve.steps, []
    if not marked and np.all(steps[1:] > steps[:-1]):
        return curve, []
    back = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    if len(back) and not marked and (len(np.unique(steps)) == len(steps) or not np.any(steps[1:] > steps[:-1])):
        curve = curve.select(np.argsort(steps, kind="stable"))  # not a restart: the rows are in another order
    elif len(back) or marked:
        fresh = np.count_nonzero(steps[np.setdiff1d(back, list(marked))] <= steps[0])
        if fresh > _MAX_FRESH_STARTS and curve.unit != "epoch":
            raise Unreadable(
                f"The step of {curve.name} goes back to its start {fresh} times. It may count within each "
                "epoch, or these may be several runs. Use --step to name a column that only grows, or split the file."
            )
        restarts = dict(zip(back.tolist(), steps[back].tolist(), strict=True)) | marked
        curve = _apply_restarts(curve, restarts)
        places = some([curve.describe_step(step) for step in sorted(set(restarts.values()))])
        notes.append(f"the run goes back to {places}, as after a restart, which replaced {curve.replaced:,} values.")
    merged = _merge_equal_steps(curve)
    if len(merged) < len(curve):
        notes.append(f"used the mean where one {curve.unit} has several values.")
    return merged, notes


def _apply_restarts(curve: Curve, restarts: dict[int, float]) -> Curve:
    """`restarts` maps the index of the first value after each restart to the step from which it starts."""
    kept = _find_kept(curve.steps, restarts)
    ends = sorted(restarts)
    lost = {
        end: len(np.unique(curve.steps[start:end][~kept[start:end]]))
        for start, end in zip([0, *ends], ends, strict=False)
    }
    attempts = []
    for end in sorted(ends, key=lost.__getitem__)[-_MAX_ATTEMPTS:]:
        earlier = {at: step for at, step in restarts.items() if at < end}
        attempts.append(_merge_equal_steps(curve.select(slice(end)).select(_find_kept(curve.steps[:end], earlier))))
    return replace(
        curve.select(kept),
        nan_before_restart=min(curve.steps[~kept & ~np.isfinite(curve.values)].tolist(), default=None),
        replaced=sum(lost.values()),
        attempts=tuple(attempts),
    )


def _find_kept(steps: Series, restarts: dict[int, float]) -> np.ndarray:
    """A restart from step N replaces all earlier entries for N and later steps."""
    limits = np.full(len(steps), np.inf)
    limits[np.array(list(restarts), int) - 1] = list(restarts.values())
    return np.asarray(steps < np.minimum.accumulate(limits[::-1])[::-1])


def _merge_equal_steps(curve: Curve) -> Curve:
    """Take the mean where each rank, or each batch of an epoch, has a line."""
    starts = np.flatnonzero(np.diff(curve.steps, prepend=-np.inf))
    if len(starts) == len(curve):
        return curve
    means = np.add.reduceat(curve.values, starts) / np.diff(starts, append=len(curve))
    return replace(curve, steps=curve.steps[starts], values=means)
