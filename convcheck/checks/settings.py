"""Each tensor is trained with the reference's learning rates and other optimizer settings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Suspect, Verdicts
from convcheck.trace.events import Setting, Step


@dataclass(frozen=True)
class _Value:
    """One setting of one group at one applied step, beside what the reference had."""

    key: str
    tensor: str
    record: Step
    group: int
    """The reference's group."""
    ours: Setting
    at_same_step: Setting
    after_same_updates: Setting


def _equal(a: Setting, b: Setting) -> bool:
    if isinstance(a, list) or isinstance(b, list):
        return isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and all(map(_equal, a, b))
    return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-15)


def _values(evidence: Evidence) -> Iterator[_Value]:
    # Groups are paired through their tensors, so their order and their number do not matter.
    ours = evidence.trace.tensors
    pairs: dict[tuple[int, int, int], str] = {}
    for name, (optimizer, tensor) in evidence.reference.tensors.items():
        if name in ours and tensor.group is not None and (group := ours[name][1].group) is not None:
            pairs.setdefault((optimizer, group, tensor.group), name)
    applied: dict[int, int] = {}
    references = {key[0]: [x for x in evidence.reference.records if x.optimizer == key[0]] for key in pairs}
    for record, expected in evidence.paired:
        if record.skipped or record.optimizer not in references:
            continue
        count = applied[record.optimizer] = applied.get(record.optimizer, 0) + 1
        earlier = references[record.optimizer][min(count, len(references[record.optimizer])) - 1]
        for (optimizer, own, theirs), name in pairs.items():
            if optimizer == record.optimizer and own < len(record.groups) and theirs < len(earlier.groups):
                wanted, before = expected.groups[min(theirs, len(expected.groups) - 1)], earlier.groups[theirs]
                for key in (key for key in wanted if key in record.groups[own] and key in before):
                    yield _Value(key, name, record, theirs, record.groups[own][key], wanted[key], before[key])


def check(evidence: Evidence) -> Verdicts:
    values = list(_values(evidence))
    for key in dict.fromkeys(["lr", *(value.key for value in values)]):
        yield from _one_setting([value for value in values if value.key == key], evidence)
    for ours, theirs in zip(evidence.trace.models, evidence.reference.models, strict=False):
        if ours.optimizer == theirs.optimizer and ours.optimizer_class != theirs.optimizer_class:
            message = f"The optimizer is {ours.optimizer_class}, and the reference's is {theirs.optimizer_class}."
            yield Suspect(Finding("settings", ours.step, None, f"{message}\nCheck that the two take the same step."))


def _one_setting(values: list[_Value], evidence: Evidence) -> Verdicts:
    held_back = next((x for x in values if not _equal(x.ours, x.after_same_updates)), None)
    if held_back is None:
        return
    key = held_back.key
    wrong = next((x for x in values if not _equal(x.ours, x.at_same_step)), None)
    if wrong is None:
        if key == "lr":
            message = (
                "The schedule advances on steps that the scaler skips, so those rates are never applied.\n"
                "This is common and mild. To avoid it, step the scheduler only when the scale did not fall."
            )
            yield Finding("schedule", held_back.record.step, None, message, "warning")
        return
    first = max(wrong, held_back, key=lambda value: value.record.step)
    step, tensor = first.record.step, first.tensor
    expected = first.at_same_step if first is wrong else first.after_same_updates
    if key != "lr":
        message = f"{key} is {_shown(first.ours)} for {tensor}, and {_shown(expected)} in the reference."
        yield Finding("settings", step, tensor, f"{message}\nUse the same value, or declare `intended: [settings]`.")
        return
    message = f"The learning rate of {tensor} is {_shown(first.ours)}, and {_shown(expected)} in the reference."
    since = [x for x in values if x.tensor == tensor and x.record.step >= step - 1]
    stuck = len({x.ours for x in since}) == 1 and len({x.after_same_updates for x in since}) > 1  # type: ignore[misc]
    if stuck and len(since) > 2 and "schedule" not in evidence.intended:
        remedy = "Build the scheduler from the optimizer that really steps, after any set-up that replaces its groups."
        yield Finding("stale-scheduler", step, tensor, f"{message} It never changes again.\n{remedy}")
    else:
        remedy = "Use the same rate and schedule, stepped once for each update, or declare `intended: [schedule]`."
        yield Finding("schedule", step, tensor, f"{message}\n{remedy}")


def _shown(value: Setting) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def to_force(evidence: Evidence) -> Iterator[tuple[Step, int, str, Setting]]:
    """The settings that a replay must be given: the step, the reference's group, the key and the case's value."""
    for value in _values(evidence):
        # Either may apply, since the reference's own scheduler may or may not wait on a suppressed step.
        if not _equal(value.ours, value.at_same_step) or not _equal(value.ours, value.after_same_updates):
            yield value.record, value.group, value.key, value.ours
