"""What a log shows with no reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from convcheck.findings import Finding, Severity, found, percent, scale_text
from convcheck.logs import names
from convcheck.logs.model import Curve, Log
from convcheck.logs.shape import Levels, final_stretch, noise

FEWEST_POINTS = 3
_LASTING = 3
"""So many levels in a row are no spike."""
_GIVEN_BACK, _ABOVE_BEST, _OVER_NOISE = 1 / 3, 0.25, 5
"""A blow-up undoes this much of the fall, ends this far above the best, and is this many times the noise."""
_GIVEN_BACK_TO_WARN = 0.1
_MANY_TIMES = 10
"""A loss that starts orders of magnitude higher can blow up so many times over, and undo little of its fall."""
_HELD_OUT_ABOVE, _OVER_TRAINING = 0.5, 3
"""In overfitting, the training loss falls by at least a third of the factor by which the held-out loss rises."""
_FLAT, _FEWEST_FLAT = 1e-3, 5
_LOWEST_SCALE, _SCALE_FALL = 4, 2**8
_FIND_IT = "To find the cause, run `convcheck check` on the training command, from a checkpoint before that."


def findings(log: Log) -> list[Finding]:
    every = [x for curve in log.losses for x in _non_finite(curve)]
    if log.gradient:
        every += _no_finite_gradient(log.gradient)
    if log.scale:
        every += _scale_collapse(log.scale.finite())
    loss, held_out = (_falling(curve) for curve in (log.loss, log.held_out))
    of_loss = [*_rise_of_loss(loss), *_collapse(loss.curve, log.gradient)] if loss else []
    if held_out:
        is_alike = loss and names.are_one_quantity([loss.curve.name, held_out.curve.name])
        every += _rise_of_held_out(held_out, loss if is_alike or log.is_paired else None)
    return every + of_loss


def at(curve: Curve, cause: str, step: float, seen: str, remedy: str | None, severity: Severity = "failure") -> Finding:
    return replace(found(cause, int(step), curve.name, seen, remedy, severity=severity), unit=curve.unit)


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
        yield at(curve, "non-finite", curve.steps[first], f"{seen}.", _FIND_IT)


def _no_finite_gradient(curve: Curve) -> Iterator[Finding]:
    """A loss scaler skips a few such steps by design. The Trainer hides a NaN loss, but not this."""
    first = final_stretch(~np.isfinite(curve.values))
    # No scale survives so many halvings.
    if len(curve) - first >= _LASTING and (curve.unit != "step" or curve.steps[-1] - curve.steps[first] >= 32):
        seen = f"{curve.name} is not finite from {curve.place(curve.steps[first])} to the end."
        yield at(curve, "non-finite", curve.steps[first], seen, _FIND_IT)


def _scale_collapse(curve: Curve) -> Iterator[Finding]:
    if len(curve) and (last := curve.values[-1]) <= _LOWEST_SCALE and curve.values.max() >= _SCALE_FALL * last > 0:
        # A healthy scale goes up and down by a few doublings.
        usual = max(float(np.median(curve.values[curve.values > _LOWEST_SCALE])), 8 * last)
        first = min(final_stretch(curve.values < usual / 4), len(curve) - 1)
        seen = (
            f"{curve.name} falls from {scale_text(curve.values[max(first - 1, 0)])} at "
            f"{curve.place(curve.steps[max(first - 1, 0)])} to {scale_text(last)} at the end."
        )
        remedy = f"Gradients overflow at any useful scale. {_FIND_IT}"
        yield at(curve, "scale-collapse", curve.steps[first], seen, remedy)


@dataclass(frozen=True)
class _Rise:
    """From a curve's best level to the one at which it ends."""

    levels: Levels
    best_at: int
    best: float
    end: float
    start: float

    @classmethod
    def of(cls, levels: Levels, start: float) -> _Rise:
        steady = levels.steady
        best_at = int(np.argmin(steady))
        end = float(np.median(levels.values[max(len(steady) - max(_LASTING, len(steady) // 40), best_at) :]))
        return cls(levels, best_at, float(steady[best_at]), end, start)

    def threshold(self, given_back: float, above: float) -> float:
        chance = _OVER_NOISE * self.levels.noise_before(self.best_at + 1) if self.best_at >= 8 else 0
        return self.best + max(given_back * (self.start - self.best), above * abs(self.best), chance)

    def lasts_from(self, threshold: float) -> int | None:
        first = final_stretch(self.levels.values > threshold)
        count = len(self.levels.values) - first
        # Two values are enough if they are worse than no training at all.
        is_gross = count == 2 and self.levels.values[first:].min() > max(self.start, self.best + abs(self.best))
        return first if count >= _LASTING or is_gross else None

    def has_jumped(self, threshold: float) -> bool:
        """At once, for a tenth of the run or more, and with no sign of the fall that follows a warm restart."""
        values, first = self.levels.values, self.lasts_from(threshold)
        if first is None or len(values) - first < len(values) / 10:
            return False
        before = values[max(first - 1 - len(values) // 50, 0) : first].min(initial=np.inf)
        stays = self.end - self.best > 0.7 * (np.median(values[first : (first + len(values)) // 2]) - self.best)
        return bool(before < (self.best + threshold) / 2 and stays)

    def in_words(self) -> str:
        name, place = self.levels.curve.name, self.levels.place(self.best_at)
        return f"{name} rises from {self.best:.4g} at {place}, and ends at {self.end:.4g}"


def _rise_of_loss(levels: Levels) -> Iterator[Finding]:
    curve, rise = levels.curve, _Rise.of(levels, levels.start)
    threshold = rise.threshold(_GIVEN_BACK, _ABOVE_BEST)
    if rise.best > 0:
        early = float(levels.steady[rise.best_at // 10])
        threshold = min(threshold, max(rise.threshold(0, _MANY_TIMES), early))
    if rise.has_jumped(doubled := rise.threshold(_GIVEN_BACK_TO_WARN, 1)):
        threshold = min(threshold, doubled)
    if (first := rise.lasts_from(threshold)) is not None:
        seen = f"{rise.in_words()}. It started at {curve.values[0]:.4g}."
        yield at(curve, "blow-up", levels.first_above(first, threshold), seen, _FIND_IT)
    elif (first := rise.lasts_from(lower := rise.threshold(_GIVEN_BACK_TO_WARN, _ABOVE_BEST))) is not None:
        seen = f"{rise.in_words()}. A new schedule or new data could do that too."
        yield at(curve, "blow-up", levels.first_above(first, lower), seen, None, "warning")
    else:
        yield from _spike(levels)


def _spike(levels: Levels) -> Iterator[Finding]:
    best = np.minimum.accumulate(levels.steady)
    excess = levels.values - best - np.maximum(_GIVEN_BACK * (levels.start - best), np.abs(best) / 2)
    for first in np.flatnonzero(excess > 0).tolist():
        if first >= _LASTING and levels.values[first] - best[first] > 2 * _OVER_NOISE * levels.noise_before(first):
            curve, ending = (
                levels.curve,
                "too near the end to tell whether it recovers" if excess[-1] > 0 else "and recovers",
            )
            seen = f"{curve.name} jumps from {best[first]:.4g} to {levels.values[first:].max():.4g}, {ending}."
            step = levels.first_above(first, levels.values[first] - excess[first])
            yield at(curve, "spike", step, seen, None, "warning")
            return


def _collapse(curve: Curve, gradient: Curve | None) -> Iterator[Finding]:
    """A loss that converges comes to its constant slowly, and from above."""
    values = curve.values
    level = float(np.median(values[-_FEWEST_FLAT:]))
    first = final_stretch(np.abs(values - level) <= _FLAT * abs(level))
    if len(values) - first < max(_FEWEST_FLAT, len(values) // 100):
        return
    before, start = values[max(first - 20, 0) : first], float(np.median(values[:3]))
    never_fell = first <= len(values) // 10 and len(values) >= 10 and start - level <= 0.05 * abs(start)
    is_worse = first > 0 and Levels.of(curve.part(slice(first))).steady.min() < level - 0.05 * abs(level)
    is_sudden = len(before) >= 3 and (
        np.abs(before[-3:] - level).min() > 0.02 * abs(start)
        or (np.ptp(values[first:]) == 0 and noise(before) > 0.005 * abs(level) + 0.001 * abs(start))
    )
    if never_fell or is_worse or is_sudden:
        seen = f"{curve.name} stays at {level:.4g} from {curve.place(curve.steps[first])} to the end"
        seen += "." if np.ptp(values[first:]) == 0 else f", within {percent(_FLAT)}."
        # A policy's loss can be zero by construction, and train.
        norms = gradient.values[gradient.steps >= curve.steps[first]] if gradient else np.array([])
        trains = level == 0 and len(norms) > 0 and 0 < np.median(norms) < np.inf
        yield at(curve, "collapse", curve.steps[first], seen, _FIND_IT, "warning" if trains else "failure")


def _rise_of_held_out(levels: Levels, training: Levels | None) -> Iterator[Finding]:
    curve = levels.curve
    # An untrained model's first held-out loss can be anything, as BatchNorm's statistics are not there yet.
    rise = _Rise.of(levels, training.start if training else levels.start)
    if training and curve.unit == training.curve.unit and min(rise.best, training.steady.min()) > 0:
        beside = np.interp(curve.steps[levels.starts], training.curve.steps[training.starts], training.steady)
        threshold = rise.threshold(_GIVEN_BACK, _HELD_OUT_ABOVE)
        if (first := rise.lasts_from(threshold)) is not None:
            if beside[first : first + 2].max() > _Rise.of(training, training.start).threshold(_GIVEN_BACK, _ABOVE_BEST):
                return  # it rises with the training loss, or that has not fallen yet
            if parting := _parting(levels.values, beside, first):
                since, until = parting
                then, now = (f"{levels.values[x]:.4g} at {levels.place(x)}" for x in parting)
                seen = (
                    f"{curve.name} goes from {then} to {now}, and does not come back. "
                    f"Meanwhile {training.curve.name} goes from {beside[since]:.4g} to {beside[until]:.4g}."
                )
                remedy = "Look at what only evaluation uses: BatchNorm's statistics, averaged weights, its precision."
                yield at(curve, "held-out", levels.first_above(first, threshold), seen, remedy)
                return
    if (first := rise.lasts_from(lower := rise.threshold(0, _ABOVE_BEST))) is not None:
        why = (
            "That is as in overfitting."
            if training
            else "With no training loss of its kind, that cannot be told from overfitting."
        )
        yield at(curve, "overfitting", levels.first_above(first, lower), f"{rise.in_words()}. {why}", None, "warning")


def _parting(held_out: np.ndarray, training: np.ndarray, first: int) -> tuple[int, int] | None:
    """Two levels between which the held-out loss doubles for good, by far more than the training loss's fall."""
    reach = max(_LASTING, len(held_out) // 10)
    for until in range(first, len(held_out) - 1):
        stays = min(held_out[until], np.median(held_out[until:]))
        for since in range(max(until - reach, 0), until):
            # Against the higher of two, so that one lucky value is no start.
            rose = np.log(stays / held_out[max(since - 1, 0) : since + 1].max()) if held_out[since] > 0 else 0
            if rose > max(np.log(2), _OVER_TRAINING * np.log(training[since] / training[until])):
                return since, until
    return None
