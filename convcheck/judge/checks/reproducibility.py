"""Runs that must be the same are: a repeat, a resumed run, and a case that is declared the same as another.

That means bit for bit. Where a suite allows operators that are not deterministic, it means within the bands.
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

_PARTS = {
    "data": "the data",
    "scale": "the loss scale",
    "scaler": "the scaler's state",
    "loss": "the loss",
    "skipped": "the decision to skip",
    "groups": "the learning rate",
    "gradients": "the gradient of",
    "updates": "the update of",
    "buffers": "the buffer",
    "digests": "the final",
}


def first_difference(ours: list[Trace], theirs: list[Trace]) -> tuple[int, str] | None:
    """The first step at which two runs differ in any bit that was recorded, and in what.

    It is 0 for a metric that was logged before the first step.
    """
    found = []
    for a, b in zip(ours, theirs, strict=False):
        steps = ((x.step, differing_part(x, y)) for x, y in zip(a.records, b.records, strict=False))
        found += [next(((step, what) for step, what in steps if what), None)]
        for name, values in a.metrics.items():
            other = b.metrics.get(name, {})
            differing = [step for step in values if step in other and repr(values[step]) != repr(other[step])]
            found += [(step, name) for step in differing[:1]]
    return min(filter(None, found), key=lambda pair: pair[0], default=None)


def differing_part(ours: Step, theirs: Step, parts: Iterable[str] = _PARTS) -> str | None:
    for part in parts:
        words, a, b = _PARTS[part], getattr(ours, part), getattr(theirs, part)
        # Compared as text, in which NaN equals NaN. A shorter rerun ends, and so has its digests, at another step.
        if repr(a) != repr(b) and (part != "digests" or (a and b)):
            if part != "data" and isinstance(a, dict):
                return f"{words} {next(name for name in a | b if repr(a.get(name)) != repr(b.get(name)))}"
            return words
    return None


def final_weights(ranks: list[Trace]) -> list[str]:
    """Returns a digest for each optimizer, or none for a run that did not reach its last step."""
    return [record.digests["weights"] for record in ranks[0].records if record.digests]


RESUME = "Save and restore the scaler, master weights, optimizer, scheduler, generators and position in the data."


def check_reproducibility(evidence: Evidence) -> Verdicts:
    if (repeat := evidence.rerun(Purpose.REPEAT)) and (differs := _difference(evidence, repeat.ranks)):
        remedy = "Seed every generator, and let nothing depend on the time, on thread timing or on files left behind."
        seen = f"Two identical runs of this case differ in {differs[1]}."
        yield found("nondeterministic", differs[0] or None, None, seen, remedy)
    if (unbroken := evidence.rerun(Purpose.UNBROKEN)) and (differs := _difference(evidence, unbroken.ranks)):
        seen = f"The resumed run differs from an unbroken one in {differs[1]}."
        yield found("resume", differs[0] or None, None, seen, RESUME)
    for model in evidence.trace.models:
        masters = {name: tensor for name, tensor in model.tensors.items() if tensor.master}
        trained = any(step.step < model.step for step in evidence.trace.applied)
        if trained and masters and all(tensor.master_is_rounded for tensor in masters.values()):
            seen = "The master weights were not restored: they hold only half-precision values, without their low bits."
            yield found("resume", model.step, next(iter(masters)), seen, RESUME)
    if partner := evidence.rerun(Purpose.PARTNER):
        yield from _same_as(evidence, partner)


def _same_as(evidence: Evidence, partner: Rerun) -> Verdicts:
    if not partner.ranks or not final_weights(partner.ranks):
        yield NotChecked("weights-differ", f"`{partner.case}` did not finish", due=True)
    elif final_weights(evidence.ranks) != final_weights(partner.ranks):
        differs = _difference(evidence, partner.ranks)
        if differs or evidence.deterministic:
            step, what = differs or (None, "the final weights")
            seen = f"It does not end in the same weights as `{partner.case}`. The two first differ in {what}."
            yield found("weights-differ", step or None, None, seen, "Compare how the two cases are set up.")


def _beyond_rounding(evidence: Evidence, other: list[Trace]) -> tuple[int, str] | None:
    """The first step at which two runs differ in what unordered sums cannot change, or by more than they explain."""
    steps = evidence.baseline.steps
    differences = []
    for ours, theirs in zip(evidence.trace.records, merged(other).records, strict=False):
        if what := differing_part(ours, theirs, ("scale", "scaler", "groups")):
            differences.append((ours.step, what))
            break
        if ours.skipped != theirs.skipped:  # at the edge of overflow, rounding decides; then the two part for good
            steps = ours.step - 1
            break
    departures = Comparison(evidence.signals, evidence.bands(signals_of(other, evidence.baseline.steps))).departures
    beyond = [(x.step, f"{x.signal.in_words}, by more than rounding explains") for x in departures if x.step <= steps]
    return min(differences + beyond, key=lambda pair: pair[0], default=None)


def _difference(evidence: Evidence, other: list[Trace]) -> tuple[int, str] | None:
    return first_difference(evidence.ranks, other) if evidence.deterministic else _beyond_rounding(evidence, other)
