"""Checks that each step trains on the reference's inputs and targets, in any order within the step.

Batches are compared by their sketches, a few sums that rounding barely changes (see trace/sketches.py).
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, some
from convcheck.judge.checks.first_departure import causes_beyond, find_first_departure
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Inputs, Step
from convcheck.trace.sketches import BY_SAMPLE, SEVERAL_FORWARDS, InputKey, holds_labels, same_inputs, same_targets

_EFFECT_WITHIN_STEPS = 2
"""Different data change the loss or the gradients at once, so a signal that departs later has another cause."""

InputBatch = dict[InputKey, Inputs]
TargetBatch = dict[str, Inputs]


@dataclass(frozen=True)
class DataDifference:
    seen: str
    certain: bool
    """False if these may be the same data in another form, such as pixels that the model itself normalises."""
    expected: str | None = None
    of_targets: bool = False


@dataclass
class BatchComparison:
    inputs: bool = False
    """Whether any input could be compared."""
    targets: bool = False
    """Whether there are targets, and each of them matches or could be compared."""
    differences: list[DataDifference] = field(default_factory=list)


def check_data(evidence: Evidence) -> Verdicts:
    same_layout = not evidence.other_layout
    steps = [(x.step, compare_batches(x, expected, same_layout)) for x, expected in evidence.paired if not x.optimizer]
    differences = [(step, difference) for step, compared in steps for difference in compared.differences]
    inexact = sorted({key for record in evidence.reference.steps for key, x in record.data.items() if not x.exact})
    if differences and not differences[0][1].certain and _departs_soon_after(differences[0][0], evidence):
        yield Suspect(_as_finding(*differences[0]), warn=False)
    elif certain := next((x for x in differences if x[1].certain), None):
        finding = _as_finding(*certain)
        if _diverged_earlier_on_same_data(certain[0], dict(steps), evidence):
            # The later data may be an effect of the divergence, as a carried state or a sampled action is.
            yield Suspect(finding, cannot_explain=causes_beyond(evidence, None))
        else:
            yield finding
    elif evidence.noise and evidence.noise.batches:
        check = "some of the data" if any(compared.inputs for _, compared in steps) else "data"
        yield NotChecked(check, "two runs of the reference train on different batches")
    elif any(compared.inputs for _, compared in steps):
        if inexact:
            reason = f"the inputs with these sample shapes depend on the weights or on rounding: {some(inexact)}"
            yield NotChecked("some of the data", reason)
    elif inexact:
        yield NotChecked("data", "the model's inputs depend on its weights or on rounding, so they cannot be compared")
    else:
        yield NotChecked("data", "the model's inputs were not recorded, or their shapes differ from the reference's")


def _departs_soon_after(step: int, evidence: Evidence) -> bool:
    first = evidence.comparison.first
    return first is not None and step <= first.step <= step + _EFFECT_WITHIN_STEPS


def _diverged_earlier_on_same_data(step: int, comparisons: dict[int, BatchComparison], evidence: Evidence) -> bool:
    first = find_first_departure(evidence)
    at_divergence = comparisons.get(first.step) if first and first.step < step else None
    return at_divergence is not None and at_divergence.inputs and not at_divergence.differences


def _as_finding(step: int, difference: DataDifference) -> Finding:
    if difference.of_targets:
        remedy = "Check how the targets are built, shifted, masked and shuffled. Each must stay with its own sample."
    else:
        remedy = "Use the reference's seed, sampler and global batch size. Ranks must split that batch between them."
    return found("data", step, None, difference.seen, remedy, expected=difference.expected)


def compare_batches(record: Step, expected: Step, same_layout: bool = False) -> BatchComparison:
    """Compare one step's inputs and targets with the reference's.

    Labels are counted only if both runs split the batch in the same way. Otherwise each rank may compute the loss over
    all ranks' samples, and the counts need not add up.
    """
    compared = BatchComparison()
    # If a step has several forward passes, only one is sketched, and it may be an evaluation or part of the batch.
    same_forward = record.notes.get(SEVERAL_FORWARDS) == expected.notes.get(SEVERAL_FORWARDS)
    for inputs, expected_inputs in _pair_by_shape(record, expected):
        compared.inputs = True
        if difference := _compare_inputs(inputs, expected_inputs):
            compared.differences.append(replace(difference, certain=difference.certain and same_forward))
    inputs_agree = compared.inputs and not compared.differences

    kinds = [key for key in record.targets | expected.targets if not key.endswith(BY_SAMPLE)]
    comparable = [key for key in kinds if _are_comparable(key, record.targets, expected.targets)]
    # Targets that rounding may change cannot be held to the reference's, but they are known if they do match.
    known = [key for key in kinds if key in comparable or _are_identical(key, record.targets, expected.targets)]
    compared.targets = bool(kinds) and known == kinds
    for key in comparable:
        if difference := _compare_targets(key, record.targets, expected.targets, inputs_agree):
            compared.differences.append(difference)
    for key in kinds if same_layout else ():
        if key not in comparable and (difference := _compare_label_counts(key, record.targets, expected.targets)):
            compared.differences.append(difference)
    return compared


def _group_by_shape(record: Step) -> dict[tuple[int, ...], InputBatch]:
    groups: dict[tuple[int, ...], InputBatch] = {}
    for text, inputs in record.data.items():
        key = InputKey.parse(text)
        groups.setdefault(key.shape, {})[key] = inputs
    return groups


def _pair_by_shape(record: Step, reference: Step) -> list[tuple[InputBatch, InputBatch]]:
    """Pair inputs by the shape of one sample alone, since their dtypes and the order of arguments may differ."""
    actual = _group_by_shape(record)
    expected = {shape: x for shape, x in _group_by_shape(reference).items() if any(y.exact for y in x.values())}
    if not all(x.exact for x in reference.data.values()):  # an input that depends on the weights may have any shape
        actual = {shape: batch for shape, batch in actual.items() if shape in expected}
    # With dynamic padding, the shapes themselves depend on how the batch is split.
    if not (actual.keys() <= expected.keys() or expected.keys() <= actual.keys()):
        return []
    if len(actual) != len(expected) and _fewest_rows(actual) != _fewest_rows(expected):
        return []
    return [(actual[shape], expected[shape]) for shape in sorted(actual.keys() & expected.keys())]


def _fewest_rows(groups: dict[tuple[int, ...], InputBatch]) -> int:
    return min((x.rows for batch in groups.values() for x in batch.values()), default=0)


def _compare_inputs(actual: InputBatch, expected: InputBatch) -> DataDifference | None:
    """Match the inputs of one shape in any order, and describe the first of the reference's that has no match."""
    unused, unmatched = dict(actual), []
    for key, wanted in expected.items():
        if not wanted.exact:
            continue
        candidates = sorted(unused, key=lambda x: x != key)
        if match := next((x for x in candidates if same_inputs(unused[x], wanted, x.is_float or key.is_float)), None):
            del unused[match]
        else:
            unmatched.append(key)
    if not unmatched or len(unused) <= sum(not x.exact for x in expected.values()):
        return None  # the model is only given fewer arguments
    if len(actual) != len(expected) and same_inputs(_add_up(actual), _add_up(expected), is_float=True):
        return None  # the same list of samples, split differently
    key = unmatched[0]
    # If the reference has several inputs of one kind and this run's keys differ, the inputs may not correspond.
    certain = key in unused and (actual.keys() == expected.keys() or not any(x.index for x in expected))
    rows, expected_rows = unused.get(key, next(iter(unused.values()))).rows, expected[key].rows
    if rows != expected_rows:
        seen = f"This step trains on {rows} samples, but the reference trains on {expected_rows}."
        return DataDifference(seen, certain, f"{expected_rows} samples")
    return DataDifference("At this step, the model's input samples differ from the reference's.", certain)


