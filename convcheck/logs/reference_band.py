"""Compares a loss with the same loss in reference runs.

The band is the range expected of a healthy run. Its width comes from the spread of the references or, if there is only
one, from that reference's noise. All curves are compared as means over windows of the steps that they share.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from scipy.special import stdtrit

from convcheck.core.findings import Finding, percent
from convcheck.logs.model import Curve, Unreadable
from convcheck.logs.smoothing import estimate_noise, find_final_streak
from convcheck.trace.signals import Series

_WINDOWS, _MIN_SHARED_STEPS = 20, 4
_FINAL_SHARE = 0.15
"""A loss fails if it is outside the band throughout this last share of the run."""
_FAR_OUTSIDE = 2
"""A loss that deviates by this multiple of the band's width gets a warning, even if only in one window."""
_SIGMAS, _FALSE_ALARM_RATE = 4, 0.001
_SEED_LAG = 0.25
"""A run with another seed may reach a given loss sooner or later, by this fraction of the steps taken so far."""
_SEED_SPREAD = 0.02
"""The relative spread of the loss between seeds, even for smooth curves. One reference cannot measure it."""
_NEAR_ZERO = 0.02
"""Differences are relative to the loss plus this fraction of its range, since ratios are unstable near zero loss."""


@dataclass(frozen=True)
class BandedCurve:
    """A curve with the band of its references. Each series has one entry for each window."""

    curve: Curve
    reference_count: int
    first_steps: Series
    middle_steps: Series
    last_step: float
    means: Series
    reference: Series
    low: Series
    high: Series

    @cached_property
    def used(self) -> Series:
        """The signed distance from the references' mean, where ±1 is the edge of the band."""
        room = np.where(self.means > self.reference, self.high - self.reference, self.reference - self.low)
        return np.asarray((self.means - self.reference) / np.maximum(room, 1e-300))

    @property
    def band_used(self) -> float:
        """The share of the band that the farthest window uses. A pass can exceed 1, if only for a short time."""
        return float(min(np.abs(self.used).max(), 1e6))

    @property
    def departure(self) -> int | None:
        """The window from which the curve stays outside the band to the end, if that is long enough to fail."""
        first = find_final_streak(self.used * np.sign(self.used[-1]) > 1)
        return first if len(self.means) - first >= self._windows_to_fail else None

    @property
    def _windows_to_fail(self) -> int:
        return max(round(_FINAL_SHARE * len(self.means)), 2)

    def describe_sensitivity(self) -> str:
        smallest = float((self.high - self.reference)[-self._windows_to_fail :].max())
        share = f" ({percent(smallest / abs(self.reference[-1]))})" if self.reference[-1] else ""
        count = self.reference_count
        basis = f"the spread of {count} references" if count > 1 else "the noise of one reference"
        return f"Given {basis}, a persistent rise of {self.curve.name} by {smallest:.2g}{share} would be detected."

    def check(self) -> list[Finding]:
        if (first := self.departure) is None:
            return [self._warn_of(windows) for windows in self._find_excursions()[-1:]]
        seen = (
            f"{self._describe_start(first, -1)} to the end. It ends at {self.means[-1]:.4g}, where "
            f"{self.low[-1]:.4g} to {self.high[-1]:.4g} is expected."
        )
        remedy = "If only the precision differs, `convcheck check` on the training command can find the cause."
        if self.reference_count == 1:
            remedy += " If the seed differs too, add references with other seeds."
        return [self.curve.failure("curve", self.first_steps[first], seen, remedy)]

    def _find_excursions(self) -> list[list[int]]:
        """Find the streaks of windows outside the band that are long, far outside, or above it at the end."""
        sides = np.trunc(np.clip(self.used, -1, 1))
        streaks = [list(windows) for side, windows in groupby(range(len(sides)), key=sides.__getitem__) if side]
        # Runs with other seeds start from other weights, so being far outside in the first window means nothing.
        return [
            windows
            for windows in streaks
            if len(windows) > self._windows_to_fail
            or (windows[-1] == len(sides) - 1 and sides[-1] > 0)
            or any(window and abs(self.used[window]) > _FAR_OUTSIDE for window in windows)
        ]

    def _warn_of(self, windows: list[int]) -> Finding:
        curve, step = self.curve, self.first_steps[windows[0]]
        worst = max(windows, key=lambda window: abs(self.used[window]))
        start = self._describe_start(windows[0], worst)
        farthest = (
            f"At the farthest point its mean is {self.means[worst]:.4g}, where {self.low[worst]:.4g} to "
            f"{self.high[worst]:.4g} is expected."
        )
        if windows[-1] == len(self.means) - 1:
            remedy = "That is too short to show whether it persists. Train for longer, and compare again."
            return curve.warning("curve", step, f"{start} to the end. {farthest}", remedy)
        back = curve.describe_step(self.first_steps[windows[-1] + 1])
        return curve.warning("curve", step, f"{start}, and returns to it at {back}. {farthest}")

    def _describe_start(self, first: int, worst: int) -> str:
        side, since = "above" if self.used[worst] > 0 else "below", self.curve.describe_step(self.first_steps[first])
        return f"{self.curve.name} is {side} the range expected from the references, from {since}"


