"""Faults that need no reference to be seen. They fail a case that alone has them, and warn where the reference does."""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.flaws import flaws_of
from convcheck.judge.facts.repeated_epochs import repeats_unlike, steps_in_common
from convcheck.trace.flaw_events import Flaws
from convcheck.trace.signals import GRADIENT, LOSS

_SHARED = "The reference has this fault too, so the baseline holds it. Mend both, then refresh the baseline."
_UNKNOWN = "the baseline does not say whether the reference has it too; refresh it"
_FIRST_SIGN = {"uncleared-gradients": GRADIENT, "double-softmax": LOSS}
"""What each changes at the very step at which it is seen."""


def check(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("uncleared gradients", check="uncleared-gradients")
    yield from evidence.unprobed("double softmax", check="double-softmax")
    yield from evidence.unprobed("noise", check="duplicate-noise")
    flaws = flaws_of(evidence.ranks, evidence.probe_reruns)
    if repeated := repeats_unlike(evidence.trace, evidence.reference):
        # A shuffle that was seen to repeat says more.
        yield next((x for x in flaws if x.cause == repeated.cause), repeated)
        flaws = [x for x in flaws if x.cause != repeated.cause]
    for flaw in flaws:
        is_shared = _is_in_reference(flaw.cause, evidence)
        if is_shared is None:
            yield Suspect(flaw) if _parts_there(flaw, evidence) else replace(flaw, severity="warning")
            yield NotChecked(f"{flaw.cause} in the reference", _UNKNOWN)
        elif is_shared:
            yield replace(flaw, severity="warning").with_remarks(_SHARED)
        else:
            yield flaw


def _is_in_reference(cause: str, evidence: Evidence) -> bool | None:
    if cause == "repeated-epochs" and steps_in_common(evidence.trace, evidence.reference) == len(evidence.trace.steps):
        return True  # however the reference comes by its order
    if recorded := evidence.reference.probed(Flaws):
        return cause in recorded[0].causes
    if cause == "duplicate-noise" and evidence.reference.world == 1:
        return False
    return None


def _parts_there(flaw: Finding, evidence: Evidence) -> bool:
    """Whether the run first leaves its bands at the step where the fault first acts, and in what that changes."""
    departures = evidence.comparison.departures
    if not departures or departures[0].step != flaw.step:
        return False
    return any(x.step == flaw.step and x.family == _FIRST_SIGN.get(flaw.cause) for x in departures)
