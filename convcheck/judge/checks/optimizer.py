"""The optimizer has the reference's settings and schedule, keeps its state, and steps once for each backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convcheck.core.findings import Finding, Suspect, Verdicts, found, some
from convcheck.judge.checks.first_divergence import Phase, causes_beyond
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import OptimizerState, Setting, Step
from convcheck.trace.reader import Trace

_SAME, _NEGLIGIBLE = 1e-5, 1e-15
"""A rate may be held in an fp32 tensor, and a schedule may end a rounding error away from zero."""
_LEAST_STUCK = 3
"""Steps with one value. Two equal ones may be a schedule that lags by a step."""


@dataclass(frozen=True)
class SettingValue:
    """One setting of one group at one applied step, beside what the reference had."""

    key: str
    tensor: str
    record: Step
    group: int
    """The reference's group."""
    ours: Setting
    at_same_step: Setting
    after_same_updates: Setting

    @property
    def is_a_choice(self) -> bool:
        """A string or None may pick another rule, or only another implementation of the same one."""
        return any(x is None or isinstance(x, str) for x in (self.ours, self.at_same_step))

    @property
    def as_at_same_step(self) -> bool:
        return _equal(self.ours, self.at_same_step)

    @property
    def as_after_same_updates(self) -> bool:
        return _equal(self.ours, self.after_same_updates)


@dataclass(frozen=True)
class SettingDifference:
    first: SettingValue
    expected: str
    only_ahead: bool
    """It follows the reference step for step, and so moves on over skipped steps."""
    stuck: bool
    """It never changes again, while the reference's does."""

    def __str__(self) -> str:
        value, against = _shown(self.first.ours), f"and {self.expected} in the reference."
        if self.first.key == "lr":
            return f"The learning rate of {self.first.tensor} is {value}, {against}"
        return f"{self.first.key} is {value} for {self.first.tensor}, {against}"


def _equal(a: Setting, b: Setting) -> bool:
    if a is None or b is None or isinstance(a, str) or isinstance(b, str):
        return a == b or not (a or b)  # None, False and 0 all switch an option off
    if isinstance(a, list) or isinstance(b, list):
        return isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and all(map(_equal, a, b))
    return math.isclose(a, b, rel_tol=_SAME, abs_tol=_NEGLIGIBLE)


def _shown(value: Setting) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def setting_values(evidence: Evidence) -> Iterator[SettingValue]:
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
                    yield SettingValue(key, name, record, theirs, record.groups[own][key], wanted[key], before[key])


def find_setting_differences(evidence: Evidence) -> Iterator[SettingDifference]:
    """Yields the first difference in each setting, the learning rate's before all others."""
    everything = list(setting_values(evidence))
    for key in dict.fromkeys(["lr", *(value.key for value in everything)]):
        values = [value for value in everything if value.key == key]
        held_back = next((x for x in values if not x.as_after_same_updates), None)
        if held_back is None:
            continue
        wrong = next((x for x in values if not x.as_at_same_step), None)
        first = max(wrong or held_back, held_back, key=lambda value: value.record.step)
        expected = first.at_same_step if first is wrong else first.after_same_updates
        since = [x for x in values if x.tensor == first.tensor and x.record.step >= first.record.step - 1]
        ours, theirs = {repr(x.ours) for x in since}, {repr(x.after_same_updates) for x in since}
        stuck = len(ours) == 1 and len(theirs) > 1 and len(since) >= _LEAST_STUCK
        yield SettingDifference(first, _shown(expected), only_ahead=wrong is None, stuck=stuck)


def check_settings(evidence: Evidence) -> Verdicts:
    for difference in find_setting_differences(evidence):
        if difference.first.is_a_choice and not difference.only_ahead:
            yield Suspect(_differs(difference, evidence), cannot_explain=causes_beyond(evidence, Phase.UPDATE))
        elif not difference.only_ahead:
            yield _differs(difference, evidence)
        elif difference.first.key == "lr":
            seen = "The schedule advances on steps that the scaler skips, so those rates are never applied."
            remedy = "This is common and mild. To avoid it, step the scheduler only when the scale did not fall."
            yield found("schedule", difference.first.record.step, None, seen, remedy, severity="warning")
    for ours, theirs in zip(evidence.trace.models, evidence.reference.models, strict=False):
        if ours.optimizer == theirs.optimizer and ours.optimizer_class != theirs.optimizer_class:
            seen = f"The optimizer is {ours.optimizer_class}, and the reference's is {theirs.optimizer_class}."
            remedy = "Check that the two take the same step."
            finding = found("settings", ours.step, None, seen, remedy, expected=theirs.optimizer_class)
            finding = finding.at_call("It was built", ours.built)
            yield Suspect(finding, cannot_explain=causes_beyond(evidence, Phase.UPDATE))


