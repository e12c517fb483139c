"""Finds the lines, updates and stored tensors that lose precision, from what the shadow step measured."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, module_text, more, percent, some
from convcheck.core.formats import FORMATS, HALF_DTYPES, name_of
from convcheck.judge.checks.first_divergence import Phase, causes_beyond
from convcheck.judge.checks.model import STALE, find_other_starting_weights, is_before_any_update
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Masters
from convcheck.trace.shadow_events import Deviation, Kept, Lasting, LostChange, Place, Shadowed
from convcheck.trace.watch import SHADOW_OVER_MATMULS, SHADOW_ROUNDOFFS

_GROSS_IN_FORWARD = 0.02
"""The model then computes another function. In fp16 this is 40 roundoffs, and healthy models stay within 3."""
_HAZARD = 0.03
"""For noise in backward, which training averages, and for what evaluation reports."""
_REACHES = 1.5
"""Roundoffs. An error that has been diluted to less is lost among the ordinary ones."""
_PHASES = {"backward": Phase.BACKWARD, "optimizer": Phase.UPDATE}


GROSS_LOSS = 0.1
"""A value this far off has one good digit left, in any format."""
_IN_REFERENCE_TOO = "The fp32 reference loses as much there, so the baseline holds it."
_AS_MUCH = 2
"""Times the reference's loss. The case's weights are not quite the reference's, and neither are its errors."""


_SUSPECT = 0.05
"""The share of a change that may round away without a word: some elements of any change are tiny."""
_FAILURE = 0.5
"""A tensor that loses more than this share of a change mostly stands still."""
_REMEDIES = {
    "weights": "Keep fp32 master weights (O2), use autocast (O1), or round stochastically.",
    "state": "Keep optimizer state in fp32.",
    "other": "Keep that tensor in fp32, and cast it only where it is used.",
}


def check_precision_loss(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("shadow", check="precision-loss")
    if raised := sorted({name for x in evidence.probed(Shadowed) for name in x.raised}):
        yield NotChecked(f"precision-loss in {some(raised, 3)}", "it could not be run in fp32")
    unexplained = [x for x in sorted_deviations(evidence) if not is_explained(x)]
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


def sorted_deviations(evidence: Evidence) -> list[Deviation]:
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


def check_lost_updates(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("masters", check="lost-updates")
    # Running statistics have a cause of their own.
    changes = [x for x in evidence.probed(LostChange) if x.tensor not in evidence.running_statistics]
    own = [x for x in changes if not is_in_reference(x, evidence)]
    if gross := [x for x in own if _harm(x) > _FAILURE]:
        yield _lost_update(gross)
    elif mild := [x for x in own if _harm(x) > _SUSPECT or x.lost > _FAILURE]:
        yield suspected(_lost_update(mild), evidence, Phase.UPDATE)
    if shared := [x for x in changes if x not in own and _harm(x) > _FAILURE]:
        yield as_shared(_lost_update(shared))
    start_explains = "starting-weights" not in evidence.intended and bool(find_other_starting_weights(evidence))
    for masters in evidence.probed(Masters):
        if start_explains and is_before_any_update(masters, evidence):
            continue
        if stale := [name for name, apart in masters.apart.items() if apart > STALE]:
            seen = f"By step {masters.step}, {stale[0]} is {percent(masters.apart[stale[0]])} away from its master."
            remedy = "Copy the masters into the model after every step, and the model into them after loading weights."
            seen += more(len(stale) - 1, "tensor")
            # It began at some step before the probe's.
            yield Suspect(found("stale-weights", None, stale[0], seen, remedy, expected=f"up to {percent(STALE)}"))


def _harm(change: LostChange) -> float:
    """Weight decay is a small part of an update. The decay of a running average is what makes it one."""
    return change.lost * change.share if change.role == "weights" else change.lost


def _lost_update(changes: list[LostChange]) -> Finding:
    # Where the weights stand still, that comes first.
    worst = max(changes, key=lambda x: (x.role == "weights" and _harm(x) > _SUSPECT, math.floor(100 * _harm(x))))
    tensor, place = worst.tensor or "a tensor that lasts from step to step", worst.place
    if worst.tensor and worst.role == "other":  # an average of the weights has their names
        tensor += ", which no optimizer trains,"
    seen = (
        f"{percent(worst.lost)} of a change to {tensor} is too small to move its {name_of(worst.dtype)} values. "
        f"It is made by {place_text(place)}.{more(len({x.tensor for x in changes}) - 1, 'tensor')}"
    )
    remedy, expected = _REMEDIES[worst.role], f"up to {percent(_SUSPECT)}"
    return found("lost-updates", worst.step, worst.tensor, seen, remedy, expected=expected, source=place.source)


def check_stored_dtypes(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("lasting", check="dtypes of state and constants")
    # The last of each optimizer, by when its state has had time to fill.
    ours, theirs = ({x.optimizer: x for x in trace.probed(Lasting)} for trace in (evidence.trace, evidence.reference))
    if ours and not theirs:
        yield NotChecked("dtypes of state and constants", "the baseline does not have them; refresh it")
    pairs = [(ours[index], theirs[index]) for index in ours if index in theirs]
    for case, reference in pairs:
        if keys := _coarser(case.state, reference.state):
            seen = f"The optimizer's {keys[0]} {_how(case.state[keys[0]])}, so small changes to it round away."
            remedy = "Keep optimizer state in fp32. A slow decay, such as Adam's 0.999, takes many steps to matter."
            seen += more(len(keys) - 1, "kind of state")
            finding = found("lost-updates", _since(evidence, keys[0]), keys[0], seen, remedy, expected="fp32")
            yield suspected(finding, evidence, Phase.UPDATE)
            break
    for case, reference in pairs:
        names = [x for x in _coarser(case.constants, reference.constants) if x not in evidence.running_statistics]
        if names:
            seen = f"The constant {names[0]} {_how(case.constants[names[0]])}.{more(len(names) - 1, 'constant')}"
            remedy = "Keep it in fp32 when the model is cast. Longer inputs than these can magnify its rounding."
            finding = found("precision-loss", _since(evidence, names[0]), names[0], seen, remedy, expected="fp32")
            yield suspected(finding, evidence, Phase.FORWARD)
            break


def _coarser(ours: dict[str, Kept], theirs: dict[str, Kept]) -> list[str]:
    """A mask or a counter that half precision holds exactly loses nothing."""
    fine = {name for name, kept in theirs.items() if kept.holds not in HALF_DTYPES}
    return [name for name, kept in ours.items() if name in fine and kept.holds in HALF_DTYPES]


def _since(evidence: Evidence, name: str) -> int:
    """The first probed step at which it was seen so."""
    kept = ((x.step, (x.state | x.constants).get(name)) for x in evidence.trace.probed(Lasting))
    return min(step for step, x in kept if x and x.holds in HALF_DTYPES)


def _how(kept: Kept) -> str:
    if kept.dtype in HALF_DTYPES:
        return f"is kept in {name_of(kept.dtype)}, and in fp32 in the reference"
    return f"holds only {name_of(kept.holds)} values, unlike the reference's"
