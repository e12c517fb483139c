"""Checks the optimizer against the reference's: its learning rates and settings, its state, and how often it steps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, some
from convcheck.judge.checks.first_departure import Phase, causes_beyond
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import FORCED_AMP, OptimizerState, Setting, Step
from convcheck.trace.reader import Trace

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-15
"""A learning rate may be stored in an fp32 tensor, and a schedule may end a rounding error away from zero."""
_LEAST_STUCK_STEPS = 3
"""A rate is stuck if it is constant for this many steps. Two equal rates may come from a schedule that lags a step."""


@dataclass(frozen=True)
class SettingValue:
    """One setting of one parameter group at one applied step, with the reference's values for it.

    After a skipped step, the reference has two candidate values, since a scheduler may count steps or applied updates.
    """

    key: str
    tensor: str
    """The name of a tensor in the group, which identifies the group in messages."""
    record: Step
    group: int
    """The index of the reference's group."""
    actual: Setting
    at_same_step: Setting
    after_same_updates: Setting

    @property
    def is_categorical(self) -> bool:
        """Whether the value is a string or None, which may select another algorithm or only another implementation."""
        return any(x is None or isinstance(x, str) for x in (self.actual, self.at_same_step))

    @property
    def as_at_same_step(self) -> bool:
        return are_equal(self.actual, self.at_same_step)

    @property
    def as_after_same_updates(self) -> bool:
        return are_equal(self.actual, self.after_same_updates)


@dataclass(frozen=True)
class SettingDifference:
    first: SettingValue
    expected: str
    only_ahead: bool
    """Whether the setting equals the reference's at every step, and differs only by advancing on skipped steps."""
    stuck: bool
    """Whether the setting stays constant from then on, while the reference's changes."""

    def __str__(self) -> str:
        setting = "The learning rate" if self.first.key == "lr" else f"The optimizer's `{self.first.key}`"
        return (
            f"{setting} is {_format_setting(self.first.actual)} in the parameter group of {self.first.tensor}, "
            f"but {self.expected} in the reference."
        )


def check_settings(evidence: Evidence) -> Verdicts:
    for key in evidence.required_baseline.adaptive_settings:
        reason = f"`{key}` adapts to the loss or the gradients, so only the updates were compared with the reference's"
        yield NotChecked("schedule" if key == "lr" else f"the optimizer's `{key}`", reason)
    # The program cannot see the steps that convcheck's own scaler skips, so its scheduler cannot wait for them.
    can_see_skips = FORCED_AMP not in evidence.trace.notes or any(x.scaler for x in evidence.trace.records)
    for difference in find_setting_differences(evidence):
        if difference.only_ahead:
            if (
                difference.first.key == "lr"
                and can_see_skips
                and len(evidence.trace.applied) < len(evidence.trace.steps)
            ):
                seen = "The learning rate scheduler advances on skipped steps, so the rates of those steps go unused."
                remedy = "This is common and mild. To avoid it, step the scheduler only if the loss scale did not fall."
                yield found("schedule", difference.first.record.step, None, seen, remedy, severity="warning")
        elif difference.first.is_categorical:
            yield Suspect(_as_finding(difference, evidence), cannot_explain=causes_beyond(evidence, Phase.UPDATE))
        else:
            yield _as_finding(difference, evidence)
    for model, expected in zip(evidence.trace.models, evidence.reference.models, strict=False):
        if model.optimizer == expected.optimizer and model.optimizer_class != expected.optimizer_class:
            seen = f"The optimizer is {model.optimizer_class}, but the reference's is {expected.optimizer_class}."
            remedy = "Check that both optimizers compute the same update."
            finding = found("settings", model.step, None, seen, remedy, expected=expected.optimizer_class)
            finding = finding.at_call("It was built", model.built)
            yield Suspect(finding, cannot_explain=causes_beyond(evidence, Phase.UPDATE))


def _as_finding(difference: SettingDifference, evidence: Evidence) -> Finding:
    first, seen = difference.first, str(difference)
    if first.key != "lr":
        cause, remedy = "settings", "Use the reference's value. If this is deliberate, declare `intended: [settings]`."
    elif difference.stuck and "schedule" not in evidence.intended:
        cause, seen = "stale-scheduler", f"{seen} It stays constant from here on, while the reference's changes."
        remedy = "Build the scheduler from the optimizer that steps, after anything that replaces its parameter groups."
    else:
        cause = "schedule"
        remedy = (
            "Use the reference's learning rate and schedule, and step the scheduler once per update. If the "
            "difference is deliberate, declare `intended: [schedule]`."
        )
    return found(cause, first.record.step, first.tensor, seen, remedy, expected=difference.expected)


