"""The first place at which two runs differ in any bit."""

from __future__ import annotations

from collections.abc import Iterable

from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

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
