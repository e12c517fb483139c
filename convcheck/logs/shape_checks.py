"""The checks that need no reference: a collapsing loss scale, a loss that rises or is stuck, and what restarts hide.

docs/reference/logs.md lists the rules. A "segment" is a part of a smoothed curve (see smoothing.py).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convcheck.core.findings import Finding, percent, scale_text
from convcheck.logs.column_names import are_one_quantity, may_rise, should_rise
from convcheck.logs.model import Curve, Log, as_warning
from convcheck.logs.non_finite import MAX_SKIPPED_STEPS, MIN_VALUES, RUN_CHECK, check_finite
from convcheck.logs.smoothing import Smoothed, estimate_noise, find_final_streak
from convcheck.trace.signals import Series

_PERSISTENT = 3
"""A change that holds for this many segments, up to the end of the run, is not a spike."""
_EXPLODED = 100
"""No healthy loss ends at this multiple of its first value."""
_IMPROVED = 0.1
"""The share by which a held-out loss must fall to count as still improving."""
_LARGE_SHARE = 0.25
_ROUNDED_ZERO = 1e-6
_CHECK_EVALUATION = "Check what only evaluation uses: BatchNorm's running statistics, averaged weights, its precision."


def check_shape(log: Log) -> list[Finding]:
    findings = check_finite(log)
    has_died = any(finding.severity == "failure" for finding in findings)
    if log.scale:
        findings += _check_scale_collapse(log.scale.finite())
    parts = [log, *log.peers]
    # Among several losses, one that never changes is a term that is switched off.
    for part in [x for x in parts if not x.loss or np.ptp(x.loss.values) != 0] or parts:
        found = [_excuse_one_held_out(x, part, parts) for x in _check_losses(part)]
        findings += [_excuse_rise(x, part.losses[0].finite(), bool(log.peers)) for x in found]
    if has_died:  # the zeros that the Trainer logs in place of NaN are no finding of their own
        findings = [finding for finding in findings if finding.cause != "collapse"]
    return findings + _check_restarts(log)


def _check_losses(log: Log) -> list[Finding]:
    findings: list[Finding] = []
    loss, held_out = _smooth_if_loss(log.loss), _smooth_if_loss(log.held_out)
    if held_out:
        same_quantity = loss and are_one_quantity([loss.curve.name, held_out.curve.name])
        findings += _check_held_out_rise(held_out, loss if same_quantity or log.held_out_is_named else None)
    if held_out and loss:
        findings += _check_frozen_held_out(held_out.curve, loss.curve)
    if loss:
        stuck = list(_check_collapse(loss.curve, log.gradient)) or _check_final_zeros(loss.curve, log.gradient)
        rises = [_excuse_harmless_rise(x, held_out) for x in _check_blow_up(loss)]
        findings += [*rises, *stuck] or _check_progress(loss.curve)
    return findings


def _excuse_rise(finding: Finding, curve: Curve, has_peers: bool) -> Finding:
    """Only warn of a rise in a loss that is traded against another or starts at 0, unless it explodes."""
    if finding.cause not in ("blow-up", "held-out") or not len(curve) or _has_exploded(curve):
        return finding
    if has_peers and may_rise(curve.name):
        return as_warning(finding, "By its name, this loss can rise in a healthy run while another falls.")
    if abs(curve.values[0]) < _ROUNDED_ZERO:
        return as_warning(finding, "A loss that starts at 0, as GRPO's does, can rise in a healthy run.")
    return finding


def _excuse_harmless_rise(finding: Finding, held_out: Smoothed | None) -> Finding:
    """Only warn of a training loss that rises without harm to the held-out loss, as when a term is ramped up."""
    if finding.severity != "failure" or not held_out or held_out.curve.unit != finding.unit:
        return finding
    is_before = held_out.curve.steps < (finding.step or 0)
    before, later = held_out.curve.values[is_before], held_out.curve.values[~is_before]
    # Averaged weights hide a blow-up for a while, and a best loss so far hides it for good.
    if not len(before) or len(later) < max(len(before), _PERSISTENT) or _find_plateau(held_out.curve, 0) is not None:
        return finding
    if np.median(later[-_PERSISTENT:]) > before.min() + _ABOVE_BEST * abs(before.min()):
        return finding
    return as_warning(finding, f"{held_out.curve.name} does not rise with it, so this may be by design.")


def _excuse_one_held_out(finding: Finding, part: Log, parts: list[Log]) -> Finding:
    """Only warn of one held-out loss among several while another improves. A broken evaluation would spoil them all."""
    if finding.cause != "held-out" or not part.held_out or _has_exploded(part.held_out.finite()):
        return finding
    for other in filter(None, (_smooth_if_loss(x.held_out) for x in parts if x is not part)):
        before = other.rolling[other.curve.steps[other.starts] < finding.step]
        if len(before) and np.median(other.medians[-_PERSISTENT:]) < (1 - _IMPROVED) * before.min():
            return as_warning(finding, f"{other.curve.name} goes on improving meanwhile.")
    return finding


def _has_exploded(curve: Curve) -> bool:
    return bool(curve.values[-1] > _EXPLODED * max(abs(curve.values[0]), 1))


def _check_restarts(log: Log) -> list[Finding]:
    """Warn if the values that restarts replaced show a failure, or are a large part of the log."""
    # Attempts share their first steps, and so can show the same failure.
    earlier: dict[str | None, Finding] = {}
    for attempt in (attempt for part in (log, *log.peers) if part.loss for attempt in part.loss.attempts):
        failures = [x for x in _check_losses(Log(log.name, attempt)) if x.severity == "failure"]
        remark = f"That was in an earlier attempt, which ended at {attempt.describe_step(attempt.steps[-1])}."
        earlier |= {x.seen: as_warning(x, remark) for x in failures}
    findings = list(earlier.values())
    curve = log.losses[0]
    if curve.replaced >= _LARGE_SHARE * (total := curve.replaced + len(curve)):
        seen = f"Restarts replaced {curve.replaced:,} of the {total:,} values of {curve.name}."
        remedy = "If these are separate runs or stages of training, put each in a log of its own."
        findings.append(curve.warning("inconclusive", max(x.steps[-1] for x in curve.attempts), seen, remedy))
    return findings


def _smooth_if_loss(curve: Curve | None) -> Smoothed | None:
    """Return None for a curve whose shape is not judged: a metric that should rise, or one with too few values."""
    if not curve or should_rise(curve.name) or len(curve.finite()) < MIN_VALUES:
        return None
    return Smoothed.of(curve.finite())


# The loss scale

_COLLAPSED_SCALE, _SCALE_FALL = 4, 2**8
"""A loss scale has collapsed if it ends at `_COLLAPSED_SCALE` or lower, and its peak was `_SCALE_FALL` times higher."""


def _check_scale_collapse(curve: Curve) -> Iterator[Finding]:
    if not len(curve):
        return
    last = curve.values[-1]
    if 0 < last <= _COLLAPSED_SCALE and curve.values.max() >= _SCALE_FALL * last:
        # A healthy scale moves up and down by a few doublings, so the collapse begins at a quarter of the usual one.
        usual = max(float(np.median(curve.values[curve.values > _COLLAPSED_SCALE])), 8 * last)
        first = min(find_final_streak(curve.values < usual / 4), len(curve) - 1)
        before = max(first - 1, 0)
        seen = (
            f"{curve.name} falls from {scale_text(curve.values[before])} at "
            f"{curve.describe_step(curve.steps[before])} to {scale_text(last)} at the end."
        )
        remedy = f"The gradients overflow at any useful loss scale. {RUN_CHECK}"
        yield curve.failure("scale-collapse", curve.steps[first], seen, remedy)


# A loss that rises

_UNDONE_TO_FAIL, _UNDONE_TO_WARN = 1 / 3, 0.1
"""The fraction of the loss's earlier decrease that a rise must reverse, for a failure and for a warning."""
_ABOVE_BEST, _HELD_OUT_ABOVE_BEST = 0.25, 0.5
"""A rise must also end this far above the best loss, as a share of it."""
_OVER_NOISE = 5
"""A rise must also be this many times the noise."""
_TIMES_BEST = 10
"""A rise by this multiple of the best loss can also fail. After a fall by orders of magnitude, it reverses little."""
_OVERFITTING_EXPONENT = 3
"""In overfitting, the training loss falls by at least the cube root of the factor by which the held-out loss rises."""
_MIN_SEGMENTS_FOR_NOISE = 8


