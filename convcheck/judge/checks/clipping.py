"""Gradients are clipped as in the reference, and only once they are unscaled."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convcheck.core.findings import Verdicts, found, scale_text
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Call, Clip, Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, Signals

_LEAST_SCALE = 8
"""A smaller scale cannot be told from the spread of gradient norms."""
_NEAR_SCALE = 1 / 3
"""Of the scale's logarithm: how near the norm that clipping met must be to the scaled one."""
_OUTLIERS = 0.15
"""The share of tensors at each end whose gradients may be mostly rounding."""
_DIGITS = 5
"""Of a limit that are compared. One that was multiplied by the scale may have been rounded to fp32."""
_AT_THE_LIMIT = 0.01
"""Gradients may have been clipped in half precision."""


@dataclass(frozen=True)
class ClippingDifference:
    step: int
    ours: str
    """Empty if nothing is clipped."""
    expected: str
    scale: float | None
    """The loss scale, if the gradients that clipping saw still had it."""
    call: Call | None
    """Of the clipping that differs."""

    def __str__(self) -> str:
        if self.scale:
            too_large = f"that are still {scale_text(self.scale)} times too large"
            return f"Clipping sees gradients {too_large}, so it cuts them to almost nothing."
        if not self.ours:
            return f"No call of torch's clipping functions comes before this step. The reference clips {self.expected}."
        return f"Gradients are clipped {self.ours}, and {self.expected} in the reference."


def _limit(clip: Clip, divisor: float = 1.0) -> tuple[str, float]:
    return clip.kind, float(f"{clip.limit / divisor:.{_DIGITS}g}")


def _limits(record: Step, divisor: float = 1.0) -> list[tuple[str, float]]:
    return sorted({_limit(clip, divisor) for clip in record.clips})


def _shown(record: Step) -> str:
    return " and ".join(f"at a {kind} of {limit:g}" for kind, limit in _limits(record))


def _sees_scaled(record: Step, expected: Step, evidence: Evidence) -> bool:
    if record.scale in (None, 1.0) or not record.clips:
        return False
    if record.scaler:
        return any(clip.scaled for clip in record.clips)
    # A hand-written scaler does not say when it unscales. The norm that clipping met gives it away.
    seen, scale = record.clips[0].norm, record.scale or 1.0
    usual = expected.clips[0].norm if expected.clips else None
    if not (
        seen and usual and scale >= _LEAST_SCALE and abs(math.log(seen / usual / scale)) < _NEAR_SCALE * math.log(scale)
    ):
        return False
    # If only some tensors are too large, clipping is in its place and their unscaling was forgotten.
    theirs = {name: evidence.baseline.signals.get(GRADIENT.of(name)) for name in record.gradients}
    ratios = [
        record.gradients[name] / x[record.step - 1]
        for name, x in theirs.items()
        if x is not None and x[record.step - 1] > 0
    ]
    return not ratios or bool(np.quantile(ratios, 1 - _OUTLIERS) <= np.quantile(ratios, _OUTLIERS) * math.sqrt(scale))


def _clips_by_hand(trace: Trace, signals: Signals, other: Trace) -> bool:
    """With no call to show it, the norm of its gradients reaches the other's limit and never passes it."""
    limits = {limit for record in other.applied for limit in _limits(record)}
    if any(record.clips for record in trace.records) or len(limits) != 1 or GRADIENT not in signals:
        return False
    ((kind, limit),) = limits
    return kind == "2-norm" and math.isclose(np.nan_to_num(signals[GRADIENT]).max(), limit, rel_tol=_AT_THE_LIMIT)


def _odd_call(record: Step, expected: Step, scale: float | None) -> Call | None:
    """A step may clip several times. None if all that it does is right, and a call is missing."""
    if scale:
        return next((clip for clip in record.clips if clip.scaled), record.clips[0]).call
    odd = (clip for clip in record.clips if _limit(clip) not in _limits(expected))
    return next((clip.call for clip in odd), None)


def find_clipping_difference(evidence: Evidence) -> ClippingDifference | None:
    ours, theirs = evidence.trace, evidence.reference
    if _clips_by_hand(ours, evidence.signals, theirs):
        return None
    is_alike = _clips_by_hand(theirs, evidence.baseline.signals, ours)
    for record, expected in evidence.paired:
        if record.skipped or not all(math.isfinite(clip.norm or 0) for clip in record.clips):
            continue
        scale = record.scale if _sees_scaled(record, expected, evidence) else None
        # A limit may be scaled with the gradients.
        if _limits(record, scale or 1.0) != _limits(expected) and (scale or not is_alike):
            call = _odd_call(record, expected, scale)
            return ClippingDifference(record.step, _shown(record), _shown(expected) or "not at all", scale, call)
    return None


def check_clipping(evidence: Evidence) -> Verdicts:
    if (difference := find_clipping_difference(evidence)) is None:
        return
    if difference.scale:
        remedy = "Call scaler.unscale_(optimizer) before clipping."
        finding = found("clip-before-unscale", difference.step, None, str(difference), remedy)
    else:
        remedy = "Clip alike, or declare `intended: [clipping]`."
        finding = found("clipping", difference.step, None, str(difference), remedy, expected=difference.expected)
    yield finding.at_call("The call is", difference.call)
