"""What a log shows with no reference."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from convcheck.core.findings import Finding, percent, scale_text
from convcheck.logs import names, rises
from convcheck.logs.model import Curve, Log
from convcheck.logs.saying import FIND_IT, at
from convcheck.logs.shape import LASTING, Levels, final_stretch, noise
from convcheck.trace.signals import Series

FEWEST_POINTS = 3
_FLAT, _FEWEST_FLAT = 1e-3, 5
_LOWEST_SCALE, _SCALE_FALL = 4, 2**8


def findings(log: Log) -> list[Finding]:
    every = [x for curve in log.losses for x in _non_finite(curve)]
    if log.gradient:
        every += _no_finite_gradient(log.gradient)
    if log.scale:
        every += _scale_collapse(log.scale.finite())
    loss, held_out = (_falling(curve) for curve in (log.loss, log.held_out))
    of_loss = [*rises.of_loss(loss), *_collapse(loss.curve, log.gradient)] if loss else []
    if held_out:
        is_alike = loss and names.are_one_quantity([loss.curve.name, held_out.curve.name])
        every += rises.of_held_out(held_out, loss if is_alike or log.is_paired else None)
    if loss and not of_loss:
        of_loss += _no_progress(loss.curve)
    if held_out and loss:
        every += _frozen(held_out.curve, loss.curve)
    for curve in log.losses:
        if curve.abandoned_nan is not None:
            seen = f"{curve.name} was not finite at {curve.place(curve.abandoned_nan)}, before it was restarted."
            every.append(at(curve, "non-finite", curve.abandoned_nan, seen, None, "warning"))
    return every + of_loss


def _falling(curve: Curve | None) -> Levels | None:
    is_judged = curve and not names.should_rise(curve.name) and len(curve.finite()) >= FEWEST_POINTS
    return Levels.of(curve.finite()) if curve and is_judged else None


def _non_finite(curve: Curve) -> Iterator[Finding]:
    broken = ~np.isfinite(curve.values)
    if len(curve) > FEWEST_POINTS and broken[0] and not broken[1:].any():
        seen = f"{curve.name} is {curve.values[0]} at its first entry only, as a mean over no batches would be."
        yield at(curve, "non-finite", curve.steps[0], seen, None, "warning")
    elif broken.any():
        first = int(np.argmax(broken))
        seen = f"{curve.name} is {curve.values[first]} at {curve.place(curve.steps[first])}"
        if first:
            seen += f", after {curve.values[first - 1]:.4g} at {curve.place(curve.steps[first - 1])}"
        later = broken[first + 1 :]
        if len(later):
            seen += (
                ". It never recovers"
                if later.all()
                else f". Of the {len(later):,} later values, {later.sum():,} are not finite"
            )
        yield at(curve, "non-finite", curve.steps[first], f"{seen}.", FIND_IT)


def _no_finite_gradient(curve: Curve) -> Iterator[Finding]:
    """A loss scaler skips a few such steps by design. The Trainer hides a NaN loss, but not this."""
    first = final_stretch(~np.isfinite(curve.values))
    # No scale survives so many halvings.
    if len(curve) - first >= LASTING and (curve.unit != "step" or curve.steps[-1] - curve.steps[first] >= 32):
        seen = f"{curve.name} is not finite from {curve.place(curve.steps[first])} to the end."
        yield at(curve, "non-finite", curve.steps[first], seen, FIND_IT)


def _scale_collapse(curve: Curve) -> Iterator[Finding]:
    if len(curve) and (last := curve.values[-1]) <= _LOWEST_SCALE and curve.values.max() >= _SCALE_FALL * last > 0:
        # A healthy scale goes up and down by a few doublings.
        usual = max(float(np.median(curve.values[curve.values > _LOWEST_SCALE])), 8 * last)
        first = min(final_stretch(curve.values < usual / 4), len(curve) - 1)
        seen = (
            f"{curve.name} falls from {scale_text(curve.values[max(first - 1, 0)])} at "
            f"{curve.place(curve.steps[max(first - 1, 0)])} to {scale_text(last)} at the end."
        )
        remedy = f"Gradients overflow at any useful scale. {FIND_IT}"
        yield at(curve, "scale-collapse", curve.steps[first], seen, remedy)


def _flat_from(curve: Curve, within: float) -> int | None:
    values = curve.values
    level = float(np.median(values[-_FEWEST_FLAT:]))
    first = final_stretch(np.abs(values - level) <= within * abs(level))
    # A value that is repeated until the next is logged stands still for a while in any run.
    repeats = np.diff(np.flatnonzero(np.diff(values[: first + 1]) != 0), prepend=-1)
    usual = np.median(repeats) if len(repeats) else 1
    return first if len(values) - first >= max(_FEWEST_FLAT, len(values) // 100, 3 * usual) else None


def _is_sudden(values: Series, first: int) -> bool:
    """A loss that converges comes to its constant slowly."""
    before, start, level = values[max(first - 20, 0) : first], abs(np.median(values[:3])), values[-1]
    stops_dead = np.ptp(values[first:]) == 0 and noise(before) > 0.005 * abs(level) + 0.001 * start
    return len(before) >= 3 and bool(stops_dead or np.abs(before[-3:] - level).min() > 0.02 * start)


def _never_fell(values: Series, first: int) -> bool:
    start = np.median(values[:3])
    return bool(first <= len(values) // 10 and len(values) >= 10 and start - values[-1] <= 0.05 * abs(start))


def _standing_still(curve: Curve, first: int) -> str:
    seen = f"{curve.name} stays at {curve.values[-1]:.4g} from {curve.place(curve.steps[first])} to the end"
    return seen + ("." if np.ptp(curve.values[first:]) == 0 else f", within {percent(_FLAT)}.")


def _collapse(curve: Curve, gradient: Curve | None) -> Iterator[Finding]:
    values, level = curve.values, curve.values[-1]
    if (first := _flat_from(curve, _FLAT)) is None:
        return
    best = Levels.of(curve.part(slice(first))).steady.min() if first else level
    is_worse = level - best > max(0.05 * abs(level), 0.01 * (values[0] - best))
    is_broken = is_worse or _is_sudden(values, first)
    if is_broken or _never_fell(values, first):
        *_, earlier, later = np.array_split(values[first:], 3)
        still_falls = not is_broken and np.median(earlier) - np.median(later) > 5 * noise(values[first:])
        # A policy's loss can be zero by construction, and train.
        norms = gradient.values[gradient.steps >= curve.steps[first]] if gradient else np.array([])
        trains = still_falls or (level == 0 and len(norms) > 0 and 0 < np.median(norms) < np.inf)
        seen = _standing_still(curve, first)
        yield at(curve, "collapse", curve.steps[first], seen, FIND_IT, "warning" if trains else "failure")


def _no_progress(curve: Curve) -> Iterator[Finding]:
    """Only a warning: the log may begin where the run had converged."""
    tenth = len(curve) // 10
    if tenth >= 2:
        first, last = (float(np.mean(x)) for x in (curve.values[:tenth], curve.values[-tenth:]))
        if first - last <= 2 * noise(curve.values) / np.sqrt(tenth):
            seen = f"{curve.name} does not fall: it is {first:.4g} in the first tenth, and {last:.4g} in the last."
            yield at(curve, "no-progress", curve.steps[0], seen, None, "warning")


def _frozen(curve: Curve, training: Curve) -> Iterator[Finding]:
    """A held-out loss that stops dead while training goes on."""
    first = _flat_from(curve, 0)
    if first is not None and (first == 0 or _is_sudden(curve.values, first)):
        meanwhile = training.values[training.steps >= curve.steps[first]]
        if len(meanwhile) and np.ptp(meanwhile) > 0.05 * np.abs(meanwhile).max():
            seen = f"{_standing_still(curve, first)} Meanwhile {training.name} goes on changing."
            yield at(curve, "held-out", curve.steps[first], seen, rises.IN_EVALUATION)