def _differs(difference: SettingDifference, evidence: Evidence) -> Finding:
    first, seen = difference.first, str(difference)
    if first.key != "lr":
        cause, remedy = "settings", "Use the same value, or declare `intended: [settings]`."
    elif difference.stuck and "schedule" not in evidence.intended:
        cause, seen = "stale-scheduler", f"{seen} It never changes again."
        remedy = "Build the scheduler from the optimizer that really steps, after any set-up that replaces its groups."
    else:
        cause = "schedule"
        remedy = "Use the same rate and schedule, stepped once for each update, or declare `intended: [schedule]`."
    return found(cause, first.record.step, first.tensor, seen, remedy, expected=difference.expected)


_COUNTER = "step"
"""The key under which torch's optimizers, and most others, count their updates."""
_KEEP_STATE = "Keep one optimizer for the whole run. After a checkpoint or a rebuild, load its state_dict too."


def check_optimizer_steps(evidence: Evidence) -> Verdicts:
    classes = {(x.optimizer, x.optimizer_class) for x in evidence.reference.models}
    for optimizer in dict.fromkeys(x.optimizer for x in evidence.trace.models):
        second = _second_step(evidence.trace, optimizer)
        if second and not _second_step(evidence.reference, optimizer):
            seen = "The optimizer steps twice for one backward, and the reference's once."
            remedy = "Call step once: scaler.step(optimizer) calls it already, and so do most frameworks."
            finding = found("update-scale", second.step, None, seen, remedy, expected="one step")
            yield finding.at_call("The second call is", second.calls.get("step"))
        # Another class may keep its state under other keys, or in an optimizer that it wraps.
        if all((optimizer, x.optimizer_class) in classes for x in evidence.trace.models if x.optimizer == optimizer):
            yield from _lost_state(evidence, optimizer)


def _second_step(trace: Trace, optimizer: int) -> Step | None:
    """A program whose backward is never seen, as with autograd.grad, has none."""
    backwards, followed_backward = 0, False
    for record in trace.records:
        backwards += record.backwards
        if record.optimizer == optimizer:
            if followed_backward and not backwards and not record.skipped:
                return record
            backwards, followed_backward = 0, bool(backwards) and not record.skipped
    return None


def _lost_state(evidence: Evidence, optimizer: int) -> Verdicts:
    def states(trace: Trace) -> list[tuple[Step, OptimizerState]]:
        return [(x, x.state) for x in trace.records if x.optimizer == optimizer and not x.skipped and x.state]

    ours, theirs = states(evidence.trace), states(evidence.reference)
    at_step = {record.step: at for at, (record, _) in reversed(list(enumerate(theirs)))}
    for count, (record, state) in enumerate(ours[: len(theirs)]):
        # A reference may reset its state on purpose: by the step, or by the count of updates.
        places = {count, at_step.get(record.step, count)}
        if any(at and _has_shrunk(theirs[at - 1][1], theirs[at][1]) for at in places):
            continue
        before = ours[count - 1][1] if count else None
        if all(theirs[at][1].tensors for at in places) and (loss := _loss(record, before, state, theirs[count][1])):
            rebuilt = (
                x for x in evidence.trace.models if x.rebuilt and (x.optimizer, x.step) == (optimizer, record.step)
            )
            built = next((x.built for x in rebuilt), None)
            yield loss.at_call("A new optimizer was built", built) if isinstance(loss, Finding) else loss
            return


def _has_shrunk(before: OptimizerState, now: OptimizerState) -> bool:
    return now.tensors < before.tensors or _count(now) < _count(before)


def _count(state: OptimizerState) -> float:
    return state.sizes.get(_COUNTER, 0.0)


def _loss(
    record: Step, before: OptimizerState | None, now: OptimizerState, expected: OptimizerState
) -> Finding | Suspect | None:
    def lost(seen: str, step: int = record.step) -> Finding:
        return found("resume", step, None, seen, _KEEP_STATE)

    filled = [key for key, size in expected.sizes.items() if size]
    named = f" ({some(filled)})" if filled else ""
    if not now.tensors and filled:
        how = "has lost its state" if before else "starts with no state"
        return lost(f"The optimizer {how}{named}. The reference's has it for {expected.tensors} tensors.")
    if before and now.tensors < before.tensors:
        return lost(f"The optimizer has lost its state{named} for {before.tensors - now.tensors} tensors.")
    if before and _count(now) < _count(before):
        # A count that is above zero again began that many updates ago.
        seen = f"The optimizer's state was reset: its `step` goes from {_count(before):g} back to {_count(now):g}."
        return lost(seen, record.step - 1 if _count(now) == 1 else record.step)
    emptied = [key for key in filled if now.sizes.get(key) == 0 and (before is None or before.sizes.get(key))]
    if emptied:  # in the one tensor that is looked at, that may also be an underflow
        seen = f"The optimizer's {some(emptied)} is zero in its smallest tensor, and the reference's is not."
        return Suspect(lost(seen), warn=False)
    return None
