"""Plans a replay: a rerun of the reference with a case's skipped steps and intended differences forced on it.

Either would move a healthy case out of the baseline's bands, so the bands are centred on the replay instead.
"""

from __future__ import annotations

from convcheck.judge.checks.optimizer import setting_values
from convcheck.judge.evidence import Evidence
from convcheck.trace.run_plan import ReplayedStep
from convcheck.trace.signals import GRADIENT

_REPLAYED = {"schedule", "settings", "clipping", "parameters"}


def needs_replay(evidence: Evidence) -> bool:
    if not evidence.trace.applied or not evidence.reference_skips:
        return bool(evidence.trace.applied and replay_plan(evidence))
    has_switches = "switched" in evidence.required_baseline.adaptive_settings.values()
    return (
        has_switches or bool(evidence.intended & _REPLAYED) or any(x.skipped != y.skipped for x, y in evidence.paired)
    )


def replay_plan(evidence: Evidence, overflows: bool = False) -> list[ReplayedStep]:
    """Return what to force at each step. The plan is empty if a reference that skips nothing is comparable.

    With `overflows`, the skipped steps also get non-finite gradients.
    """
    plan: dict[tuple[int, int], ReplayedStep] = {}

    def entry(optimizer: int, step: int) -> ReplayedStep:
        return plan.setdefault((optimizer, step), ReplayedStep(optimizer, step))

    for record in evidence.trace.records:
        if record.skipped:
            skipped = entry(record.optimizer, record.step)
            skipped.skipped, skipped.overflows = True, overflows
    # A program that skips a step by itself calls none of its optimizers, and the trace has the skip only for the first.
    called = {(record.optimizer, record.step) for record in evidence.trace.records}
    for record in evidence.reference.records:
        if (0, record.step) in plan and (record.optimizer, record.step) not in called:
            entry(record.optimizer, record.step).skipped = True
    adaptive = evidence.required_baseline.adaptive_settings
    if (
        plan
        or evidence.reference_skips
        or evidence.intended & {"schedule", "settings"}
        or "switched" in adaptive.values()
    ):
        for value in setting_values(evidence):
            if adaptive.get(value.key) == "continuous":
                continue  # the replay computes its own, as the twins did
            if value.is_categorical and "settings" not in evidence.intended:
                continue  # replaying an undeclared choice of algorithm would hide its effect from the bands
            # The reference's scheduler may or may not advance on a skipped step, so force the value unless both match.
            # A switched setting is forced at every step, or the reference would add its own switches to the case's.
            # So is every setting of a reference that skips, since its scheduler will not see those skips in a replay.
            is_expected = value.as_at_same_step and value.as_after_same_updates
            if not is_expected or value.key in adaptive or evidence.reference_skips:
                groups = entry(value.record.optimizer, value.record.step).groups
                groups.extend({} for _ in range(value.group + 1 - len(groups)))
                groups[value.group][value.key] = value.actual
    if "clipping" in evidence.intended:
        for record in evidence.trace.records:
            entry(record.optimizer, record.step).clips = [(clip.kind, clip.limit) for clip in record.clips]
    if "parameters" in evidence.intended:
        trained = [name for name in evidence.reference.tensors if GRADIENT.of(name) in evidence.reference_signals]
        if frozen := [name for name in trained if GRADIENT.of(name) not in evidence.signals]:
            entry(0, 1).frozen = frozen
    return [plan[key] for key in sorted(plan)]
