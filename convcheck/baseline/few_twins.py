"""Decides from the first few twins whether a run is certain to be inside the bands that all the twins would give.

Further twins can change a band in two ways, and both have a limit:

- They can narrow it. But a sum of squares only grows as terms are added, so the spread of all the twins is at least
  sqrt(made / total) times the spread of those that were made. The floors under a band only grow with the spread.
- They can move its centre, which is their mean. But they can do so only by differing from the earlier runs, which also
  widens the band. So the centre moves by a limited number of the final standard deviations.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, POOLED_STEPS
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.early import round_spread
from convcheck.baseline.model import Baseline, Spread
from convcheck.trace.signals import DIRECTIONS, METRIC, WEIGHT_CHANGE, Series

_ROUNDING_OF_SPREAD = 1.05
"""An early signal's spread is stored with two digits, which makes it up to this many times too large."""
_SHIFT_IN_A_DRIFT = 2 / 3
"""Neighbouring steps share their variance, so over DRIFT_STEPS the mean shift is under this share of the largest."""


@dataclass(frozen=True)
class FewTwins:
    made: int
    total: int
    on_replay: bool
    """Whether the bands are centred on a replay. The twins' mean then does not move them, but adds to their width."""

    @property
    def _largest_shift(self) -> float:
        """How far the other twins can move the mean at one step, in standard deviations of the final band."""
        # The reference is one of the runs. The worst case is that the others all agree, and differ at this step only.
        share_of_squares = (self.total - self.made) / ((self.total + 1) * (self.made + 1))
        return math.sqrt(share_of_squares * self.total * (2 * POOLED_STEPS + 1))

    def narrowest(self, baseline: Baseline, kind: str) -> Baseline:
        """Return the baseline with the least spreads that the rest of that format's twins could leave."""
        factor = math.sqrt(self.made / self.total)
        offset_factor = 1 / math.hypot(1, self._largest_shift) if self.on_replay else 1
        # A metric's deviation may be half the gap between its values, which any further twin can make smaller.
        spreads = {
            name: Spread(x.offset * offset_factor, x.deviation * (0 if name.family == METRIC else factor))
            for name, x in baseline.spreads[kind].items()
        }
        early = {
            name: replace(x, spreads={kind: [round_spread(y * factor / _ROUNDING_OF_SPREAD) for y in x.spreads[kind]]})
            for name, x in baseline.early.items()
            if kind in x.spreads
        }
        return replace(baseline, spreads={kind: spreads}, early=early)

    def is_certainly_inside(self, narrowest: Comparison) -> bool:
        """Whether a run that was scored against the narrowest bands stays inside them wherever their centre moves."""
        shift = 0.0 if self.on_replay else self._largest_shift
        for name, z in narrowest.z.items():
            is_centred_on_reference = name.family in (*DIRECTIONS, WEIGHT_CHANGE)
            if _exceeds(z, ALARM if is_centred_on_reference else ALARM - shift):
                return False
        return not any(_exceeds(z, DRIFT_ALARM - _SHIFT_IN_A_DRIFT * shift) for z in narrowest.drifts.values())


def _exceeds(z: Series, limit: float) -> bool:
    return bool((np.abs(z) > limit).any())
