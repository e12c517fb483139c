"""A run's learning rates and other optimizer settings, beside the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Setting, Step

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


def setting_differences(evidence: Evidence) -> Iterator[SettingDifference]:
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
