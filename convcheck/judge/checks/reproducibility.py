"""Runs that must be the same are: a repeat, a resumed run, and a case that is declared the same as another.

That means bit for bit. Where a suite allows operators that are not deterministic, it means within the bands.
"""

from __future__ import annotations

from convcheck.baseline.comparison import Comparison
from convcheck.core.findings import NotChecked, Verdicts, found
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.facts.difference import differing_part, final_weights, first_difference
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import signals_of

RESUME = "Save and restore the scaler, master weights, optimizer, scheduler, generators and position in the data."


def check(evidence: Evidence) -> Verdicts:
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