def _add_up(batch: InputBatch) -> Inputs:
    sums = [sum(column) for column in zip(*(x.sketch for x in batch.values()), strict=True)]
    return Inputs(rows=sum(x.rows for x in batch.values()), sketch=sums)


def _are_comparable(key: str, actual: TargetBatch, expected: TargetBatch) -> bool:
    """Different numbers of targets are not comparable, since one run may compute a part of its loss by hand."""
    if key not in actual or key not in expected or not expected[key].exact:
        return False
    same_labels = holds_labels(key) and actual[key].sketch == expected[key].sketch
    return actual[key].rows == expected[key].rows or same_labels


def _are_identical(key: str, actual: TargetBatch, expected: TargetBatch) -> bool:
    return key in actual and key in expected and actual[key].sketch == expected[key].sketch


def _compare_targets(key: str, actual: TargetBatch, expected: TargetBatch, inputs_agree: bool) -> DataDifference | None:
    if not same_targets(key, actual[key], expected[key]):
        seen = f"At this step, the {key} that are passed to the loss differ from the reference's."
        other_values = DataDifference(seen, certain=holds_labels(key), of_targets=True)
        return _compare_label_counts(key, actual, expected) or other_values
    pairing = key + BY_SAMPLE
    if not inputs_agree or not _are_comparable(pairing, actual, expected):
        return None
    if same_targets(pairing, actual[pairing], expected[pairing]):
        return None
    # This is not certain, because the outputs may have been reordered in the same way, as by a transpose.
    seen = f"The {key} are the reference's, but they are paired with different samples."
    return DataDifference(seen, certain=False, of_targets=True)


def _compare_label_counts(key: str, actual: TargetBatch, expected: TargetBatch) -> DataDifference | None:
    if not holds_labels(key) or key not in actual or key not in expected or not expected[key].exact:
        return None
    count, expected_count = actual[key].sketch[0], expected[key].sketch[0]
    if count == expected_count:
        return None
    # This is not certain, because one run may mask its targets where the other masks its loss.
    seen = f"At this step, the loss covers {count:.0f} {key}, but the reference's covers {expected_count:.0f}."
    return DataDifference(seen, certain=False, expected=f"{expected_count:.0f} {key}", of_targets=True)
