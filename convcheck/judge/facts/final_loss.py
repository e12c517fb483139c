"""Whether runs in a low-precision format end with a clearly higher loss than runs in fp32.

Bands are centred on twins, which have the format's rounding, so they cannot show what that rounding itself costs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convcheck.baseline import learning
from convcheck.baseline.bands import bands_of
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.signals import LOSS, Series, Signal, signals_of

_CLEARLY_WORSE = 0.1
"""A share of fp32's final loss, or of its fall if it can be negative. A larger `max_loss_gap` replaces it."""
_FEWEST_FINAL_STEPS = 3
_CONSISTENT = 3 / 4
"""Of the final steps. One spike must not carry the mean."""
_CONVERGED = 1e-4
"""Of its first value. A loss that has fallen so far has converged, however much lower fp32's is."""


@dataclass(frozen=True)
class Ending:
    """The last quarter of one loss curve, where the case is clearly above the reference."""

    signal: Signal
    at: list[int]
    """The indices of those steps."""
    case: Series
    reference: Series
    margin: float
    """The least difference that counts."""

    def level(self, loss: Series) -> float:
        return float(loss[self.at].mean())

    @property
    def has_converged(self) -> bool:
        first = self.reference[np.isfinite(self.reference)][0]
        return bool(self.reference[self.at].min() >= 0 and self.level(self.case) < _CONVERGED * first)

    def separates(self, rounded: list[Series], exact: list[Series]) -> bool:
        """Whether the case and all `rounded` runs end above the reference and all `exact` ones."""
        rounded, exact = [self.case, *rounded], [self.reference, *exact]
        gap = np.min([self.level(x) for x in rounded]) - np.max([self.level(x) for x in exact])
        above = np.min(rounded, 0)[self.at] > np.max(exact, 0)[self.at]
        return bool(gap > self.margin and above.mean() >= _CONSISTENT)


def worse_endings(evidence: Evidence) -> Iterator[Ending]:
    """The losses that end clearly above fp32's, and whose twins do so on average. Chaos alone can still do that."""
    if evidence.precision == "fp32" or evidence.meant_to_differ or not evidence.must_learn:
        return
    stored, share = evidence.baseline.signals, max(_CLEARLY_WORSE, evidence.max_loss_gap)
    for name, band in bands_of(evidence.baseline, evidence.precision).items():
        case, reference = evidence.signals.get(name), (evidence.replay or stored).get(name)
        if name.family != LOSS or case is None or reference is None:
            continue
        known = np.flatnonzero(np.isfinite(case + reference + stored[name])).tolist()
        at = known[-max(len(known) // 4, _FEWEST_FINAL_STEPS) :]
        if len(known) < 2 * _FEWEST_FINAL_STEPS or not (size := _size(reference, at)):
            continue
        ending = Ending(name, at, case, reference, share * size)
        # The band's centre is a mean that includes the reference, and is stored to two digits.
        twins_excess = ending.level(band.at(0)) - ending.level(stored[name])
        if twins_excess > share / 2 * _size(stored[name], at) and ending.separates([], []):
            yield ending


def _size(loss: Series, at: list[int]) -> float:
    """What a difference is a share of. Zero for a signed loss that does not fall, such as a policy's or a critic's."""
    if np.nanmin(loss) >= 0:
        return float(loss[at].mean())
    fall = learning.fall(loss)
    return fall.first - fall.last if fall and fall.is_clear else 0.0


def losses_of(evidence: Evidence, purpose: Purpose, name: Signal) -> list[Series]:
    """Of the reruns of that purpose. One that lacks a value has NaN there, and then nothing separates."""
    steps = evidence.baseline.steps
    runs = (signals_of(x.ranks, steps) if x.ranks else {} for x in evidence.reruns if x.purpose is purpose)
    return [signals.get(name, np.full(steps, np.nan)) for signals in runs]
