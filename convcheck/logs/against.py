"""Holds a curve to references: to their spread, or to the noise of a single one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from scipy.special import stdtrit

from convcheck.core.findings import Finding, percent
from convcheck.logs.model import Curve, Unreadable
from convcheck.logs.saying import at
from convcheck.logs.shape import final_stretch, noise
from convcheck.trace.signals import Series

_WINDOWS, _FEWEST_POINTS = 20, 4
_LASTING = 0.15
"""The share of the run, at its end, through which a departure must last."""
_FAR = 2
"""A departure by this share of the band is a warning, however brief it is."""
_SIGMAS, _CHANCE = 4, 0.001
_LAG = 0.25
"""Runs of other seeds reach a level so much sooner or later."""
_SEEDS = 0.02
"""They also end so far apart, however smooth their curves are. One reference cannot show that."""
_NEAR_ZERO = 0.02
"""Differences are relative to the loss plus this share of its fall, since near zero any two runs differ manifold."""


@dataclass(frozen=True)
class Banded:
    """Means over windows of the steps that all the logs cover."""

    curve: Curve
    references: int
    steps: Series
    """The first of each window."""
    middles: Series
    last: float
    ours: Series
    theirs: Series
    low: Series
    high: Series

    @cached_property
    def used(self) -> Series:
        """Signed, as a share of the band."""
        room = np.where(self.ours > self.theirs, self.high - self.theirs, self.theirs - self.low)
        return np.asarray((self.ours - self.theirs) / np.maximum(room, 1e-300))

    @property
    def _lasting(self) -> int:
        return max(round(_LASTING * len(self.steps)), 2)

    @property
    def band_used(self) -> float:
        """By the farthest window, as the plot shows it. Only a departure that lasts is a failure."""
        return float(min(np.abs(self.used).max(), 1e6))

    @property
    def departs(self) -> int | None:
        """The window from which it is out of its band to the end, if that is long enough to fail."""
        first = final_stretch(self.used * np.sign(self.used[-1]) > 1)
        return first if len(self.steps) - first >= self._lasting else None

    @property
    def sensitivity(self) -> str:
        least = float((self.high - self.theirs)[-self._lasting :].max())
        share = f" ({percent(least / abs(self.theirs[-1]))})" if self.theirs[-1] else ""
        by = f"the spread of {self.references} references" if self.references > 1 else "the noise of one reference"
        return f"By {by}, a lasting rise of {self.curve.name} by {least:.2g}{share} would have shown."

    def findings(self) -> list[Finding]:
        curve = self.curve
        if (first := self.departs) is not None:
            side = "above" if self.used[-1] > 0 else "below"
            seen = (
                f"{curve.name} is {side} its band from {curve.place(self.steps[first])} to the end. It ends at "
                f"{self.ours[-1]:.4g}, against {self.low[-1]:.4g} to {self.high[-1]:.4g}."
            )
            remedy = "If only the precision differs, `convcheck check` on the training command can find the cause."
            if self.references == 1:
                remedy += " If the seed differs too, add references of other seeds."
            return [at(curve, "curve", self.steps[first], seen, remedy)]
        return [self._warning(windows) for windows in self._excursions()[-1:]]

    def _excursions(self) -> list[list[int]]:
        """The stretches of windows outside the band that deserve a warning: long, far out, or above it at the end."""
        sides = np.trunc(np.clip(self.used, -1, 1))
        stretches = [list(windows) for side, windows in groupby(range(len(sides)), key=sides.__getitem__) if side]
        # Runs of other seeds start from other weights, so the first window alone says nothing.
        return [
            windows
            for windows in stretches
            if len(windows) > self._lasting
            or (windows[-1] == len(sides) - 1 and sides[-1] > 0)
            or any(at and abs(self.used[at]) > _FAR for at in windows)
        ]

    def _warning(self, windows: list[int]) -> Finding:
        curve, start = self.curve, self.steps[windows[0]]
        worst = max(windows, key=lambda at: abs(self.used[at]))
        out = f"{curve.name} is {'above' if self.used[worst] > 0 else 'below'} its band from {curve.place(start)}"
        farthest = (
            f"At its farthest, its mean is {self.ours[worst]:.4g}, against {self.low[worst]:.4g} to "
            f"{self.high[worst]:.4g}."
        )
        if windows[-1] == len(self.steps) - 1:
            remedy = "That is too short to tell whether it lasts. Train for longer, and compare again."
            return at(curve, "curve", start, f"{out} to the end. {farthest}", remedy, "warning")
        back = curve.place(self.steps[windows[-1] + 1])
        return at(curve, "curve", start, f"{out}, and comes back at {back}. {farthest}", None, "warning")


def banded(curve: Curve, references: list[Curve], least: Banded | None = None) -> Banded:
    """`least` is the training loss's band, for a held-out loss: that has no batch noise to be measured by."""
    steps = _shared_steps([curve, *references])
    ours, *others = (np.interp(steps, x.steps, x.values) for x in (curve, *references))
    theirs = np.unique(others, axis=0)  # a run that repeats bit for bit adds nothing
    count = min(len(steps), _WINDOWS)
    starts = np.arange(count) * len(steps) // count
    sizes = np.diff(starts, append=len(steps))
    our_means, means = (np.add.reduceat(x, starts, axis=-1) / sizes for x in (ours, theirs))
    centre = means.mean(axis=0)
    size = np.abs(centre) + _NEAR_ZERO * np.ptp(centre) + 1e-300

    # Each of these is relative to `size`.
    reach = max(len(steps) // count, 10)
    jitter = np.mean([[noise(x[max(at - reach, 0) : at + 2 * reach]) for at in starts] for x in theirs], axis=0) / size
    of_means = _SIGMAS * jitter * np.sqrt((1 + 1 / len(theirs)) / sizes)
    middles = np.add.reduceat(steps, starts) / sizes
    elapsed = middles - steps[0]
    # From the very first value on, or the first window, where a loss falls fastest, would allow for no lag.
    earlier = np.interp(elapsed * (1 - _LAG), [0, *elapsed], [theirs[:, 0].mean(), *centre])
    lag = np.abs(earlier - centre) / size
    width = np.sqrt(of_means**2 + jitter**2 + lag**2 + _SEEDS**2)
    if least:
        width = np.hypot(width, np.interp(steps[starts], least.steps, np.log1p(_relative(least))))
    if len(theirs) > 1:
        variance = np.convolve(np.pad(means.var(axis=0, ddof=1) / size**2, 2, "edge"), np.ones(5) / 5, "valid")
        spread = np.sqrt(variance * (1 + 1 / len(theirs)))
        # A few references may lie close by chance. Student's t allows for that, up to the width that one would give.
        cautious = np.minimum(stdtrit(len(theirs) - 1, 1 - _CHANCE) * spread, width)
        width = np.max([_SIGMAS * spread, cautious, of_means], axis=0)
    low, high = centre - size * width / (1 + width), centre + size * width
    return Banded(curve, len(theirs), steps[starts], middles, float(steps[-1]), our_means, centre, low, high)


def _relative(band: Banded) -> Series:
    return np.asarray((band.high - band.theirs) / (np.abs(band.theirs) + _NEAR_ZERO * np.ptp(band.theirs) + 1e-300))


def _shared_steps(curves: list[Curve]) -> Series:
    """Those of the log that has the fewest, within what all of them cover."""
    ours = curves[0]
    if other := next((x.unit for x in curves if x.unit != ours.unit), None):
        raise Unreadable(
            f"{ours.name} is counted by {ours.unit}, and a reference's by {other}. Choose one with --step."
        )
    if all(map(len, curves)):
        first, last = max(x.steps[0] for x in curves), min(x.steps[-1] for x in curves)
        steps: Series = min((x.steps[(x.steps >= first) & (x.steps <= last)] for x in curves), key=len)
        if len(steps) >= _FEWEST_POINTS:
            return steps
    raise Unreadable(f"{ours.name} has fewer than {_FEWEST_POINTS} values where the references have theirs.")
