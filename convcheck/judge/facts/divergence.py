"""Whether a run diverges."""

from __future__ import annotations

from convcheck.judge.facts.non_finite import non_finite
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace

BLOW_UP = 10.0
"""Times the first loss. A spike early in training reaches a few times it."""
_RECOVERED = 2.0
"""A run whose last loss is within this many times its first has come back."""


def blow_up_step(ranks: list[Trace]) -> int | None:
    """The step at which the loss is far above where it began, if it does not come back."""
    losses = [(step.step, step.loss) for step in merged(ranks).steps if step.loss is not None]
    start = abs(losses[0][1]) if losses else 0.0
    high = [step for step, loss in losses if loss > BLOW_UP * start > 0]
    return high[0] if high and not losses[-1][1] <= _RECOVERED * start else None


def failing_step(ranks: list[Trace]) -> int | None:
    """The first step at which the run blows up, or applies a value that is not finite."""
    lasting = [x.step for x in non_finite(ranks) if not x.skipped and x.kind != "buffer"]
    return min(filter(None, [blow_up_step(ranks), *lasting[:1]]), default=None)
