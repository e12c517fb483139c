"""Runs that must be the same are: a repeat, a resumed run, and a case that is declared the same as another.

That means bit for bit. Where a suite allows operators that are not deterministic, it means within the bands.
"""

from __future__ import annotations

from collections.abc import Iterable

from convcheck.baseline.comparison import Comparison
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Verdicts
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import describe, signals_of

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
    """The first step at which two runs differ in any bit that was recorded, and in what."""
    found = []
    for a, b in zip(ours, theirs, strict=False):
        steps = ((x.step, _differing(x, y)) for x, y in zip(a.records, b.records, strict=False))
        found += [next(((max(step, 1), what) for step, what in steps if what), None)]
        for name, values in a.metrics.items():
            other = b.metrics.get(name, {})
            differing = [step for step in values if step in other and repr(values[step]) != repr(other[step])]
            found += [(max(step, 1), name) for step in differing[:1]]
    return min(filter(None, found), key=lambda pair: pair[0], default=None)


def _differing(ours: Step, theirs: Step, parts: Iterable[str] = _PARTS) -> str | None:
    for part in parts:
        words, a, b = _PARTS[part], getattr(ours, part), getattr(theirs, part)
        # Compared as text, in which NaN equals NaN. A shorter rerun ends, and so has its digests, at another step.
        if repr(a) != repr(b) and (part != "digests" or (a and b)):
            if part != "data" and isinstance(a, dict):
                return f"{words} {next(name for name in a | b if repr(a.get(name)) != repr(b.get(name)))}"
            return words
    return None


def _beyond_rounding(evidence: Evidence, other: list[Trace]) -> tuple[int, str] | None:
    """The first step at which two runs differ in what unordered sums cannot change, or by more than they explain."""
    steps = evidence.baseline.steps
    found = []
    for ours, theirs in zip(evidence.trace.records, other[0].records, strict=False):
        if what := _differing(ours, theirs, ("scale", "scaler", "groups")):
            found.append((max(ours.step, 1), what))
            break
        if ours.skipped != theirs.skipped:  # at the edge of overflow, rounding decides; then the two part for good
            steps = ours.step - 1
            break
    departures = Comparison(evidence.signals, evidence.bands(signals_of(other, evidence.baseline.steps))).departures
    found += [(x.step, f"{describe(x.signal)}, by more than rounding explains") for x in departures if x.step <= steps]
    return min(found, key=lambda pair: pair[0], default=None)


def _difference(evidence: Evidence, other: list[Trace]) -> tuple[int, str] | None:
    return first_difference(evidence.ranks, other) if evidence.deterministic else _beyond_rounding(evidence, other)


def final_weights(ranks: list[Trace]) -> list[str]:
    return [record.digests["weights"] for record in ranks[0].records if record.digests]


def check(evidence: Evidence) -> Verdicts:
    if evidence.repeat and (found := _difference(evidence, evidence.repeat)):
        yield Finding(
            "nondeterministic",
            found[0],
            None,
            f"Two identical runs of this case differ in {found[1]}.\n"
            "Seed every generator, and let nothing depend on the time, on thread timing or on files left behind.",
        )
    if evidence.uninterrupted and (found := _difference(evidence, evidence.uninterrupted)):
        yield Finding(
            "resume", found[0], None, f"The resumed run differs from an uninterrupted one in {found[1]}.\n{RESUME}"
        )
    for model in evidence.trace.models:
        masters = {name: tensor for name, tensor in model.tensors.items() if tensor.master}
        trained = any(step.step < model.step for step in evidence.trace.applied)
        if trained and masters and all(tensor.master_is_rounded for tensor in masters.values()):
            message = (
                "The master weights were not restored: they hold only half-precision values, without their low bits."
            )
            yield Finding("resume", model.step, next(iter(masters)), f"{message}\n{RESUME}")
    if evidence.same_as:
        name, other = evidence.same_as
        if not other or not final_weights(other):
            yield NotChecked("weights-differ", f"`{name}` did not finish", due=True)
        elif final_weights(evidence.ranks) != final_weights(other) and (
            (found := _difference(evidence, other)) or evidence.deterministic
        ):
            step, what = found or (None, "the final weights")
            message = f"It does not end in the same weights as `{name}`. The two first differ in {what}."
            yield Finding("weights-differ", step, None, f"{message}\nCompare how the two cases are set up.")


RESUME = "Save and restore the scaler, master weights, optimizer, scheduler, generators and position in the data."
