"""Whether a scaler skips so many steps that the run is no training."""

from __future__ import annotations

import itertools

from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

_COLLAPSE = 8
"""Skips in a row, once training was under way. No healthy batch needs a scale that much lower than the last one."""
_LEAST_TRAINING = 1 / 4
"""The share of the steps that must be left once a dynamic scale has settled."""
_SPARE_SKIPS, _SPARE_SHARE = 4, 1 / 5
"""Later skips that odd batches explain: this many, or this share of the steps."""


def hopeless_skips(trace: Trace) -> list[Step]:
    """The skipped steps, if they are too many for the run to count as training."""
    steps = trace.steps
    settling = len(list(itertools.takewhile(lambda step: step.skipped, steps)))
    later = steps[settling:]
    streaks = [list(streak) for skipped, streak in itertools.groupby(later, lambda step: step.skipped) if skipped]
    skipped = [step for step in later if step.skipped]
    if len(later) < _LEAST_TRAINING * len(steps):
        return steps[:settling] + skipped
    if streak := next((streak for streak in streaks if len(streak) >= _COLLAPSE), None):
        return steps[:settling] + skipped if settling >= _COLLAPSE else streak
    # Each time the scale grows, it may overflow once.
    growths = sum((after.scale or 0) > (before.scale or 0) for before, after in itertools.pairwise(later))
    return skipped if len(skipped) > growths + max(_SPARE_SKIPS, _SPARE_SHARE * len(steps)) else []