def find_setting_differences(evidence: Evidence) -> Iterator[SettingDifference]:
    """Yield the first difference in each setting, beginning with the learning rate."""
    all_values = [x for x in setting_values(evidence) if x.key not in evidence.required_baseline.adaptive_settings]
    for key in dict.fromkeys(["lr", *(value.key for value in all_values)]):
        values = [value for value in all_values if value.key == key]
        by_update = next((x for x in values if not x.as_after_same_updates), None)
        if by_update is None:
            continue
        by_step = next((x for x in values if not x.as_at_same_step), None)
        # The setting is wrong once it has failed to match the reference both by step and by number of updates.
        first = max(by_step or by_update, by_update, key=lambda value: value.record.step)
        expected = first.at_same_step if first is by_step else first.after_same_updates
        later = [x for x in values if x.tensor == first.tensor and x.record.step >= first.record.step - 1]
        is_constant = len({repr(x.actual) for x in later}) == 1 and len(later) >= _LEAST_STUCK_STEPS
        stuck = is_constant and len({repr(x.after_same_updates) for x in later}) > 1
        yield SettingDifference(first, _format_setting(expected), only_ahead=by_step is None, stuck=stuck)


def setting_values(evidence: Evidence) -> Iterator[SettingValue]:
    """Yield every setting that both runs have, for each parameter group at each applied step.

    An entry that the optimizer itself writes is its state and not a setting, unless it is the learning rate.
    """
    if evidence.baseline is None:
        return
    estimates = {key for x in (*evidence.trace.records, *evidence.reference.records) for key in x.estimates} - {"lr"}
    groups = _pair_groups(evidence)
    applied = [x for x in evidence.reference.records if not x.skipped]
    reference_records = {key[0]: [x for x in applied if x.optimizer == key[0]] for key in groups}
    updates: Counter[int] = Counter()
    for record, same_step in evidence.paired:
        if record.skipped or not reference_records.get(record.optimizer):
            continue
        updates[record.optimizer] += 1
        same_updates = reference_records[record.optimizer][: updates[record.optimizer]][-1]
        for (optimizer, group, expected), tensor in groups.items():
            if optimizer != record.optimizer or group >= len(record.groups) or expected >= len(same_updates.groups):
                continue
            actual, by_update = record.groups[group], same_updates.groups[expected]
            if evidence.reference_skips and updates[optimizer] > len(reference_records[optimizer]):
                by_update = actual  # the reference never made this many updates
            by_step = same_step.groups[min(expected, len(same_step.groups) - 1)]
            for key in (key for key in by_step if key in actual and key in by_update and key not in estimates):
                yield SettingValue(key, tensor, record, expected, actual[key], by_step[key], by_update[key])


def _pair_groups(evidence: Evidence) -> dict[tuple[int, int, int], str]:
    """Map (optimizer, this run's group, the reference's group) to a tensor that is in both groups.

    Pairing groups by their tensors makes their order and their number irrelevant.
    """
    tensors = evidence.trace.tensors
    pairs: dict[tuple[int, int, int], str] = {}
    for name, (optimizer, expected) in evidence.reference.tensors.items():
        if name in tensors and expected.group is not None and (group := tensors[name][1].group) is not None:
            pairs.setdefault((optimizer, group, expected.group), name)
    return pairs


def are_equal(a: Setting, b: Setting) -> bool:
    if a is None or b is None or isinstance(a, str) or isinstance(b, str):
        return a == b or not (a or b)  # None, False and 0 all switch an option off
    if isinstance(a, list) or isinstance(b, list):
        return isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and all(map(are_equal, a, b))
    return math.isclose(a, b, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE)


