"""Gradients are clipped as in the reference, and only once they are unscaled."""

from __future__ import annotations

import math

import numpy as np

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Verdicts, scale_text
from convcheck.trace.events import Step
from convcheck.trace.signals import GRADIENT


def _limits(record: Step, divisor: float = 1.0) -> list[tuple[str, float]]:
    return sorted({(clip.kind, float(f"{clip.limit / divisor:.5g}")) for clip in record.clips})


def _shown(record: Step) -> str:
    return " and ".join(f"at a {kind} of {limit:g}" for kind, limit in _limits(record)) or "not at all"


def _sees_scaled(record: Step, expected: Step, evidence: Evidence) -> bool:
    if record.scale in (None, 1.0) or not record.clips:
        return False
    if record.scaler:
        return any(clip.scaled for clip in record.clips)
    # A hand-written scaler does not say when it unscales. The norm that clipping met gives it away.
    seen, scale = record.clips[0].norm, record.scale or 1.0
    usual = expected.clips[0].norm if expected.clips else None
    if not (seen and usual and scale >= 8 and abs(math.log(seen / usual / scale)) < math.log(scale) / 3):
        return False
    # If only some tensors are too large, clipping is in its place and their unscaling was forgotten.
    theirs = {name: evidence.baseline.signals.get(f"{GRADIENT}:{name}") for name in record.gradients}
    ratios = [
        record.gradients[name] / x[record.step - 1]
        for name, x in theirs.items()
        if x is not None and x[record.step - 1] > 0
    ]
    return not ratios or bool(np.quantile(ratios, 0.85) <= np.quantile(ratios, 0.15) * math.sqrt(scale))


def check(evidence: Evidence) -> Verdicts:
    for record, expected in evidence.paired:
        if record.skipped or not all(math.isfinite(clip.norm or 0) for clip in record.clips):
            continue
        scale = record.scale or 1.0
        scaled = _sees_scaled(record, expected, evidence)
        if _limits(record, scale if scaled else 1.0) == _limits(expected):  # a limit may be scaled with the gradients
            continue
        if scaled:
            yield Finding(
                "clip-before-unscale",
                record.step,
                None,
                f"Clipping sees gradients that are still {scale_text(scale)} times too large, so it cuts them to "
                "almost nothing.\nCall scaler.unscale_(optimizer) before clipping.",
            )
        else:
            message = f"Gradients are clipped {_shown(record)}, and {_shown(expected)} in the reference."
            yield Finding("clipping", record.step, None, f"{message}\nClip alike, or declare `intended: [clipping]`.")
        return
