"""A loss that goes up: a blow-up, a spike, overfitting, or a held-out loss that parts from training."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convcheck.core.findings import Finding
from convcheck.logs.saying import FIND_IT, at
from convcheck.logs.shape import LASTING, Levels, final_stretch, noise
from convcheck.trace.signals import Series

_GIVEN_BACK, _ABOVE_BEST, _OVER_NOISE = 1 / 3, 0.25, 5
"""A blow-up undoes this much of the fall, ends this far above the best, and is this many times the noise."""
_GIVEN_BACK_TO_WARN = 0.1
_MANY_TIMES = 10
"""A loss that starts orders of magnitude higher can blow up so many times over, and undo little of its fall."""
_HELD_OUT_ABOVE, _OVER_TRAINING = 0.5, 3
"""In overfitting, the training loss falls by at least the cube root of the factor by which the held-out loss rises."""
_FEWEST_FOR_NOISE = 8
IN_EVALUATION = "Look at what only evaluation uses: BatchNorm's statistics, averaged weights, its precision."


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
        best_at = int(np.argmin(levels.steady))
        end = float(np.median(levels.values[max(len(levels.values) - LASTING, best_at) :]))
        return cls(levels, best_at, float(levels.steady[best_at]), end, start)

    def threshold(self, given_back: float, above: float) -> float:
        values, fall = self.levels.values, self.start - self.best
        if self.best_at >= _FEWEST_FOR_NOISE:
            chance = self.levels.noise_before(self.best_at + 1)
        else:
            chance = noise(values) if len(values) >= 2 * _FEWEST_FOR_NOISE else 0
        # A loss that goes below zero has no natural origin, so only its own fall gives it a size.
        size = self.best if self.best >= 0 else min(-self.best, max(fall, -self.best / 10))
        return self.best + max(given_back * fall, above * size, _OVER_NOISE * chance)

    def lasts_from(self, threshold: float) -> int | None:
        first = final_stretch(self.levels.values > threshold)
        count = len(self.levels.values) - first
        # Two values are enough if they are worse than no training at all.
        is_gross = count == 2 and self.levels.values[first:].min() > max(self.start, self.best + abs(self.best))
        return first if count >= LASTING or is_gross else None

    def has_jumped(self, threshold: float) -> bool:
        """At once, for a tenth of the run or more, and with no sign of the fall that follows a warm restart."""
        values, first = self.levels.values, self.lasts_from(threshold)
        if first is None or len(values) - first < len(values) / 10:
            return False
        before = values[max(first - 1 - len(values) // 50, 0) : first].min(initial=np.inf)
        stays = self.end - self.best > 0.7 * (np.median(values[first : (first + len(values)) // 2]) - self.best)
        return bool(before < (self.best + threshold) / 2 and stays)

    def has_come_back_before(self, first: int, threshold: float) -> bool:
        """From about as high and for about as long, as under a schedule with warm restarts."""
        before = self.levels.values[:first]
        excess = before - np.minimum.accumulate(self.levels.steady[:first])
        excess = excess[: final_stretch(excess > (threshold - self.best) / 4)]  # without this rise's own beginning
        is_as_long = 2 * np.count_nonzero(excess > (threshold - self.best) / 2) >= len(self.levels.values) - first
        return bool(is_as_long and 1.5 * excess.max(initial=0) >= self.end - self.best)

    def in_words(self) -> str:
        name, place = self.levels.curve.name, self.levels.place(self.best_at)
        return f"{name} rises from {self.best:.4g} at {place}, and ends at {self.end:.4g}"


def of_loss(levels: Levels) -> Iterator[Finding]:
    curve, rise = levels.curve, _Rise.of(levels, levels.start)
    threshold = rise.threshold(_GIVEN_BACK, _ABOVE_BEST)
    if rise.best > 0:
        early = float(levels.steady[rise.best_at // 10])
        threshold = min(threshold, max(rise.threshold(0, _MANY_TIMES), early))
    if rise.has_jumped(doubled := rise.threshold(_GIVEN_BACK_TO_WARN, 1)):
        threshold = min(threshold, doubled)
    if (first := rise.lasts_from(threshold)) is not None and not rise.has_come_back_before(first, threshold):
        seen = f"{rise.in_words()}. It started at {curve.values[0]:.4g}."
        yield at(curve, "blow-up", levels.first_above(first, threshold), seen, FIND_IT)
    elif ending := _explosion(rise):
        yield ending
    elif (first := rise.lasts_from(lower := rise.threshold(_GIVEN_BACK_TO_WARN, _ABOVE_BEST))) is not None:
        seen = f"{rise.in_words()}. A schedule or new data could do that too."
        yield at(curve, "blow-up", levels.first_above(first, lower), seen, None, "warning")
    else:
        yield from _spike(levels)


def _explosion(rise: _Rise) -> Finding | None:
    """In the last few values, which no stretch's median shows: a run is often stopped as soon as it diverges."""
    curve = rise.levels.curve
    first = final_stretch(curve.values > max(rise.start, rise.best) + 2 * max(abs(rise.start), rise.start - rise.best))
    count = len(curve) - first
    if not count or not first or curve.values[first:].max() <= curve.values[:first].max():
        return None
    seen = f"{curve.name} jumps from {curve.values[first - 1]:.4g}, and ends at {curve.values[-1]:.4g}."
    if count >= LASTING:
        return at(curve, "blow-up", curve.steps[first], f"{seen} It started at {curve.values[0]:.4g}.", FIND_IT)
    return at(curve, "spike", curve.steps[first], f"{seen} That is too near the end to tell more.", None, "warning")