def _format_setting(value: Setting) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def check_optimizer_steps(evidence: Evidence) -> Verdicts:
    """Check that each optimizer steps once per backward pass and keeps its state, if the reference's does."""
    classes = {(x.optimizer, x.optimizer_class) for x in evidence.reference.models}
    for optimizer in dict.fromkeys(x.optimizer for x in evidence.trace.models):
        second = _find_second_step(evidence.trace, optimizer)
        if second and not _find_second_step(evidence.reference, optimizer):
            seen = "The optimizer steps twice after one backward pass, but the reference's steps once."
            remedy = "Remove one call: scaler.step(optimizer) already calls optimizer.step(), as most frameworks do."
            finding = found("update-scale", second.step, None, seen, remedy, expected="one step")
            yield finding.at_call("The second call is", second.calls.get("step"))
        # Another optimizer class may keep its state under other keys, or in an optimizer that it wraps.
        if all((optimizer, x.optimizer_class) in classes for x in evidence.trace.models if x.optimizer == optimizer):
            yield from _check_state_is_kept(evidence, optimizer)


def _find_second_step(trace: Trace, optimizer: int) -> Step | None:
    """Find a step that follows the previous one with no backward pass in between.

    The previous step must have had one, since a program that uses autograd.grad has no recorded backward pass at all.
    """
    backwards, previous_had_backward = 0, False
    for record in trace.records:
        backwards += record.backwards
        if record.optimizer == optimizer:
            if previous_had_backward and not backwards and not record.skipped:
                return record
            backwards, previous_had_backward = 0, bool(backwards) and not record.skipped
    return None


def _check_state_is_kept(evidence: Evidence, optimizer: int) -> Verdicts:
    def collect_states(trace: Trace) -> list[tuple[Step, OptimizerState]]:
        return [(x, x.state) for x in trace.records if x.optimizer == optimizer and not x.skipped and x.state]

    actual, reference = collect_states(evidence.trace), collect_states(evidence.reference)
    expected = [state for _, state in reference]
    index_of_step = {record.step: index for index, (record, _) in reversed(list(enumerate(reference)))}
    for count, (record, state) in enumerate(actual[: len(expected)]):
        # The reference may reset its state on purpose, at the same step or after the same number of updates.
        indices = {count, index_of_step.get(record.step, count)}
        if any(not expected[i].tensors or (i and _was_reset(expected[i - 1], expected[i])) for i in indices):
            continue
        previous = actual[count - 1][1] if count else None
        if lost := _find_lost_state(record.step, previous, state, expected[count]):
            rebuilt = (x for x in evidence.trace.models if x.rebuilt and x.optimizer == optimizer)
            built = next((x.built for x in rebuilt if x.step == record.step), None)
            yield lost.at_call("A new optimizer was built", built) if isinstance(lost, Finding) else lost
            return


def _was_reset(previous: OptimizerState, state: OptimizerState) -> bool:
    return state.tensors < previous.tensors or state.step_count < previous.step_count


def _find_lost_state(
    step: int, previous: OptimizerState | None, state: OptimizerState, expected: OptimizerState
) -> Finding | Suspect | None:
    remedy = "Keep one optimizer for the whole run. After a resume or a rebuild, load the optimizer's state_dict too."
    keys = [key for key, size in expected.sizes.items() if size]
    listed = f" ({some(keys)})" if keys else ""
    if not state.tensors and keys:
        problem = "has lost its state" if previous else "starts with no state"
        seen = f"The optimizer {problem}{listed}, but the reference's has state for {expected.tensors} tensors."
        return found("resume", step, None, seen, remedy)
    if previous and state.tensors < previous.tensors:
        seen = f"The optimizer has lost its state{listed} for {previous.tensors - state.tensors} tensors."
        return found("resume", step, None, seen, remedy)
    if previous and state.step_count < previous.step_count:
        counts = f"from {previous.step_count:g} to {state.step_count:g}"
        seen = f"The optimizer's state was reset: its step count falls {counts}."
        # A count of 1 means that the reset came before the previous update.
        return found("resume", step - 1 if state.step_count == 1 else step, None, seen, remedy)
    zeroed = [key for key in keys if state.sizes.get(key) == 0 and (previous is None or previous.sizes.get(key))]
    if zeroed:  # only the smallest tensor is measured, and its state may merely have underflowed
        seen = f"The optimizer's {some(zeroed)} is zero for its smallest tensor, but the reference's is not."
        return Suspect(found("resume", step, None, seen, remedy), warn=False)
    return None
