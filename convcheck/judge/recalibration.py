"""Before other data fail a case, measures whether those data depend on the weights.

The twins' weights stay close to the reference's, so all of them may sample the same actions where a healthy case does
not. And an older baseline has no word from its twins at all.
"""

from __future__ import annotations

from dataclasses import replace

from convcheck.baseline.calibration import moved_inputs, with_inexact
from convcheck.baseline.model import Baseline
from convcheck.judge.checks.data import compare
from convcheck.judge.evidence import Evidence
from convcheck.judge.jobs import AS_IT_IS, UNPROBED
from convcheck.judge.reruns import Reruns
from convcheck.trace.merge import merged
from convcheck.trace.watch import ReplayedStep, TwinId

_COARSEST_TWIN = TwinId("bf16", 0)


def recalibrated(reruns: Reruns, evidence: Evidence) -> Baseline:
    """Runs the reference with other rounding and no updates, and marks the inputs that move as not exact."""
    baseline, reference = evidence.baseline, reruns.jobs.suite.reference
    compared = (compare(record, expected) for record, expected in evidence.paired if not record.optimizer)
    if not any(difference.certain for x in compared for difference in x.differences):
        return baseline
    no_updates = [ReplayedStep(x.optimizer, x.step, skipped=True) for x in baseline.reference.records]
    untrained = reruns.run("untrained", replace(UNPROBED, twin=_COARSEST_TWIN, replay=no_updates), reference)
    # Held to today's reference: against the stored one, a change in the data that all runs share would be excused.
    today = reruns.run("reference", AS_IT_IS, reference)
    if not untrained.ranks or not today.ranks:
        return baseline
    moved = moved_inputs(merged(today.ranks), [merged(untrained.ranks)])
    return replace(baseline, reference=with_inexact(baseline.reference, moved))
