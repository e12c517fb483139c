"""Updates are not lost to the rounding of half-precision weights, nor left behind in their masters."""

from __future__ import annotations

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Suspect, Verdicts, more, percent
from convcheck.trace.events import Masters, Unprobed, Updates

_SUSPECT, _FAILURE = 0.05, 0.5
_STALE = 0.01  # more than rounding to bf16 in any direction


def check(evidence: Evidence) -> Verdicts:
    for unprobed in evidence.probed(Unprobed):
        if unprobed.probe == "updates" and not unprobed.rerun:
            yield NotChecked("lost-updates", unprobed.reason, due=True)
    for probe in evidence.probed(Updates):
        names = sorted((name for name, lost in probe.lost.items() if lost > _SUSPECT), key=lambda x: -probe.lost[x])
        if names:
            worst = probe.lost[names[0]]
            finding = Finding(
                "lost-updates",
                probe.step,
                names[0],
                f"{percent(worst)} of the update of {names[0]} is too small to move its half-precision weights."
                f"{more(len(names) - 1, 'tensor')}\nKeep fp32 master weights (O2), or use autocast (O1).",
            )
            yield finding if worst > _FAILURE else Suspect(finding)
    for masters in evidence.probed(Masters):
        if stale := [name for name, apart in masters.apart.items() if apart > _STALE]:
            message = (
                f"By step {masters.step}, {stale[0]} is {percent(masters.apart[stale[0]])} away from its master."
                f"{more(len(stale) - 1, 'tensor')}\nCopy the masters into the model after every step."
            )
            yield Suspect(Finding("stale-weights", min(masters.step, 2), stale[0], message))
