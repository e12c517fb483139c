"""The case sees the reference's samples and targets, in any order within a step."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, some
from convcheck.judge.checks.first_divergence import causes_beyond, find_first_divergence
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Inputs, Step
from convcheck.trace.sketches import BY_SAMPLE, LABELS, SEVERAL_FORWARDS, is_integer, same_data, shape_of

Batch = dict[str, Inputs]


@dataclass(frozen=True)
class Difference:
    seen: str
    certain: bool
    """False where the same data may only be written otherwise, such as pixels that the model scales by itself."""
    expected: str | None = None
    of_targets: bool = False


@dataclass
class Compared:
    inputs: bool = False
    """Whether any input could be compared."""
    targets: bool = False
    """Whether there are targets, and all could be compared."""
    differences: list[Difference] = field(default_factory=list)


def compare(record: Step, expected: Step, same_layout: bool = False) -> Compared:
    """In another layout, each rank may compute the loss of all ranks' samples, so labels need not add up."""
    compared = Compared()
    # Of several forwards one is sketched, which may be an evaluation or a part of the batch.
    same_forward = record.notes.get(SEVERAL_FORWARDS) == expected.notes.get(SEVERAL_FORWARDS)
    for ours, theirs in _of_each_shape(record.data, expected.data):
        compared.inputs = True
        if difference := _of_inputs(ours, theirs):
            compared.differences.append(replace(difference, certain=difference.certain and same_forward))
    same_inputs = compared.inputs and not compared.differences

    kinds = [key for key in record.targets | expected.targets if not key.endswith(BY_SAMPLE)]
    shared = [key for key in kinds if _comparable(key, record.targets, expected.targets)]
    compared.targets = bool(kinds) and shared == kinds
    for key in shared:
        if difference := _of_targets(key, record.targets, expected.targets, same_inputs):
            compared.differences.append(difference)
    for key in kinds if same_layout else ():
        if key not in shared and (difference := _of_label_counts(key, record.targets, expected.targets)):
            compared.differences.append(difference)
    return compared


def _by_shape(batch: Batch) -> dict[str, Batch]:
    shapes: dict[str, Batch] = {}
    for key, inputs in batch.items():
        shapes.setdefault(shape_of(key), {})[key] = inputs
    return shapes


def _of_each_shape(seen: Batch, wanted: Batch) -> list[tuple[Batch, Batch]]:
    """Neither dtypes nor the order of arguments need agree, so inputs are told apart by their shapes alone."""
    ours = _by_shape(seen)
    theirs = {shape: batch for shape, batch in _by_shape(wanted).items() if any(x.exact for x in batch.values())}
    if not all(x.exact for x in wanted.values()):  # what depends on the weights may have any shape
        ours = {shape: batch for shape, batch in ours.items() if shape in theirs}
    # Where padding varies, the shapes themselves depend on how the batch is split.
    if not (ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys()):
        return []
    if len(ours) != len(theirs) and _least_rows(ours) != _least_rows(theirs):
        return []
    return [(ours[shape], theirs[shape]) for shape in sorted(ours.keys() & theirs.keys())]


def _least_rows(shapes: dict[str, Batch]) -> int:
    return min((x.rows for batch in shapes.values() for x in batch.values()), default=0)


def _of_inputs(ours: Batch, theirs: Batch) -> Difference | None:
    left, unmatched = dict(ours), []
    for key, wanted in theirs.items():
        if wanted.exact:
            # The key says what rounding to allow, and a float's allows more.
            alike = (
                x for x in sorted(left, key=key.__ne__) if same_data(x if is_integer(key) else key, left[x], wanted)
            )
            if match := next(alike, None):
                del left[match]
            else:
                unmatched.append(key)
    if not unmatched or len(left) <= sum(not x.exact for x in theirs.values()):  # it is only given fewer inputs
        return None
    if len(ours) != len(theirs) and same_data("", _total(ours), _total(theirs)):  # a list of samples, split otherwise
        return None
    key = unmatched[0]
    rows, wanted_rows = left.get(key, next(iter(left.values()))).rows, theirs[key].rows
    # Older baselines have only the first input of each kind and shape.
    certain = key in left and (ours.keys() == theirs.keys() or not any("#" in x for x in theirs))
    if rows != wanted_rows:
        counts = f"The step trains on {rows} samples, and the reference's on {wanted_rows}."
        return Difference(counts, certain, f"{wanted_rows} samples")
    return Difference("The model is given other samples than the reference's at this step.", certain)