def build_band(curve: Curve, references: list[Curve], training: BandedCurve | None = None) -> BandedCurve:
    """Build the band around `references`.

    A held-out loss has no batch noise from which to estimate a width, so the width of `training`'s band is added.
    """
    steps = _find_shared_steps([curve, *references])
    values, *others = (np.interp(steps, x.steps, x.values) for x in (curve, *references))
    distinct = np.unique(others, axis=0)  # a reference that repeats another bit for bit adds nothing
    count = min(len(steps), _WINDOWS)
    starts = np.arange(count) * len(steps) // count
    sizes = np.diff(starts, append=len(steps))
    means, reference_means, middles = (np.add.reduceat(x, starts, axis=-1) / sizes for x in (values, distinct, steps))
    centre = reference_means.mean(axis=0)

    # All terms of the width are relative to the size of the loss.
    size = _size_of(centre)
    reach = max(len(steps) // count, 10)
    local_noise = [[estimate_noise(x[max(at - reach, 0) : at + 2 * reach]) for at in starts] for x in distinct]
    noise = np.mean(local_noise, axis=0) / size
    error_of_means = _SIGMAS * noise * np.sqrt((1 + 1 / len(distinct)) / sizes)
    elapsed = middles - steps[0]
    # The interpolation starts at the very first value. Otherwise the first window, which falls fastest, has no lag.
    earlier = np.interp(elapsed * (1 - _SEED_LAG), [0, *elapsed], [distinct[:, 0].mean(), *centre])
    lag = np.abs(earlier - centre) / size
    width = np.sqrt(error_of_means**2 + noise**2 + lag**2 + _SEED_SPREAD**2)
    if training:
        training_width = (training.high - training.reference) / _size_of(training.reference)
        width = np.hypot(width, np.interp(steps[starts], training.first_steps, np.log1p(training_width)))
    if len(distinct) > 1:
        variance = reference_means.var(axis=0, ddof=1) / size**2
        variance = np.convolve(np.pad(variance, 2, "edge"), np.ones(5) / 5, "valid")
        spread = np.sqrt(variance * (1 + 1 / len(distinct)))
        # A few references may agree by chance. Student's t widens the band for that, up to the single-reference width.
        cautious = np.minimum(stdtrit(len(distinct) - 1, 1 - _FALSE_ALARM_RATE) * spread, width)
        width = np.max([_SIGMAS * spread, cautious, error_of_means], axis=0)
    low, high = centre - size * width / (1 + width), centre + size * width
    return BandedCurve(curve, len(distinct), steps[starts], middles, float(steps[-1]), means, centre, low, high)


def _size_of(loss: Series) -> Series:
    return np.asarray(np.abs(loss) + _NEAR_ZERO * np.ptp(loss) + 1e-300)


def _find_shared_steps(curves: list[Curve]) -> Series:
    """Return the steps of the sparsest curve, within the range that all curves cover."""
    judged = curves[0]
    if other := next((x.unit for x in curves if x.unit != judged.unit), None):
        raise Unreadable(
            f"{judged.name} is logged by {judged.unit} in this run, and by {other} in a reference. "
            "Name a common column with --step."
        )
    if all(map(len, curves)):
        first, last = max(x.steps[0] for x in curves), min(x.steps[-1] for x in curves)
        steps: Series = min((x.steps[(x.steps >= first) & (x.steps <= last)] for x in curves), key=len)
        if len(steps) >= _MIN_SHARED_STEPS:
            return steps
    raise Unreadable(f"{judged.name} has fewer than {_MIN_SHARED_STEPS} values in the range that the references cover.")
