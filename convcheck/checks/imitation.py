"""What the reference must imitate to be comparable with a case: its skipped steps, and what it means to change."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from convcheck.checks import settings
from convcheck.checks.evidence import Evidence
from convcheck.trace.signals import GRADIENT


def replay_plan(evidence: Evidence) -> list[dict[str, Any]]:
    """Entries for `Watch.replay`. Empty where the two are comparable already."""
    plan: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    for record in evidence.trace.records:
        if record.skipped:
            plan[record.optimizer, record.step]["skipped"] = True
    # A program that skips a step by itself calls none of its optimizers, and only the first is on record.
    called = {(record.optimizer, record.step) for record in evidence.trace.records}
    for record in evidence.reference.records:
        if (0, record.step) in plan and (record.optimizer, record.step) not in called:
            plan[record.optimizer, record.step]["skipped"] = True
    if plan or evidence.intended & {"schedule", "settings"}:
        for record, group, key, value in settings.to_force(evidence):
            groups = plan[record.optimizer, record.step].setdefault("groups", [])
            groups.extend({} for _ in range(group + 1 - len(groups)))
            groups[group][key] = value
    if "clipping" in evidence.intended:
        for record in evidence.trace.records:
            plan[record.optimizer, record.step]["clips"] = [[clip.kind, clip.limit] for clip in record.clips]
    if "parameters" in evidence.intended:
        trained = [name for name in evidence.reference.tensors if f"{GRADIENT}:{name}" in evidence.baseline.signals]
        if frozen := [name for name in trained if f"{GRADIENT}:{name}" not in evidence.signals]:
            plan[0, 1]["frozen"] = frozen
    return [{"optimizer": optimizer, "step": step, **what} for (optimizer, step), what in sorted(plan.items())]
