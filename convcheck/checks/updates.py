"""Updates are not lost to the rounding of half-precision weights, nor left behind in their masters."""

from __future__ import annotations

from convcheck.facts.evidence import Evidence
from convcheck.findings import Suspect, Verdicts, found, more, percent
from convcheck.trace.events import Masters, Updates

_SUSPECT = 0.05
"""The share of an update that may round away without a word: some elements of any update are tiny."""
_FAILURE = 0.5
"""A tensor that loses more than this share of its update mostly stands still."""
_STALE = 0.01
"""More than rounding to bf16 moves a tensor in any direction."""


def check(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("updates", "masters", check="lost-updates")
    for probe in evidence.probed(Updates):
        if names := sorted((x for x, lost in probe.lost.items() if lost > _SUSPECT), key=lambda x: -probe.lost[x]):
            worst = probe.lost[names[0]]
            seen = f"{percent(worst)} of the update of {names[0]} is too small to move its half-precision weights."
            remedy = "Keep fp32 master weights (O2), or use autocast (O1)."
            seen += more(len(names) - 1, "tensor")
            finding = found("lost-updates", probe.step, names[0], seen, remedy, expected=f"up to {percent(_SUSPECT)}")
            yield finding if worst > _FAILURE else Suspect(finding)
    for masters in evidence.probed(Masters):
        if stale := [name for name, apart in masters.apart.items() if apart > _STALE]:
            seen = f"By step {masters.step}, {stale[0]} is {percent(masters.apart[stale[0]])} away from its master."
            remedy = "Copy the masters into the model after every step."
            seen += more(len(stale) - 1, "tensor")
            # It began at some step before the probe's.
            yield Suspect(found("stale-weights", None, stale[0], seen, remedy, expected=f"up to {percent(_STALE)}"))
