"""Changes to lasting half-precision tensors do not round away, and updates are not left behind in masters."""

from __future__ import annotations

import math

from convcheck.core.findings import Finding, Suspect, Verdicts, found, more, percent
from convcheck.core.formats import name_of
from convcheck.judge.checks.first_divergence import Phase
from convcheck.judge.checks.model import STALE, find_other_starting_weights, is_before_any_update
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.shadow import as_shared, is_in_reference, place_text, suspected
from convcheck.trace.events import Masters
from convcheck.trace.shadow_events import LostChange

_SUSPECT = 0.05
"""The share of a change that may round away without a word: some elements of any change are tiny."""
_FAILURE = 0.5
"""A tensor that loses more than this share of a change mostly stands still."""
_REMEDIES = {
    "weights": "Keep fp32 master weights (O2), use autocast (O1), or round stochastically.",
    "state": "Keep optimizer state in fp32.",
    "other": "Keep that tensor in fp32, and cast it only where it is used.",
}


def check(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("masters", check="lost-updates")
    # Running statistics have a cause of their own.
    changes = [x for x in evidence.probed(LostChange) if x.tensor not in evidence.running_statistics]
    own = [x for x in changes if not is_in_reference(x, evidence)]
    if gross := [x for x in own if _harm(x) > _FAILURE]:
        yield _lost(gross)
    elif mild := [x for x in own if _harm(x) > _SUSPECT or x.lost > _FAILURE]:
        yield suspected(_lost(mild), evidence, Phase.UPDATE)
    if shared := [x for x in changes if x not in own and _harm(x) > _FAILURE]:
        yield as_shared(_lost(shared))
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


def _lost(changes: list[LostChange]) -> Finding:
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
