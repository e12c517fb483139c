"""What the twins show not to be exact for this program."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from convcheck.trace.events import Inputs, Step
from convcheck.trace.reader import Trace
from convcheck.trace.sketches import same_data

_TWINS_SHARE = 1 / 3
"""Of an input's tolerance. Where a twin uses more, a healthy case could use it all."""


def calibrated(reference: Trace, of_their_day: Trace, twins: list[Trace]) -> Trace:
    """Adds to the reference what the twins show against the run of it that was made with them."""
    sporadic = {(x.optimizer, x.step): set(x.sporadic) for x in reference.records}
    for ours, theirs in _pairs(of_their_day, twins):
        sporadic.setdefault((ours.optimizer, ours.step), set()).update(_trained(ours) ^ _trained(theirs))
    records = [replace(x, sporadic=sorted(sporadic.get((x.optimizer, x.step), ()))) for x in reference.records]
    return with_inexact(replace(reference, records=records), moved_inputs(of_their_day, twins))


def moved_inputs(reference: Trace, others: list[Trace]) -> set[str]:
    """The keys of the inputs and targets that runs of the same program with other weights do not repeat."""
    moved = set()
    for record, other in _pairs(reference, others):
        if record.optimizer == 0:  # only the first optimizer's are compared
            theirs = other.data | other.targets
            for key, ours in (record.data | record.targets).items():
                if key not in theirs or not same_data(key, ours, theirs[key], _TWINS_SHARE):
                    moved.add(key)
    # An input whose length varies has a key for each length, and at some lengths all runs agree by luck.
    steps_with = Counter(key for record in reference.steps for key in record.data)
    varying = {key for key, count in steps_with.items() if count < len(reference.steps)}
    forms = {_at_any_length(key) for key in moved & varying}
    return moved | {key for key in varying if _at_any_length(key) in forms}


def with_inexact(reference: Trace, keys: set[str]) -> Trace:
    """At every step, since a case may part from the reference before any twin did."""

    def marked(batch: dict[str, Inputs]) -> dict[str, Inputs]:
        return {key: replace(x, exact=False) if key in keys else x for key, x in batch.items()}

    records = [replace(x, data=marked(x.data), targets=marked(x.targets)) for x in reference.records]
    return replace(reference, records=records)


def _pairs(reference: Trace, others: list[Trace]) -> Iterator[tuple[Step, Step]]:
    ours = {(x.optimizer, x.step): x for x in reversed(reference.records)}
    for other in others:
        theirs = {(x.optimizer, x.step): x for x in reversed(other.records)}
        yield from ((record, theirs[key]) for key, record in ours.items() if key in theirs)


def _trained(record: Step) -> set[str]:
    return {name for name, norm in record.gradients.items() if norm != 0}


def _at_any_length(key: str) -> str:
    return re.sub(r"\d+(?=[,\]])", "", key)
