"""Marks what a healthy run cannot be expected to repeat exactly, because the twins did not repeat it either.

That covers inputs that depend on the weights, such as sampled actions, and an expert's intermittent gradients. In a
program that convcheck cannot seed, it also covers the batches and the starting weights.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from convcheck.trace.events import Inputs, Step
from convcheck.trace.reader import Trace
from convcheck.trace.sketches import LABELS, InputKey, same_inputs, same_sketch, same_targets

_TWINS_SHARE = 1 / 3
"""An input is inexact if a twin uses more than this share of its tolerance, as a healthy case could use all of it."""


def calibrated(reference: Trace, fresh_reference: Trace, twins: list[Trace]) -> Trace:
    """Mark in `reference` where the twins differ from `fresh_reference`, which was run together with them."""
    if any(start_differently(fresh_reference, twin) for twin in twins):
        reference = _without_starting_weights(reference)
    sporadic = {(x.optimizer, x.step): set(x.sporadic) for x in reference.records}
    for record, twin in _pair_records(fresh_reference, twins):
        differing = _tensors_with_gradient(record) ^ _tensors_with_gradient(twin)
        sporadic.setdefault((record.optimizer, record.step), set()).update(differing)
    records = [replace(x, sporadic=sorted(sporadic.get((x.optimizer, x.step), ()))) for x in reference.records]
    return with_inexact(replace(reference, records=records), find_weight_dependent_inputs(fresh_reference, twins))


def start_differently(trace: Trace, other: Trace) -> bool:
    """Whether two runs of one program start from different weights."""
    others = other.tensors
    return any(
        not same_sketch(x.start, others[name][1].start) for name, (_, x) in trace.tensors.items() if name in others
    )


def _without_starting_weights(reference: Trace) -> Trace:
    """Drop the sketches of all tensors, because a small tensor may have agreed by luck."""
    models = [
        replace(model, tensors={name: replace(x, start=[]) for name, x in model.tensors.items()})
        for model in reference.models
    ]
    return replace(reference, models=models)


def find_weight_dependent_inputs(reference: Trace, others: list[Trace]) -> set[str]:
    """Return the keys of the inputs and targets that change when the same program runs with different weights."""
    moved = set()
    for record, other in _pair_records(reference, others):
        if record.optimizer:  # the data check looks only at the first optimizer's steps
            continue
        for key, x in record.data.items():
            if key not in other.data or not same_inputs(x, other.data[key], InputKey.parse(key).is_float, _TWINS_SHARE):
                moved.add(key)
        for key, x in record.targets.items():
            if key not in other.targets or not same_targets(key, x, other.targets[key], _TWINS_SHARE):
                moved.add(key)
    # An input of varying length has a key for each length, and at some lengths all runs agree by luck.
    counts = Counter(key for record in reference.steps for key in record.data)
    varying = {key: _ignore_lengths(InputKey.parse(key)) for key, n in counts.items() if n < len(reference.steps)}
    moved_forms = {form for key, form in varying.items() if key in moved}
    return moved | {key for key, form in varying.items() if form in moved_forms}


def measure_data_distances(reference: Trace, other: Trace, until: int, tolerance: float = 0.0) -> dict[str, float]:
    """Return how far each input and target is from the reference's, as a share of its size, summed up to that step.

    A batch of floats counts only if its distance exceeds `tolerance`.
    """
    distances: dict[str, float] = defaultdict(float)
    for record, other_record in _pair_records(reference, [other]):
        if record.optimizer or record.step > until:
            continue
        batch = other_record.data | other_record.targets
        for key, x in (record.data | record.targets).items():
            is_float = InputKey.parse(key).is_float if key in record.data else LABELS not in key
            if key not in batch or batch[key].rows != x.rows:
                distances[key] += 1.0
            elif size := math.hypot(*x.sketch[1:]):
                distance = min(math.dist(x.sketch[1:], batch[key].sketch[1:]) / size, 1.0)
                distances[key] += distance if distance > tolerance or not is_float else 0.0
    return distances


def with_inexact(reference: Trace, keys: set[str]) -> Trace:
    """Mark these inputs and targets as inexact at every step, since a case may diverge earlier than any twin did."""

    def mark(batch: dict[str, Inputs]) -> dict[str, Inputs]:
        return {key: replace(x, exact=False) if key in keys else x for key, x in batch.items()}

    records = [replace(x, data=mark(x.data), targets=mark(x.targets)) for x in reference.records]
    return replace(reference, records=records)


def _pair_records(reference: Trace, others: list[Trace]) -> Iterator[tuple[Step, Step]]:
    records = {(x.optimizer, x.step): x for x in reversed(reference.records)}
    for other in others:
        other_records = {(x.optimizer, x.step): x for x in reversed(other.records)}
        yield from ((record, other_records[key]) for key, record in records.items() if key in other_records)


def _tensors_with_gradient(record: Step) -> set[str]:
    return {name for name, norm in record.gradients.items() if norm != 0}


def _ignore_lengths(key: InputKey) -> InputKey:
    return replace(key, shape=(0,) * len(key.shape))
