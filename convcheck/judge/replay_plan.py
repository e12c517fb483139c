"""What a replay of the reference must take over from a case: its skipped steps, and what it means to change."""

from __future__ import annotations

from convcheck.judge.checks.optimizer import setting_values
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import GRADIENT
from convcheck.trace.watch import ReplayedStep


def replay_plan(evidence: Evidence) -> list[ReplayedStep]:
    """The plan is empty where the case and the reference are comparable already."""
    plan: dict[tuple[int, int], ReplayedStep] = {}

    def at(optimizer: int, step: int) -> ReplayedStep:
        return plan.setdefault((optimizer, step), ReplayedStep(optimizer, step))

    for record in evidence.trace.records:
        if record.skipped:
            at(record.optimizer, record.step).skipped = True
    # A program that skips a step by itself calls none of its optimizers, and only the first is on record.
    called = {(record.optimizer, record.step) for record in evidence.trace.records}
    for record in evidence.reference.records:
        if (0, record.step) in plan and (record.optimizer, record.step) not in called:
            at(record.optimizer, record.step).skipped = True
    if plan or evidence.intended & {"schedule", "settings"}:
        for value in setting_values(evidence):
            if value.is_a_choice and "settings" not in evidence.intended:
                continue  # only the bands can show whether it matters
            # Either may apply, since the reference's own scheduler may or may not wait on a suppressed step.
            if not value.as_at_same_step or not value.as_after_same_updates:
                groups = at(value.record.optimizer, value.record.step).groups
                groups.extend({} for _ in range(value.group + 1 - len(groups)))
                groups[value.group][value.key] = value.ours
    if "clipping" in evidence.intended:
        for record in evidence.trace.records:
            at(record.optimizer, record.step).clips = [(clip.kind, clip.limit) for clip in record.clips]
    if "parameters" in evidence.intended:
        trained = [name for name in evidence.reference.tensors if GRADIENT.of(name) in evidence.baseline.signals]
        if frozen := [name for name in trained if GRADIENT.of(name) not in evidence.signals]:
            at(0, 1).frozen = frozen
    return [plan[key] for key in sorted(plan)]
