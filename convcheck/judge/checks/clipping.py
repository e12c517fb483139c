"""Checks that gradients are clipped as in the reference, and only after they are unscaled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import Verdicts, found, scale_text
from convcheck.core.formats import MIN_LOSS_SCALE
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Call, Clip, Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, Signals

_SCALED_NORM_TOLERANCE = 1 / 3
"""A norm counts as scaled if it is this close to the scaled norm, as a share of the loss scale's logarithm."""
_OUTLIER_SHARE = 0.15
"""The share of tensors to ignore at each extreme, because their gradients may be mostly rounding error."""
_LEAST_LIMIT = 1e-3
"""A program that multiplies its clipping limit by the loss scale starts from a larger limit than this."""
_LIMIT_DIGITS = 5
"""Limits are compared to this many digits, since a limit times the loss scale may have been rounded to fp32."""
_MANUAL_LIMIT_TOLERANCE = 0.01
"""Hand-written clipping may run in half precision, and then meets its limit only roughly."""


@dataclass(frozen=True)
class ClippingDifference:
    step: int
    actual: str
    """How this run clips, in words. Empty if it does not."""
    expected: str
    """How the reference clips, in words. Empty if it does not."""
    scale: float | None
    """The loss scale, if the gradients were still multiplied by it when they were clipped."""
    call: Call | None

    def __str__(self) -> str:
        if self.scale:
            factor = scale_text(self.scale)
            return f"Gradients are clipped before they are unscaled, while they are still {factor} times too large."
        if not self.actual:
            return f"This step calls none of torch's clipping functions, but the reference clips {self.expected}."
        in_reference = f"clips them {self.expected}" if self.expected else "does not clip them"
        return f"Gradients are clipped {self.actual}, but the reference {in_reference}."


def check_clipping(evidence: Evidence) -> Verdicts:
    """Report each faulty clipping call once, at the first step at which it differs."""
    reported: set[Call | None] = set()
    for difference in _find_differences(evidence):
        if difference.call in reported or (reported and difference.call is None):
            continue
        reported.add(difference.call)
        if difference.scale:
            cause, expected, remedy = "clip-before-unscale", None, "Call scaler.unscale_(optimizer) before clipping."
        else:
            cause, expected = "clipping", difference.expected or "no clipping"
            remedy = "Clip as the reference does. If the difference is deliberate, declare `intended: [clipping]`."
        finding = found(cause, difference.step, None, str(difference), remedy, expected=expected)
        yield finding.at_call("The clipping call is", difference.call)


def find_clipping_difference(evidence: Evidence) -> ClippingDifference | None:
    """Return the earliest difference from the reference's clipping, if there is one."""
    return next(_find_differences(evidence), None)


def _find_differences(evidence: Evidence) -> Iterator[ClippingDifference]:
    if evidence.baseline is None:
        yield from _find_unscaled_limits(evidence.trace)
        return
    if _clips_manually(evidence.trace, evidence.signals, evidence.reference):
        return
    reference_clips_manually = _clips_manually(evidence.reference, evidence.reference_signals, evidence.trace)
    for record, expected in evidence.paired:
        if record.skipped or expected.skipped or not all(math.isfinite(clip.norm or 0) for clip in record.clips):
            continue
        scale = record.scale if _clips_scaled_gradients(record, expected, evidence) else None
        # Clipping scaled gradients is correct if the limit is multiplied by the loss scale too.
        if any(clip.scaled for clip in expected.clips):
            expected = replace(
                expected, clips=[replace(x, limit=x.limit / (expected.scale or 1)) for x in expected.clips]
            )
        if _limits(record, scale or 1.0) != _limits(expected) and (scale or not reference_clips_manually):
            call = _find_faulty_call(record, expected, scale)
            yield ClippingDifference(record.step, _describe_limits(record), _describe_limits(expected), scale, call)


def _find_unscaled_limits(trace: Trace) -> Iterator[ClippingDifference]:
    """Without a reference, find the calls that clip scaled gradients by a limit that cannot include the loss scale."""
    calls = [(x, clip) for x in trace.records if x.scaler for clip in x.clips if clip.scaled]
    for record, clip in calls:
        scale = record.scale or 1.0
        ignores_scale = any(x.scale != scale and other.limit == clip.limit for x, other in calls)
        if scale > 1 and not record.skipped and (ignores_scale or clip.limit / scale < _LEAST_LIMIT):
            yield ClippingDifference(record.step, _describe_limits(record), "", scale, clip.call)


def _limit(clip: Clip, divisor: float = 1.0) -> tuple[str, float]:
    return clip.kind, float(f"{clip.limit / divisor:.{_LIMIT_DIGITS}g}")


def _limits(record: Step, divisor: float = 1.0) -> list[tuple[str, float]]:
    return sorted({_limit(clip, divisor) for clip in record.clips})


def _describe_limits(record: Step) -> str:
    return " and ".join(f"to a {kind} of {limit:g}" for kind, limit in _limits(record))


def _clips_scaled_gradients(record: Step, expected: Step, evidence: Evidence) -> bool:
    if record.scale is None or record.scale == 1 or not record.clips:
        return False
    norm, scale = record.clips[0].norm, record.scale
    reference_norm = expected.clips[0].norm if expected.clips else None
    is_marked = any(clip.scaled for clip in record.clips)
    if not norm or not reference_norm or scale < MIN_LOSS_SCALE:
        return is_marked
    if record.scaler:  # a program may divide its gradients by the scale itself, and never call `unscale_`
        largest = max(clip.norm or math.inf for clip in record.clips)
        is_unscaled = largest < reference_norm * math.sqrt(scale) and _limits(record) == _limits(expected)
        return is_marked and not is_unscaled
    # A hand-written scaler does not report when it unscales, so infer that from the norm before clipping.
    if abs(math.log(norm / reference_norm / scale)) >= _SCALED_NORM_TOLERANCE * math.log(scale):
        return False
    # If only some gradients are too large, they were never unscaled at all. That is not a fault of the call order.
    ratios = [
        gradient / series[record.step - 1]
        for name, gradient in record.gradients.items()
        if (series := evidence.reference_signals.get(GRADIENT.of(name))) is not None and series[record.step - 1] > 0
    ]
    if not ratios:
        return True
    low, high = np.quantile(ratios, [_OUTLIER_SHARE, 1 - _OUTLIER_SHARE])
    return bool(high <= low * math.sqrt(scale))


def _clips_manually(trace: Trace, signals: Signals, other: Trace) -> bool:
    """Whether a run with no clipping call has a gradient norm that peaks exactly at the other run's limit."""
    limits = {limit for record in other.applied for limit in _limits(record)}
    if any(record.clips for record in trace.records) or len(limits) != 1 or GRADIENT not in signals:
        return False
    ((kind, limit),) = limits
    peak = np.nan_to_num(signals[GRADIENT]).max()
    return kind == "2-norm" and math.isclose(peak, limit, rel_tol=_MANUAL_LIMIT_TOLERANCE)


def _find_faulty_call(record: Step, expected: Step, scale: float | None) -> Call | None:
    """Return the step's first wrong clipping call, or None if the fault is a missing call."""
    if scale:
        return next((clip for clip in record.clips if clip.scaled), record.clips[0]).call
    return next((clip.call for clip in record.clips if _limit(clip) not in _limits(expected)), None)
