"""Puts a first divergence into words, and adds it to the finding that it explains."""

from __future__ import annotations

from dataclasses import dataclass, replace

from convcheck.core.causes import Basis, traits
from convcheck.core.findings import Finding, percent
from convcheck.judge.checks.bands import describe_band, describe_departure
from convcheck.judge.checks.gradient_scale import LOOK_FOR_A_FACTOR
from convcheck.judge.checks.places import describe_place
from convcheck.judge.diagnosis import UNKNOWN_TARGETS
from convcheck.judge.divergence.landmarks import Difference
from convcheck.judge.divergence.origin import Origin
from convcheck.judge.evidence import Evidence

_PHASES = {
    "weights": "in the weights that the step starts from",
    "input": "in the batch",
    "output": "in the forward pass",
    "loss": "in the loss",
    "gradient": "in the gradients that reach the optimizer",
    "backward": "in the backward pass",
    "recomputation": "in a forward pass that runs again during backward, as under activation checkpointing",
    "reduction": "in the reduction over ranks",
    "clip": "in the clipping of the gradients",
    "after backward": "between backward() and the optimizer step",
    "update": "in the optimizer's update",
}
_DEPARTURES = ("curve", "gradient-direction", "update-direction", "gradient-scale")


@dataclass(frozen=True)
class Divergence:
    difference: Difference
    origin: Origin
    in_fp32: bool
    """Whether both runs were in fp32."""
    other: str = "the reference"
    """What messages call the run that the case was compared with."""

    @property
    def source(self) -> str | None:
        return self.origin.place.source if self.origin.place else None

    @property
    def where(self) -> str | None:
        """The layer that computed the first wrong value. For code outside any layer, the name of the landmark."""
        place = self.origin.own.place if self.origin.own else None
        if place and place.module not in (None, place.module_class):  # a whole model is named by its class
            return place.module
        return self.difference.actual.name or (place.module if place else None)

    @property
    def phase(self) -> str:
        """A key of `_PHASES`."""
        role, stage = self.difference.actual.role, self.origin.stage
        return stage if role == "gradient" and stage in _PHASES else role

    @property
    def function(self) -> str | None:
        """The custom autograd function in whose backward the difference begins."""
        own = None if self.origin.is_omitted else self.origin.own
        return own.function if own and self.phase == "backward" else None


def with_divergence(finding: Finding, divergence: Divergence, evidence: Evidence) -> Finding:
    """Give a finding the line of the divergence. A symptom says less than the divergence, which then leads."""
    step, told = divergence.difference.step, describe(divergence, evidence)
    seen, remedy = str(finding.seen), finding.remedy
    remarks = finding.message.removeprefix(seen).removeprefix(f"\n{remedy}")
    if divergence.phase != "loss":  # where other targets would have shown
        remarks = remarks.replace(f"\n{UNKNOWN_TARGETS}", "")
    is_effect = _is_effect(finding, divergence)
    if is_effect or traits(finding.cause).basis is Basis.SYMPTOM:
        if finding.cause in _DEPARTURES and (charted := evidence.comparison.first):
            seen = describe_departure(charted)
            finding = replace(finding, step=charted.step, expected=describe_band(charted))
        shows = "" if finding.step in (None, step) else f"The effect shows at step {finding.step}. "
        seen, remedy = f"{told} {shows}{seen}", advise(divergence) or (None if is_effect else remedy)
        finding = replace(finding, cause="curve" if is_effect else finding.cause, step=step, where=divergence.where)
    else:
        seen = f"{seen} {told}"
        remedies = advise(divergence), None if _rules_out_remedy(finding, divergence, evidence) else remedy
        remedy = " ".join(filter(None, remedies))
    message = (f"{seen}\n{remedy}" if remedy else seen) + remarks
    return replace(finding, seen=seen, remedy=remedy, message=message, source=divergence.source)


def _rules_out_remedy(finding: Finding, divergence: Divergence, evidence: Evidence) -> bool:
    """Whether the finding's remedy only guessed at what the divergence has found."""
    origin = divergence.origin
    if finding.cause == "data":  # another seed or sampler would give other values from the same code
        return (origin.is_other_code or origin.is_omitted) and not evidence.other_layout
    return bool(origin.stopped_by or (divergence.source and finding.remedy == LOOK_FOR_A_FACTOR))


def _is_effect(finding: Finding, divergence: Divergence) -> bool:
    """Whether the finding blames a gradient that only follows from a difference elsewhere."""
    if finding.cause == "gradient-direction":
        return divergence.phase in ("weights", "input", "output", "loss")
    # At the finding's own step, a model's output may be the loss, which a factor would scale.
    is_earlier = divergence.difference.step < (finding.step or 0)
    return finding.cause == "gradient-scale" and is_earlier and divergence.phase in ("weights", "output", "update")


def describe(divergence: Divergence, evidence: Evidence) -> str:
    difference = divergence.difference
    role, name = difference.actual.role, difference.actual.name
    subject = {
        "weights": name,
        "input": f"an input of {evidence.module_text(name)}",
        "output": f"the output of {evidence.module_text(name)}",
        "loss": "it",
        "gradient": f"the gradient of {name}" if name else "the gradient norm before clipping",
        "update": f"the update of {name}",
    }[role]
    if difference.is_pooled and role in ("input", "output"):
        size = f"{percent(difference.size)} in its mean and magnitude"
    else:
        size = percent(difference.size) if role == "loss" else f"about {percent(difference.size)}"
    runs = "With both in fp32, this case" if divergence.in_fp32 else "This case"
    return (
        f"{runs} first diverges from {divergence.other} at step {difference.step}, {_PHASES[divergence.phase]}: "
        f"{subject} differs by {size}, where rounding explains {percent(difference.explained)}."
        f"{_describe_origin(divergence, evidence)}"
    )


def _describe_origin(divergence: Divergence, evidence: Evidence) -> str:
    origin, other = divergence.origin, divergence.other
    own, expected = (x and describe_place(x.place, evidence) for x in (origin.own, origin.expected))
    if origin.stopped_by == "case":
        return f" A gradient that {other} passes on stops at {own}."
    if origin.stopped_by == "reference":
        return f" This case passes on a gradient that {other} stops at {expected}."
    text = f" The difference begins with {own}." if own else ""
    if divergence.function:
        text = f" The forward pass agrees, but the custom backward of {divergence.function} does not.{text}"
    if expected and origin.is_omitted:
        return f"{text} This case leaves out {expected}, which {other} runs."
    return f"{text} In {other}, it begins with {expected}." if expected else text


def advise(divergence: Divergence) -> str | None:
    origin = divergence.origin
    if origin.stopped_by:
        run = "this case" if origin.stopped_by == "case" else divergence.other
        return f"Look for a detach(), a `.data` or a no_grad block that only {run} has, at that line or before it."
    if origin.is_omitted:
        return "Find out why this case skips that code."
    if divergence.function:
        return f"Check that all of {divergence.function}.backward is the derivative of its forward."
    if divergence.phase == "clip":
        return (
            f"Check that this case clips the same tensors as {divergence.other}, to the same limit, and at the same "
            "point of the step."
        )
    if divergence.source and origin.is_other_code:
        return (
            f"The code that begins at that line differs from that of {divergence.other}. Compare the two, with their "
            "constants and options."
        )
    if divergence.source:
        return f"Compare that line, and the constants and options that it is given, with those of {divergence.other}."
    return None