def _total(batch: Batch) -> Inputs:
    sums = [sum(column) for column in zip(*(x.sketch for x in batch.values()), strict=True)]
    return Inputs(rows=sum(x.rows for x in batch.values()), sketch=sums)


def _comparable(key: str, ours: Batch, theirs: Batch) -> bool:
    """With another number of targets, one of the runs may compute a part of its loss by hand."""
    if key not in ours or key not in theirs or not theirs[key].exact:
        return False
    return ours[key].rows == theirs[key].rows or (key.endswith(LABELS) and ours[key].sketch == theirs[key].sketch)


def _of_label_counts(key: str, ours: Batch, theirs: Batch) -> Difference | None:
    """It is never certain: a mask may be applied to the targets in one run, and to the loss in the other."""
    if not key.endswith(LABELS) or key not in ours or key not in theirs or not theirs[key].exact:
        return None
    counted, wanted = ours[key].sketch[0], theirs[key].sketch[0]
    if counted == wanted:
        return None
    seen = f"The loss counts {counted:.0f} {key} at this step, and the reference's {wanted:.0f}."
    return Difference(seen, certain=False, expected=f"{wanted:.0f} {key}", of_targets=True)


def _of_targets(key: str, ours: Batch, theirs: Batch, same_inputs: bool) -> Difference | None:
    if not same_data(key, ours[key], theirs[key]):
        if difference := _of_label_counts(key, ours, theirs):
            return difference
        seen = f"The loss is given other {key} than the reference's at this step."
        return Difference(seen, certain=key.endswith(LABELS), of_targets=True)
    paired = key + BY_SAMPLE
    if same_inputs and _comparable(paired, ours, theirs) and not same_data(paired, ours[paired], theirs[paired]):
        # The outputs may have been put in that order too, as by a transpose.
        seen = f"The {key} are not paired with the same samples as in the reference."
        return Difference(seen, certain=False, of_targets=True)
    return None


_SHOWS_WITHIN = 2
"""Steps. Other data move the loss or the gradients at once, so what leaves its band later has another cause."""
_OF_INPUTS = "Use the reference's seed, sampler and global batch; ranks must split that batch between them."
_OF_TARGETS = "Check how targets are made, shifted, masked and shuffled: each must stay with its own sample."


def check_data(evidence: Evidence) -> Verdicts:
    same_layout = not evidence.other_layout
    steps = [(x.step, compare(x, expected, same_layout)) for x, expected in evidence.paired if not x.optimizer]
    differences = [(step, difference) for step, compared in steps for difference in compared.differences]
    if differences and not differences[0][1].certain and _shows(evidence, differences[0][0]):
        yield Suspect(_finding(*differences[0]), warn=False)
    elif certain := next((x for x in differences if x[1].certain), None):
        finding = _finding(*certain)
        if _parted_on_same_data(evidence, dict(steps), certain[0]):
            yield Suspect(finding, cannot_explain=causes_beyond(evidence, None))
        else:
            yield finding
    elif any(compared.inputs for _, compared in steps):
        if inexact := _inexact(evidence):
            yield NotChecked("some of the data", f"these inputs depend on the weights or on rounding: {some(inexact)}")
    elif _inexact(evidence):
        yield NotChecked("data", "the model's inputs depend on the weights or on rounding")
    else:
        yield NotChecked("data", "the model's inputs were not seen, or have other shapes than the reference's")


def _inexact(evidence: Evidence) -> list[str]:
    return sorted({key for record in evidence.reference.steps for key, x in record.data.items() if not x.exact})


def _parted_on_same_data(evidence: Evidence, steps: dict[int, Compared], before: int) -> bool:
    """Then later data are not the cause, and may be an effect, as a carried state or a sampled action is."""
    first = find_first_divergence(evidence)
    there = steps.get(first.step) if first and first.step < before else None
    return there is not None and there.inputs and not there.differences


def _shows(evidence: Evidence, step: int) -> bool:
    first = evidence.comparison.first
    return first is not None and step <= first.step <= step + _SHOWS_WITHIN


def _finding(step: int, difference: Difference) -> Finding:
    remedy = _OF_TARGETS if difference.of_targets else _OF_INPUTS
    return found("data", step, None, difference.seen, remedy, expected=difference.expected)