@dataclass(frozen=True)
class _Rise:
    """How far a loss ends above its best level."""

    loss: Smoothed
    best_segment: int
    best: float
    final: float
    initial: float

    @classmethod
    def of(cls, loss: Smoothed, initial: float) -> _Rise:
        best = int(np.argmin(loss.rolling))
        final = float(np.median(loss.medians[max(len(loss.medians) - _PERSISTENT, best) :]))
        return cls(loss, best, float(loss.rolling[best]), final, initial)

    def threshold(self, undone: float, above_best: float) -> float:
        """Return the level that reverses `undone` of the fall, is `above_best` above the best, and exceeds noise."""
        medians, fall = self.loss.medians, self.initial - self.best
        if self.best_segment >= _MIN_SEGMENTS_FOR_NOISE:
            noise = self.loss.noise_before(self.best_segment + 1)
        else:
            noise = estimate_noise(medians) if len(medians) >= 2 * _MIN_SEGMENTS_FOR_NOISE else 0
        # A loss that goes below zero has no natural scale, so the size of its fall is used as one.
        size = self.best if self.best >= 0 else min(-self.best, max(fall, -self.best / 10))
        return self.best + max(undone * fall, above_best * size, _OVER_NOISE * noise)

    def find_persistent_excess(self, threshold: float) -> int | None:
        """Find the segment from which the loss stays above `threshold` to the end, if that is long enough to count."""
        first = find_final_streak(self.loss.medians > threshold)
        count = len(self.loss.medians) - first
        # Two segments are enough if the loss in both is above the initial loss, and at least double the best.
        is_worse_than_untrained = count == 2 and self.loss.medians[first:].min() > max(
            self.initial, self.best + abs(self.best)
        )
        return first if count >= _PERSISTENT or is_worse_than_untrained else None

    def jumps_and_stays(self, threshold: float) -> bool:
        """Test for a sudden jump that lasts a tenth of the run, without the fall that follows a warm restart."""
        medians, first = self.loss.medians, self.find_persistent_excess(threshold)
        if first is None or len(medians) - first < len(medians) / 10:
            return False
        before = medians[max(first - 1 - len(medians) // 50, 0) : first].min(initial=np.inf)
        stays = self.final - self.best > 0.7 * (np.median(medians[first : (first + len(medians)) // 2]) - self.best)
        return bool(before < (self.best + threshold) / 2 and stays)

    def has_recovered_before(self, first: int, threshold: float) -> bool:
        """Test whether the loss recovered from a rise about as high and as long, as it does with warm restarts."""
        excess = self.loss.medians[:first] - np.minimum.accumulate(self.loss.rolling[:first])
        excess = excess[: find_final_streak(excess > (threshold - self.best) / 4)]  # without the start of this rise
        is_as_long = 2 * np.count_nonzero(excess > (threshold - self.best) / 2) >= len(self.loss.medians) - first
        return bool(is_as_long and 1.5 * excess.max(initial=0) >= self.final - self.best)

    def describe(self) -> str:
        name, when = self.loss.curve.name, self.loss.describe_segment(self.best_segment)
        return f"{name} rises from {self.best:.4g} at {when} to {self.final:.4g} at the end"


def _check_blow_up(loss: Smoothed) -> Iterator[Finding]:
    curve, rise = loss.curve, _Rise.of(loss, loss.initial)
    to_fail, to_warn = rise.threshold(_UNDONE_TO_FAIL, _ABOVE_BEST), rise.threshold(_UNDONE_TO_WARN, _ABOVE_BEST)
    if rise.best > 0:
        early = float(loss.rolling[rise.best_segment // 10])
        to_fail = min(to_fail, max(rise.threshold(0, _TIMES_BEST), early))
    if rise.jumps_and_stays(doubled := rise.threshold(_UNDONE_TO_WARN, 1)):
        to_fail = min(to_fail, doubled)
    if len(loss.medians) < 2 * _MIN_SEGMENTS_FOR_NOISE:
        # In so few values a real jump inflates the estimate of the noise, so a doubling counts in any case.
        to_fail = max(to_fail, rise.best + min(_OVER_NOISE * estimate_noise(loss.medians), abs(rise.best)))
    first = rise.find_persistent_excess(to_fail)
    if first is not None and not rise.has_recovered_before(first, to_fail):
        seen = f"{rise.describe()}. It started at {curve.values[0]:.4g}."
        yield curve.failure("blow-up", loss.find_crossing(first, to_fail), seen, RUN_CHECK)
    elif explosion := _find_final_explosion(rise):
        yield explosion
    elif (first := rise.find_persistent_excess(to_warn)) is not None:
        seen = f"{rise.describe()}. A learning-rate schedule or new data could also cause that."
        yield curve.warning("blow-up", loss.find_crossing(first, to_warn), seen)
    else:
        yield from _check_spike(loss)


def _find_final_explosion(rise: _Rise) -> Finding | None:
    """Check the last raw values, which medians would hide, because a run is often stopped as soon as it diverges."""
    curve = rise.loss.curve
    threshold = max(rise.initial, rise.best) + 2 * max(abs(rise.initial), rise.initial - rise.best)
    first = find_final_streak(curve.values > threshold)
    count = len(curve) - first
    if not count or not first or curve.values[first:].max() <= curve.values[:first].max():
        return None
    step = curve.steps[first]
    seen = f"{curve.name} jumps from {curve.values[first - 1]:.4g}, and ends at {curve.values[-1]:.4g}."
    if count >= _PERSISTENT:
        return curve.failure("blow-up", step, f"{seen} It started at {curve.values[0]:.4g}.", RUN_CHECK)
    return curve.warning("spike", step, f"{seen} The log ends too soon to show whether it recovers.")


def _check_spike(loss: Smoothed) -> Iterator[Finding]:
    curve, best = loss.curve, np.minimum.accumulate(loss.rolling)
    excess = loss.medians - best - np.maximum(_UNDONE_TO_FAIL * (loss.initial - best), np.abs(best) / 2)
    last = find_final_streak(excess > 0)
    # A spike that has not ended matters more than an earlier one that has.
    for first in [*range(last, len(excess)), *np.flatnonzero(excess[:last] > 0).tolist()]:
        if first >= _PERSISTENT and loss.medians[first] - best[first] > 2 * _OVER_NOISE * loss.noise_before(first):
            peak = (loss.medians[first:] if first >= last else loss.medians[first:last]).max()
            ending = ". The log ends too soon to show whether it recovers" if first >= last else ", and recovers"
            seen = f"{curve.name} jumps from {best[first]:.4g} to {peak:.4g}{ending}."
            yield curve.warning("spike", loss.find_crossing(first, loss.medians[first] - excess[first]), seen)
            return


def _check_held_out_rise(held_out: Smoothed, training: Smoothed | None) -> Iterator[Finding]:
    """Fail a rise that overfitting cannot explain, and warn of any other. `training` is the matching training loss."""
    curve = held_out.curve
    # An untrained model's first held-out loss can be anything, because BatchNorm has no statistics yet.
    rise = _Rise.of(held_out, training.initial if training else held_out.initial)
    if training and curve.unit == training.curve.unit and min(rise.best, training.rolling.min()) > 0:
        aligned = np.interp(curve.steps[held_out.starts], training.curve.steps[training.starts], training.rolling)
        to_fail = rise.threshold(_UNDONE_TO_FAIL, _HELD_OUT_ABOVE_BEST)
        if (first := rise.find_persistent_excess(to_fail)) is not None:
            lowest = aligned[: first + 1].min()
            if aligned[first : first + 2].max() > max((1 + _ABOVE_BEST) * lowest, lowest + (to_fail - rise.best) / 2):
                return  # the training loss rises too, and is reported instead
            if segments := _find_held_out_divergence(held_out.medians, aligned, first, rise.initial):
                before, after = (f"{held_out.medians[x]:.4g} at {held_out.describe_segment(x)}" for x in segments)
                seen = (
                    f"{curve.name} goes from {before} to {after}, and does not recover. Meanwhile "
                    f"{training.curve.name} goes from {aligned[segments[0]]:.4g} to {aligned[segments[1]]:.4g}."
                )
                yield curve.failure("held-out", held_out.find_crossing(first, to_fail), seen, _CHECK_EVALUATION)
                return
    to_warn = rise.threshold(0, _ABOVE_BEST)
    if (first := rise.find_persistent_excess(to_warn)) is not None:
        why = "That looks like overfitting"
        if not training:
            why = "That may be overfitting; the log has no matching training loss to compare it with"
        yield curve.warning("overfitting", held_out.find_crossing(first, to_warn), f"{rise.describe()}. {why}.")


def _find_held_out_divergence(held_out: Series, training: Series, first: int, initial: float) -> tuple[int, int] | None:
    """Find two segments between which the held-out loss doubles permanently, by more than overfitting explains."""
    for end in range(first, len(held_out) - 1):
        stays_at = min(held_out[end], np.median(held_out[end:]))
        # Overfitting is slow, so a slow rise counts only once it is far above the untrained model's loss.
        longest = end if stays_at > 3 * initial else max(_PERSISTENT, len(held_out) // 10)
        for start in range(max(end - longest, 0), end):
            # The rise is measured from the higher of two segments, so that one lucky value is not its start.
            rise = np.log(stays_at / held_out[max(start - 1, 0) : start + 1].max()) if held_out[start] > 0 else 0
            if rise > max(np.log(2), _OVERFITTING_EXPONENT * np.log(training[start] / training[end])):
                return start, end
    return None


# A loss that is stuck

_PLATEAU_TOLERANCE, _MIN_PLATEAU_VALUES = 1e-3, 5


def _check_collapse(curve: Curve, gradient: Curve | None) -> Iterator[Finding]:
    """Flag a training loss that ends on a plateau which it rose to, jumped to or started at."""
    values, level = curve.values, curve.values[-1]
    if (first := _find_plateau(curve, _PLATEAU_TOLERANCE)) is None:
        return
    best = Smoothed.of(curve.select(slice(first))).rolling.min() if first else level
    is_worse = level - best > max(0.05 * abs(level), 0.01 * (values[0] - best))
    is_broken = is_worse or _is_sudden(values, first)
    if not is_broken and not _never_fell(values, first):
        return
    *_, earlier, later = np.array_split(values[first:], 3)
    still_falls = not is_broken and np.median(earlier) - np.median(later) > 5 * estimate_noise(values[first:])
    # In reinforcement learning, a policy loss can be zero by construction while the model still trains.
    has_gradients = level == 0 and _has_gradients(gradient, curve.steps[first])
    finding = curve.warning if still_falls or has_gradients else curve.failure
    yield finding("collapse", curve.steps[first], _describe_plateau(curve, first), RUN_CHECK)


def _check_final_zeros(curve: Curve, gradient: Curve | None) -> list[Finding]:
    """Flag a drop to exactly 0 that is too short for a plateau. In a sparse log, that is all that a dead run leaves."""
    first = find_final_streak(curve.values == 0)
    before = np.abs(curve.values[:first])
    if first == len(curve) or _has_gradients(gradient, curve.steps[first]):
        return []
    if first and (before.min() == 0 or before[-3:].min() < max(0.01, 0.002 * before[0])):
        return []  # it was converging to 0
    is_sparse = first > 0 and curve.unit == "step" and curve.steps[-1] - curve.steps[first - 1] >= MAX_SKIPPED_STEPS
    finding = curve.failure if is_sparse or len(curve) - first >= 2 else curve.warning
    seen = f"{_describe_plateau(curve, first)} Hugging Face's Trainer, for one, logs a NaN loss as 0."
    return [finding("collapse", curve.steps[first], seen, RUN_CHECK)]


def _has_gradients(gradient: Curve | None, since: float) -> bool:
    norms = gradient.values[gradient.steps >= since] if gradient else np.array([])
    return bool(2 * np.count_nonzero((norms > 0) & np.isfinite(norms)) > len(norms))


def _check_frozen_held_out(held_out: Curve, training: Curve) -> Iterator[Finding]:
    first = _find_plateau(held_out, 0)
    if first is not None and (first == 0 or _is_sudden(held_out.values, first)):
        meanwhile = training.values[training.steps >= held_out.steps[first]]
        if len(meanwhile) and np.ptp(meanwhile) > 0.05 * np.abs(meanwhile).max():
            seen = f"{_describe_plateau(held_out, first)} Meanwhile {training.name} keeps changing."
            yield held_out.failure("held-out", held_out.steps[first], seen, _CHECK_EVALUATION)


def _check_progress(curve: Curve) -> Iterator[Finding]:
    """Only warn of a loss that does not fall, because the log may begin after the run had converged."""
    tenth = len(curve) // 10
    if tenth >= 2:
        first, last = float(np.mean(curve.values[:tenth])), float(np.mean(curve.values[-tenth:]))
        if first - last <= 2 * estimate_noise(curve.values) / np.sqrt(tenth):
            means = f"its mean is {first:.4g} over the first tenth of the run, and {last:.4g} over the last"
            yield curve.warning("no-progress", curve.steps[0], f"{curve.name} does not fall: {means}.")


def _find_plateau(curve: Curve, tolerance: float) -> int | None:
    """Find the index from which the curve stays within `tolerance` of its final level, if that lasts long enough."""
    values = curve.values
    level = float(np.median(values[-_MIN_PLATEAU_VALUES:]))
    first = find_final_streak(np.abs(values - level) <= tolerance * abs(level))
    # Some programs repeat a value until they compute the next, so short plateaus may be normal in this log.
    repeats = np.diff(np.flatnonzero(np.diff(values[: first + 1]) != 0), prepend=-1)
    usual = np.median(repeats) if len(repeats) else 1
    return first if len(values) - first >= max(_MIN_PLATEAU_VALUES, len(values) // 100, 3 * usual) else None


def _is_sudden(values: Series, first: int) -> bool:
    """Test whether the plateau begins abruptly. A loss that converges reaches its constant slowly."""
    before, initial, level = values[max(first - 20, 0) : first], abs(np.median(values[:3])), values[-1]
    # Noise in the last printed digit can pause by chance.
    digit = next((10.0**-places for places in range(9) if np.array_equal(before, before.round(places))), 0)
    floor = max(0.005 * abs(level) + 0.001 * initial, 3 * digit)
    is_noisy = np.any(np.diff(before) > 0) and estimate_noise(before) > floor  # a steep fall is no noise
    noise_stops = is_noisy and np.ptp(values[first:]) == 0
    return len(before) >= 3 and bool(noise_stops or np.abs(before[-3:] - level).min() > 0.02 * initial)


def _never_fell(values: Series, first: int) -> bool:
    initial = np.median(values[:3])
    return bool(first <= len(values) // 10 and len(values) >= 10 and initial - values[-1] <= 0.05 * abs(initial))


def _describe_plateau(curve: Curve, first: int) -> str:
    near = "at" if np.ptp(curve.values[first:]) == 0 else f"within {percent(_PLATEAU_TOLERANCE)} of"
    since = curve.describe_step(curve.steps[first])
    return f"{curve.name} stays {near} {curve.values[-1]:.4g} from {since} to the end."
