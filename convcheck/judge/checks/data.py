"""The case sees the reference's samples and targets, in any order within a step."""

from __future__ import annotations

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, some
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.batches import Compared, Difference, compare
from convcheck.judge.facts.parting import causes_beyond, parting

_SHOWS_WITHIN = 2
"""Steps. Other data move the loss or the gradients at once, so what leaves its band later has another cause."""
_OF_INPUTS = "Use the reference's seed, sampler and global batch; ranks must split that batch between them."
_OF_TARGETS = "Check how targets are made, shifted, masked and shuffled: each must stay with its own sample."


def check(evidence: Evidence) -> Verdicts:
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
    first = parting(evidence)
    there = steps.get(first.step) if first and first.step < before else None
    return there is not None and there.inputs and not there.differences


def _shows(evidence: Evidence, step: int) -> bool:
    first = evidence.comparison.first
    return first is not None and step <= first.step <= step + _SHOWS_WITHIN


def _finding(step: int, difference: Difference) -> Finding:
    remedy = _OF_TARGETS if difference.of_targets else _OF_INPUTS
    return found("data", step, None, difference.seen, remedy, expected=difference.expected)
