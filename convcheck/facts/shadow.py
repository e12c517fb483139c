"""What the shadow step measured, and how it is put in words."""

from __future__ import annotations

import math

from convcheck.facts.evidence import Evidence
from convcheck.findings import percent
from convcheck.formats import FORMATS, name_of
from convcheck.trace.shadow_events import Deviation, Place
from convcheck.trace.watch import SHADOW_OVER_MATMULS


def deviations(evidence: Evidence) -> list[Deviation]:
    """The largest first, and those that the rounding of matmuls explains last."""
    return sorted(evidence.probed(Deviation), key=lambda x: (is_explained(x), -x.error))


def is_explained(deviation: Deviation) -> bool:
    return deviation.error <= SHADOW_OVER_MATMULS * deviation.explained


def roundoffs(deviation: Deviation) -> float:
    return deviation.error / FORMATS[name_of(deviation.dtype)].roundoff


def place_text(place: Place) -> str:
    text = place.operator
    if place.module:
        text += f" in {place.module}"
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
