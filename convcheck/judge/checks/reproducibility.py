"""Compares runs that should be identical: a repeat, a resumed run, and a case that declares `same_as`.

They must agree bit for bit. If the program does not repeat, a resumed run and `same_as` need agree only within the
bands, and so does a repeat under `deterministic: false`. Noise of rounding's size fails only `repeat: true`.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from convcheck.baseline.bands import MOST_WIDENING
from convcheck.baseline.calibration import start_differently, with_inexact
from convcheck.baseline.comparison import Comparison
from convcheck.core.findings import NotChecked, Verdicts, found
from convcheck.judge.checks.data import compare_batches
from convcheck.judge.checks.model import find_other_starting_weights
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.trace.events import NONDETERMINISTIC, Step
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import signals_of

_FIND_NOISE = "Look for a seed from the time or the operating system, a race between threads, or a leftover file."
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
    if repeat := evidence.rerun(Purpose.REPEAT):
        yield from _check_required_repeat(evidence, repeat)
    if second := evidence.rerun(Purpose.NOISE):
        yield from _check_noise_explains_failure(evidence, second)
    if unbroken := evidence.rerun(Purpose.UNINTERRUPTED):
        yield from _check_resume(evidence, unbroken)
    yield from _check_master_weights_restored(evidence.trace)
    if partner := evidence.rerun(Purpose.PARTNER):
        yield from _check_same_as(evidence, partner)


def _check_required_repeat(evidence: Evidence, repeat: Rerun) -> Verdicts:
    if difference := _find_difference(evidence, repeat.ranks, exact=evidence.deterministic):
        step, what = difference
        seen = f"The case has `repeat: true`, but two runs with identical settings differ in {what}."
        operators = evidence.trace.notes.get(NONDETERMINISTIC)
        remedy = f"Avoid {operators}, for which torch has no deterministic kernel." if operators else _FIND_NOISE
        yield found("nondeterministic", step or None, None, seen, f"{remedy} To allow the noise, remove `repeat:`.")


def _check_noise_explains_failure(evidence: Evidence, second: Rerun) -> Verdicts:
    """Blame noise if the case differs from its own second run where it differs from the reference."""
    if evidence.baseline and (difference := _find_large_noise(evidence, second)):
        step, what = difference
        seen = f"Two runs of this case with identical settings differ in {what}, and the baseline has no such noise."
        remedy = f"{_FIND_NOISE} In a suite, refresh the baseline if the reference now has this noise too."
        yield found("nondeterministic", step, None, seen, remedy)


def _find_large_noise(evidence: Evidence, second: Rerun) -> tuple[int, str] | None:
    trace, other = evidence.trace, merged(second.ranks)
    starts_apart = find_other_starting_weights(evidence) and start_differently(trace, other)
    if starts_apart and "starting-weights" not in evidence.intended:
        return 1, "the starting weights"
    batches = (x.data | x.targets for x in evidence.reference.steps)
    other = with_inexact(other, {key for batch in batches for key, x in batch.items() if not x.exact})
    first = evidence.comparison.first
    for record, other_record in zip(trace.steps, other.steps, strict=False):
        if "data" not in evidence.intended and any(
            x.certain for x in compare_batches(record, other_record).differences
        ):
            return record.step, "the data"
        if record.skipped != other_record.skipped:  # rounding can decide an overflow, so later steps differ
            break
        if first and first.step == record.step:
            is_apart = _widening_at_departure(evidence, first.step) > MOST_WIDENING
            return (first.step, f"{first.signal.in_words}, by more than rounding explains") if is_apart else None
    return None


def _widening_at_departure(evidence: Evidence, step: int) -> float:
    """Return the median factor by which the bands would have to widen, over the signals that depart at that step."""
    departing, factors = (x.signal for x in evidence.comparison.departures if x.step == step), evidence.widening
    return float(np.median([factors[x][step - 1] if x in factors else 1 for x in departing]))


def _check_resume(evidence: Evidence, unbroken: Rerun) -> Verdicts:
    if difference := _find_difference(evidence, unbroken.ranks, exact=_compares_bits(evidence)):
        step, what = difference
        yield found("resume", step or None, None, f"The resumed run and an uninterrupted one differ in {what}.", RESUME)
    elif evidence.deterministic and first_difference(evidence.ranks, unbroken.ranks):
        yield _bits_not_compared("resume", evidence)


def _compares_bits(evidence: Evidence) -> bool:
    """Whether a difference in the last bit means anything. It does not if identical runs differ too."""
    second = evidence.rerun(Purpose.NOISE)
    is_noisy = evidence.noise or (second and first_difference(evidence.ranks, second.ranks))
    return evidence.deterministic and not is_noisy


def _bits_not_compared(check: str, evidence: Evidence) -> NotChecked:
    compared = "the runs were compared within the bands" if evidence.comparison.bands else "there are no bands"
    return NotChecked(f"{check}, bit for bit", f"identical runs of this program differ too, and {compared}")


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
        exact = _compares_bits(evidence)
        if (difference := _find_difference(evidence, partner.ranks, exact)) or exact:
            step, what = difference or (None, "the final weights")
            seen = f"This case does not end with the same weights as `{partner.case}`. The two first differ in {what}."
            yield found("weights-differ", step or None, None, seen, "Compare how the two cases are set up.")
        elif evidence.deterministic:
            yield _bits_not_compared("weights-differ", evidence)


def final_weights(ranks: list[Trace]) -> list[str]:
    """Return a digest of each optimizer's final weights. The list is empty if the run did not reach its last step."""
    return [record.digests["weights"] for record in ranks[0].records if record.digests]


def _find_difference(evidence: Evidence, other: list[Trace], exact: bool) -> tuple[int, str] | None:
    return first_difference(evidence.ranks, other) if exact else _first_difference_beyond_rounding(evidence, other)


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
    has_estimates = any(x.estimates for x in evidence.trace.records)  # rounding moves those, as it moves Prodigy's `d`
    differences, fields = [], ["scale", "scaler", *([] if has_estimates else ["groups"])]
    if second := evidence.rerun(Purpose.NOISE):  # a rate that adapts to the loss or the gradients is noisy too
        pairs = list(zip(evidence.trace.records, merged(second.ranks).records, strict=False))
        fields = [x for x in fields if not any(_describe_difference(a, b, [x]) for a, b in pairs)]
    for record, other_record in zip(evidence.trace.records, merged(other).records, strict=False):
        if what := _describe_difference(record, other_record, fields):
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
        # Values are compared as text, so that NaN equals NaN. The order of a dict's tensors may change between runs.
        if isinstance(a, dict):
            if differing := [name for name in a | b if repr(a.get(name)) != repr(b.get(name))]:
                return words if field == "data" else f"{words} {differing[0]}"
        elif repr(a) != repr(b):
            return words
    return None
