"""What the shadow step measured, and how it is put in words."""

from __future__ import annotations

import math
from dataclasses import replace

from convcheck.core.findings import Finding, Suspect, module_text, percent
from convcheck.core.formats import FORMATS, name_of
from convcheck.judge.checks.first_divergence import Phase, causes_beyond
from convcheck.judge.evidence import Evidence
from convcheck.trace.shadow_events import Deviation, LostChange, Place
from convcheck.trace.watch import SHADOW_OVER_MATMULS

GROSS_LOSS = 0.1
"""A value this far off has one good digit left, in any format."""
_IN_REFERENCE_TOO = "The fp32 reference loses as much there, so the baseline holds it."
_AS_MUCH = 2
"""Times the reference's loss. The case's weights are not quite the reference's, and neither are its errors."""


def deviations(evidence: Evidence) -> list[Deviation]:
    """The largest first, and those that the rounding of matmuls explains last."""
    return sorted(evidence.probed(Deviation), key=lambda x: (is_explained(x), -x.error))


def is_explained(deviation: Deviation) -> bool:
    return deviation.error <= SHADOW_OVER_MATMULS * deviation.explained


def is_in_reference(loss: Deviation | LostChange, evidence: Evidence) -> bool:
    """Lines move as a program is edited, so a place is known by its operator and its module."""
    theirs = (x for x in evidence.reference.probes if isinstance(x, Deviation | LostChange))
    return any(_kind(x) == _kind(loss) and _size(loss) <= _AS_MUCH * _size(x) for x in theirs)


def _kind(loss: Deviation | LostChange) -> tuple[str | None, ...]:
    if isinstance(loss, LostChange):
        return loss.dtype, loss.place.operator, loss.tensor
    return loss.dtype, loss.rounded.operator, loss.rounded.module, loss.rounded.phase, loss.sink


def _size(loss: Deviation | LostChange) -> float:
    return loss.lost if isinstance(loss, LostChange) else loss.error


def as_shared(finding: Finding) -> Finding:
    return replace(finding, severity="warning").with_remarks(_IN_REFERENCE_TOO)


def suspected(finding: Finding, evidence: Evidence, phase: Phase | None, warn: bool = True) -> Suspect:
    """Rounding multiplies no gradients by a common factor, though updates that round away do come out smaller."""
    factors = ["gradient-scale"] if finding.cause == "lost-updates" else ["gradient-scale", "update-scale"]
    return Suspect(finding, warn, causes_beyond(evidence, phase, *factors))


def roundoffs(deviation: Deviation) -> float:
    return deviation.error / FORMATS[name_of(deviation.dtype)].roundoff


def place_text(place: Place) -> str:
    text = place.operator
    if place.module:
        text += f" in {module_text(place.module)}"
    if place.phase == "backward":
        text += " (in backward)"
    if place.source:
        text += f", at {place.source}"
    if place.caller:
        text += f", called from {place.caller}"
    return text


def sink_text(deviation: Deviation) -> str:
    return {
        "operand": f"an operand of {deviation.subject}" + (" in backward" if deviation.phase == "backward" else ""),
        "loss": "the loss",
        "gradient": f"the gradient of {deviation.subject}",
        "update": f"an operand of the update of {deviation.subject}",
        "integer": f"the result of {deviation.subject}",
        "choice": f"the input of {deviation.subject}",
        "read": "a value that the program reads",
    }[deviation.sink]


def effect_text(deviation: Deviation) -> str:
    subject = sink_text(deviation)
    subject = f"In evaluation, {subject}" if deviation.phase == "evaluation" else subject[0].upper() + subject[1:]
    if math.isinf(deviation.error):
        return f"{subject} is not finite, though its fp32 shadow is."
    if deviation.sink == "integer":
        return f"{subject} differs from fp32's in {percent(deviation.error)} of its elements."
    explained = f"; the rounding of matmuls explains {percent(deviation.explained)}" if deviation.explained else ""
    return f"{subject} is {percent(deviation.error)} away from its fp32 shadow{explained}."
