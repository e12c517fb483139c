"""Low-precision arithmetic outside matmuls loses no more than rounding explains."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent, some
from convcheck.core.formats import name_of
from convcheck.judge.checks.first_divergence import Phase
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.shadow import (
    GROSS_LOSS,
    as_shared,
    deviations,
    effect_text,
    is_explained,
    is_in_reference,
    place_text,
    roundoffs,
    suspected,
)
from convcheck.trace.shadow_events import Deviation, Shadowed
from convcheck.trace.watch import SHADOW_ROUNDOFFS

_GROSS_IN_FORWARD = 0.02
"""The model then computes another function. In fp16 this is 40 roundoffs, and healthy models stay within 3."""
_HAZARD = 0.03
"""For noise in backward, which training averages, and for what evaluation reports."""
_REACHES = 1.5
"""Roundoffs. An error that has been diluted to less is lost among the ordinary ones."""
_PHASES = {"backward": Phase.BACKWARD, "optimizer": Phase.UPDATE}


def check(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("shadow", check="precision-loss")
    if raised := sorted({name for x in evidence.probed(Shadowed) for name in x.raised}):
        yield NotChecked(f"precision-loss in {some(raised, 3)}", "it could not be run in fp32")
    unexplained = [x for x in deviations(evidence) if not is_explained(x)]
    own = [x for x in unexplained if not is_in_reference(x, evidence)]
    for finding in _failures(own):
        yield _as_it_ran(finding, evidence)
    if (lost := _lost(own)) and not any(map(_is_gross, lost)):
        hazards = [x for x in lost if _is_hazard(x)]
        yield suspected(_loss(hazards or lost), evidence, _first_phase(hazards or lost), warn=bool(hazards))
    yield from map(as_shared, _failures([x for x in unexplained if x not in own]))


def _failures(unexplained: list[Deviation]) -> Iterator[Finding]:
    # In training, a value that is not finite has checks of its own.
    if overflow := next((x for x in unexplained if math.isinf(x.error) and x.phase == "evaluation"), None):
        yield _overflow(overflow)
    if gross := [x for x in _lost(unexplained) if _is_gross(x)]:
        yield _loss(gross)


def _lost(unexplained: list[Deviation]) -> list[Deviation]:
    return [x for x in unexplained if math.isfinite(x.error) and _is_beyond_rounding(x)]


def _first_phase(lost: list[Deviation]) -> Phase | None:
    return min((_PHASES.get(x.phase, Phase.FORWARD) for x in lost if x.phase != "evaluation"), default=None)


def _is_beyond_rounding(deviation: Deviation) -> bool:
    """What was magnified was beyond it there, and counts while it can still be told from ordinary errors."""
    limit = _REACHES if deviation.magnified else SHADOW_ROUNDOFFS
    return deviation.sink == "integer" or roundoffs(deviation) > limit


def _is_gross(deviation: Deviation) -> bool:
    if deviation.sink == "integer":
        return True
    if _is_only_read(deviation):
        return False
    if not _changes_the_model(deviation):
        return deviation.error > GROSS_LOSS
    return deviation.error > _GROSS_IN_FORWARD or deviation.peak > GROSS_LOSS


def _is_hazard(deviation: Deviation) -> bool:
    if _is_only_read(deviation):
        return deviation.error > GROSS_LOSS
    return _changes_the_model(deviation) or deviation.error > _HAZARD


def _is_only_read(deviation: Deviation) -> bool:
    """A loss may be a small difference of large terms, as a critic's is. Any harm shows in its gradient."""
    return deviation.sink == "loss" or (deviation.sink == "read" and deviation.phase != "evaluation")


def _changes_the_model(deviation: Deviation) -> bool:
    return deviation.sink == "operand" and (deviation.magnified or deviation.rounded).phase != "backward"


def _as_it_ran(finding: Finding, evidence: Evidence) -> Finding | Suspect:
    if not evidence.trace.notes.get("graphs"):
        return finding
    return Suspect(finding.with_remarks("That is in eager mode. A compiler may keep those values in fp32."))


def _loss(found_at: list[Deviation]) -> Finding:
    # An error in the forward is the easiest to read, and it also reaches backward and evaluation.
    worst = min(found_at, key=lambda x: (x.phase != "forward", x.sink != "integer", x.magnified is None, x.step))
    rounded, magnified = worst.rounded, worst.magnified
    seen = f"{place_text(rounded)}, rounds to {name_of(worst.dtype)}."
    remedy = "Compute that line in fp32, and cast only its result."
    if magnified == rounded:  # as where a cast underflows
        seen += f" That loses {percent(worst.peak)} of the value."
    elif magnified:
        is_elsewhere = replace(magnified, operator="", phase=rounded.phase) != replace(rounded, operator="")
        name = f"{place_text(magnified)}," if is_elsewhere else f"{magnified.operator} on that line"
        seen += f" {name} magnifies the error to {percent(worst.peak)}."
        if is_elsewhere or magnified.phase != "backward":
            remedy = f"Keep that value in fp32, up to and including {magnified.operator}."
    if worst.sink == "integer":
        remedy = "Keep whole numbers in an integer dtype, or in fp32."
    lines = {x.rounded.source for x in found_at}
    seen += f" {effect_text(worst)}{more(len(lines) - 1, 'line')}"
    where = (magnified or rounded).module or rounded.module
    return found("precision-loss", worst.step or None, where, seen, remedy, source=rounded.source)


def _overflow(deviation: Deviation) -> Finding:
    place = deviation.rounded
    seen = f"{place_text(place)}, first made an inf or NaN in {name_of(deviation.dtype)}. {effect_text(deviation)}"
    remedy = "Compute that line in fp32. No loss scale helps in evaluation."
    return found("non-finite", deviation.step or None, place.module, seen, remedy, source=place.source)
