"""Compares the scores with the targets, and formats them as Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.detection.catalogue import FAULTS, HEALTHY
from benchmarks.detection.scoring import PEERS, Score
from benchmarks.detection.suites import STEPS
from benchmarks.harness import cell, table, targets_table

CAUGHT_PERCENT, RIGHT_CAUSE_PERCENT, HEALTHY_RUNS = 97, 90, 300

LIMITS = f"""\
- A run is {STEPS} steps of a tiny model on a CPU. It cannot show a fault that needs thousands of steps, a large model
  or a GPU's kernels, nor that a run which passes will reach the same final accuracy.
- The kinds of fault were known when their checks were written. The rates say little about other kinds.
- Wrong kernels, unordered sums and a cache of casts are imitated in the program, and two overflows are provoked.
- Runs of one seed and model share a baseline, so they are not independent trials.
- The peers' rules are applied against the fp32 reference. Their own projects mostly compare like with like."""


class Target(NamedTuple):
    wanted: str
    measured: str
    met: bool


def targets(scores: list[Score], flawless: bool, whole: bool) -> list[Target]:
    """`flawless` allows no miss or wrong cause. The number of healthy runs is a target only for a `whole` run."""
    faults, healthy = _split(scores)
    caught, right = (100, 100) if flawless else (CAUGHT_PERCENT, RIGHT_CAUSE_PERCENT)

    def at_least(percent: int, what: str, hits: list[bool]) -> Target:
        return Target(f"{what}: at least {percent}%", _share(hits), 100 * sum(hits) >= percent * len(hits))

    alarms = [x.alarm for x in healthy]
    found = [
        at_least(caught, "Faults caught", [x.caught for x in faults]),
        at_least(right, "The right cause first", [x.right_cause for x in faults]),
        Target("Alarms on healthy runs: none", _share(alarms), not any(alarms)),
    ]
    if whole:
        found.append(Target(f"Healthy runs: at least {HEALTHY_RUNS}", str(len(healthy)), len(healthy) >= HEALTHY_RUNS))
    return found


def markdown(scores: list[Score], goals: list[Target], provenance: str) -> str:
    faults, healthy = _split(scores)
    sections = {
        "Targets": targets_table(goals),
        "convcheck and the peers' rules": _totals(faults, healthy),
        "Faults": _fault_kinds(faults),
        "Healthy changes": _healthy_kinds(healthy),
        "Misses": _listed(x for x in faults if not x.caught),
        "Wrong first causes": _listed(x for x in faults if x.caught and not x.right_cause),
        "Alarms": _listed(x for x in healthy if x.alarm),
        "Warnings on healthy runs": _listed(x for x in healthy if not x.alarm and x.result.warnings),
        "What this cannot prove": LIMITS,
    }
    body = [f"## {title}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join(["# Detection benchmark", provenance, *body])


def _split(scores: list[Score]) -> tuple[list[Score], list[Score]]:
    return [x for x in scores if not x.healthy], [x for x in scores if x.healthy]


def _totals(faults: list[Score], healthy: list[Score]) -> str:
    caught, right = _share([x.caught for x in faults]), _share([x.right_cause for x in faults])
    rows = [("convcheck", caught, right, _share([x.alarm for x in healthy]))]
    for peer in PEERS:
        caught, alarms = (_share([x.flagged_by_peer[peer] for x in runs]) for runs in (faults, healthy))
        rows.append((peer, caught, "names none", alarms))
    return table(("Rule", "Faults caught", "Right cause first", "Alarms on healthy runs"), rows)


def _fault_kinds(faults: list[Score]) -> str:
    rows = []
    for kind in FAULTS:
        if runs := [x for x in faults if x.trial.kind is kind]:
            counts = len(runs), sum(x.caught for x in runs), sum(x.right_cause for x in runs)
            rows.append((kind.name, f"`{kind.cause}`", *counts, *_peer_counts(runs)))
    return table(("Kind", "Cause", "Runs", "Caught", "Right cause", *PEERS), rows)


def _healthy_kinds(healthy: list[Score]) -> str:
    rows = []
    for kind in HEALTHY:
        if runs := [x for x in healthy if x.trial.kind is kind]:
            band = max(x.result.band_used or 0 for x in runs)
            rows.append((kind.name, len(runs), sum(x.alarm for x in runs), f"{band:.0%}", *_peer_counts(runs)))
    kinds = table(("Change", "Runs", "Alarms", "Band used", *PEERS), rows)
    if not healthy:
        return kinds
    worst = max(healthy, key=lambda x: x.result.band_used or 0)
    used = f"{worst.result.band_used or 0:.0%}"
    return f"{kinds}\n\nThe most of its band that a healthy run used: {used}, in `{worst.trial.name}`."


def _peer_counts(runs: list[Score]) -> list[int]:
    return [sum(x.flagged_by_peer[peer] for x in runs) for peer in PEERS]


def _listed(scores: Iterable[Score]) -> str:
    rows = [(f"`{x.trial.name}`", x.trial.kind.cause or "healthy", x.result.outcome, _said(x)) for x in scores]
    return table(("Case", "Truth", "Outcome", "convcheck said"), rows)


def _said(score: Score) -> str:
    result = score.result
    leading = result.failures or result.warnings
    text = result.reason or (f"`{leading[0].cause}`: {leading[0].message}" if leading else "nothing")
    return cell(text)


def _share(hits: list[bool]) -> str:
    return f"{sum(hits)} of {len(hits)} ({sum(hits) / len(hits):.1%})" if hits else "none ran"