def _spike(levels: Levels) -> Iterator[Finding]:
    curve, best = levels.curve, np.minimum.accumulate(levels.steady)
    excess = levels.values - best - np.maximum(_GIVEN_BACK * (levels.start - best), np.abs(best) / 2)
    for first in np.flatnonzero(excess > 0).tolist():
        if first >= LASTING and levels.values[first] - best[first] > 2 * _OVER_NOISE * levels.noise_before(first):
            ending = "too near the end to tell whether it recovers" if excess[-1] > 0 else "and recovers"
            seen = f"{curve.name} jumps from {best[first]:.4g} to {levels.values[first:].max():.4g}, {ending}."
            step = levels.first_above(first, levels.values[first] - excess[first])
            yield at(curve, "spike", step, seen, None, "warning")
            return


def of_held_out(levels: Levels, training: Levels | None) -> Iterator[Finding]:
    curve = levels.curve
    # An untrained model's first held-out loss can be anything, as BatchNorm's statistics are not there yet.
    rise = _Rise.of(levels, training.start if training else levels.start)
    if training and curve.unit == training.curve.unit and min(rise.best, training.steady.min()) > 0:
        beside = np.interp(curve.steps[levels.starts], training.curve.steps[training.starts], training.steady)
        threshold = rise.threshold(_GIVEN_BACK, _HELD_OUT_ABOVE)
        if (first := rise.lasts_from(threshold)) is not None:
            lowest = beside[: first + 1].min()
            if beside[first : first + 2].max() > max((1 + _ABOVE_BEST) * lowest, lowest + (threshold - rise.best) / 2):
                return  # it rises with the training loss
            if parting := _parting(levels.values, beside, first, rise.start):
                then, now = (f"{levels.values[x]:.4g} at {levels.place(x)}" for x in parting)
                seen = (
                    f"{curve.name} goes from {then} to {now}, and does not come back. "
                    f"Meanwhile {training.curve.name} goes from {beside[parting[0]]:.4g} to {beside[parting[1]]:.4g}."
                )
                yield at(curve, "held-out", levels.first_above(first, threshold), seen, IN_EVALUATION)
                return
    if (first := rise.lasts_from(lower := rise.threshold(0, _ABOVE_BEST))) is not None:
        why = "That is as in overfitting" if training else "With no training loss of its kind, that may be overfitting"
        yield at(curve, "overfitting", levels.first_above(first, lower), f"{rise.in_words()}. {why}.", None, "warning")


def _parting(held_out: Series, training: Series, first: int, untrained: float) -> tuple[int, int] | None:
    """Two levels between which the held-out loss doubles for good, by far more than the training loss's fall."""
    for until in range(first, len(held_out) - 1):
        stays = min(held_out[until], np.median(held_out[until:]))
        # Overfitting is slow. A slow rise counts only once it is far worse than no training.
        reach = until if stays > 3 * untrained else max(LASTING, len(held_out) // 10)
        for since in range(max(until - reach, 0), until):
            # Against the higher of two, so that one lucky value is no start.
            rose = np.log(stays / held_out[max(since - 1, 0) : since + 1].max()) if held_out[since] > 0 else 0
            if rose > max(np.log(2), _OVER_TRAINING * np.log(training[since] / training[until])):
                return since, until
    return None
