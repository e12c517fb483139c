"""Gradients are clipped as in the reference, and only once they are unscaled."""

from __future__ import annotations

from convcheck.core.findings import Verdicts, found
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.clipping import clipping_difference


def check(evidence: Evidence) -> Verdicts:
    if (difference := clipping_difference(evidence)) is None:
        return
    if difference.scale:
        remedy = "Call scaler.unscale_(optimizer) before clipping."
        finding = found("clip-before-unscale", difference.step, None, str(difference), remedy)
    else:
        remedy = "Clip alike, or declare `intended: [clipping]`."
        finding = found("clipping", difference.step, None, str(difference), remedy, expected=difference.expected)
    yield finding.at_call("The call is", difference.call)
