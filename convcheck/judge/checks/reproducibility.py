"""Compares runs that must be identical: a repeat, a resumed run, and a case that declares `same_as`.

They must agree bit for bit. Under `deterministic: false`, they must agree within the bands.
"""

from __future__ import annotations

from collections.abc import Iterable

from convcheck.baseline.comparison import Comparison
from convcheck.core.findings import NotChecked, Verdicts, found
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.trace.events import Step
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import signals_of

RESUME = (
    "Save and restore all training state: the loss scaler, master weights, optimizer, scheduler, random number "
    "generators and position in the data."
)
# The fields to compare, in the order in which a step produces them. For a dict, the differing key follows the words.
_FIELD_WORDS = {
    "data": "the data",
    "scale": "the loss scale",
    "scaler": "the loss scaler's state",
    "loss": "the loss",
    "skipped": "whether the step is skipped",
    "groups": "the learning rate or another optimizer setting",
    "gradients": "the gradient of",
    "updates": "the update of",
    "buffers": "the buffer",
    "digests": "the final",
}


def check_reproducibility(evidence: Evidence) -> Verdicts:
    if (repeat := evidence.rerun(Purpose.REPEAT)) and (difference := _find_difference(evidence, repeat.ranks)):
        step, what = difference
        seen = f"Two runs of this case with identical settings differ in {what}."
        remedy = (
            "Seed every random number generator, and let nothing depend on the time, on thread timing or on files "
            "from an earlier run."
        )
        yield found("nondeterministic", step or None, None, seen, remedy)
    if (unbroken := evidence.rerun(Purpose.UNINTERRUPTED)) and (
        difference := _find_difference(evidence, unbroken.ranks)
    ):
        step, what = difference
        yield found("resume", step or None, None, f"The resumed run and an uninterrupted one differ in {what}.", RESUME)
    yield from _check_master_weights_restored(evidence.trace)
    if partner := evidence.rerun(Purpose.PARTNER):
        yield from _check_same_as(evidence, partner)


def _check_master_weights_restored(trace: Trace) -> Verdicts:
    for model in trace.models:
        masters = {name: tensor for name, tensor in model.tensors.items() if tensor.master}
        has_trained = any(step.step < model.step for step in trace.applied)
        if has_trained and masters and all(tensor.master_is_rounded for tensor in masters.values()):
            seen = "The fp32 master weights were not restored: they hold only values that half precision can represent."
            yield found("resume", model.step, next(iter(masters)), seen, RESUME)


def _check_same_as(evidence: Evidence, partner: Rerun) -> Verdicts:
    if not partner.ranks or not final_weights(partner.ranks):
        yield NotChecked("weights-differ", f"`{partner.case}`, the case in `same_as`, did not finish", due=True)
    elif final_weights(evidence.ranks) != final_weights(partner.ranks):
        difference = _find_difference(evidence, partner.ranks)
        if difference or evidence.deterministic:
            step, what = difference or (None, "the final weights")
            seen = f"This case does not end with the same weights as `{partner.case}`. The two first differ in {what}."
            yield found("weights-differ", step or None, None, seen, "Compare how the two cases are set up.")


def final_weights(ranks: list[Trace]) -> list[str]:
    """Return a digest of each optimizer's final weights. The list is empty if the run did not reach its last step."""
    return [record.digests["weights"] for record in ranks[0].records if record.digests]


def _find_difference(evidence: Evidence, other: list[Trace]) -> tuple[int, str] | None:
    if evidence.deterministic:
        return first_difference(evidence.ranks, other)
    return _first_difference_beyond_rounding(evidence, other)


def first_difference(ranks: list[Trace], other_ranks: list[Trace]) -> tuple[int, str] | None:
    """Return the first step at which two runs differ in any recorded bit, and what differs, in words.

    The step is 0 for a metric that was logged before the first step.
    """
    differences = []
    for a, b in zip(ranks, other_ranks, strict=False):
        for record, other in zip(a.records, b.records, strict=False):
            if what := _describe_difference(record, other, _FIELD_WORDS):
                differences.append((record.step, what))
                break
        for name, values in a.metrics.items():
            others = b.metrics.get(name, {})
            differences += [(x, name) for x in values if x in others and repr(values[x]) != repr(others[x])]
    return min(differences, key=lambda pair: pair[0], default=None)


def _first_difference_beyond_rounding(evidence: Evidence, other: list[Trace]) -> tuple[int, str] | None:
    """Compare the loss scale and the learning rates exactly, and the signals by bands centred on the other run."""
    last_step = evidence.steps
    differences = []
    for record, other_record in zip(evidence.trace.records, merged(other).records, strict=False):
        if what := _describe_difference(record, other_record, ("scale", "scaler", "groups")):
            differences.append((record.step, what))
            break
        if record.skipped != other_record.skipped:  # rounding can decide an overflow, so later steps differ
            last_step = record.step - 1
            break
    bands = evidence.bands(signals_of(other, evidence.steps))
    for departure in Comparison(evidence.signals, bands).departures:
        if departure.step <= last_step:
            differences.append((departure.step, f"{departure.signal.in_words}, by more than rounding explains"))
    return min(differences, key=lambda pair: pair[0], default=None)


def _describe_difference(record: Step, other: Step, fields: Iterable[str]) -> str | None:
    for field in fields:
        words, a, b = _FIELD_WORDS[field], getattr(record, field), getattr(other, field)
        if field == "digests" and not (a and b):  # a shorter rerun has its digests at an earlier step
            continue
        if repr(a) != repr(b):  # compared as text, so that NaN equals NaN
            if field != "data" and isinstance(a, dict):
                return f"{words} {next(name for name in a | b if repr(a.get(name)) != repr(b.get(name)))}"
            return words
    return None
