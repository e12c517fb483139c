"""Brings a case's trace into the reference's terms where the two differ only in form."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeVar

from convcheck.baseline.model import Baseline
from convcheck.judge.checks.model import same_values
from convcheck.trace.events import PER_TENSOR, HeldOut, ProbeEvent, Step
from convcheck.trace.held_out import held_out, same_samples
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, LOSS, Signal, signals_of

Value = TypeVar("Value")
_NEAR = 1.5
"""Within this factor, two losses are in one unit: the least change of unit is a factor of 2."""
_LEAST_SCALE = 8
"""A smaller factor on the loss is more likely a weight than a loss scale."""


def aligned(ranks: list[Trace], baseline: Baseline) -> list[Trace]:
    names = _other_names(merged([replace(trace, records=[]) for trace in ranks]), baseline.reference)
    if names:
        ranks = [_renamed(trace, names) for trace in ranks]
    if order := _other_order(ranks[0], baseline.reference):
        ranks = [_reordered(trace, order) for trace in ranks]
    return _in_the_references_unit(_on_the_same_samples(ranks, baseline.reference), baseline)


def _on_the_same_samples(ranks: list[Trace], reference: Trace) -> list[Trace]:
    """A held-out loss on other samples is another number, and no fault."""
    theirs = held_out([reference])
    other = {key for key, x in held_out(ranks).items() if key in theirs and not same_samples(x, theirs[key])}
    if not other:
        return ranks

    def is_kept(probe: ProbeEvent) -> bool:
        return not isinstance(probe, HeldOut) or (probe.name, probe.step) not in other

    return [replace(trace, probes=list(filter(is_kept, trace.probes))) for trace in ranks]


def _other_order(trace: Trace, reference: Trace) -> dict[int, int]:
    """Maps the case's optimizers to the reference's, where they first step in another order."""
    theirs = {name: index for name, (index, tensor) in reference.tensors.items() if tensor.group is not None}
    pairs = {
        (index, theirs[name]) for name, (index, x) in trace.tensors.items() if x.group is not None and name in theirs
    }
    order = dict(pairs)
    is_permutation = len(order) == len(pairs) and sorted(order) == sorted(order.values())
    return order if is_permutation and any(ours != other for ours, other in pairs) else {}


def _reordered(trace: Trace, order: dict[int, int]) -> Trace:
    # The loss and the data stay with whichever steps first. What belongs to an optimizer moves.
    own = ("skipped", "groups", "state", "digests", *PER_TENSOR)
    sources = {(order.get(x.optimizer, x.optimizer), x.step): x for x in trace.records}
    records = [
        replace(x, **{key: getattr(sources.get((x.optimizer, x.step), x), key) for key in own}) for x in trace.records
    ]
    models = [replace(x, optimizer=order.get(x.optimizer, x.optimizer)) for x in trace.models]
    return replace(trace, records=records, models=sorted(models, key=lambda x: (x.step, x.optimizer)))


def _other_names(trace: Trace, reference: Trace) -> dict[str, str]:
    """A wrapper around the model changes its tensors' names, but not their shapes or starting values."""
    ours, theirs = trace.tensors, reference.tensors
    unmatched = [name for name in theirs if name not in ours]
    names = {}
    for name in (name for name in ours if name not in theirs):
        tensor = ours[name][1]
        alike = (x for x in unmatched if theirs[x][1].shape == tensor.shape and same_values(tensor, theirs[x][1]))
        if match := next(alike, None):
            names[name] = match
            unmatched.remove(match)
    if names and len(trace.buffers) == len(reference.buffers):
        new = [name for name in trace.buffers if name not in reference.buffers]
        names.update(zip(new, (name for name in reference.buffers if name not in trace.buffers), strict=True))
    return names


def _renamed(trace: Trace, names: dict[str, str]) -> Trace:
    def keys(table: dict[str, Value]) -> dict[str, Value]:
        return {names.get(name, name): value for name, value in table.items()}

    def renamed(x: Step) -> Step:
        tables: dict[str, Any] = {part: keys(getattr(x, part)) for part in (*PER_TENSOR, "buffers")}
        return replace(x, **tables)

    return replace(
        trace,
        models=[replace(x, tensors=keys(x.tensors), buffers=keys(x.buffers)) for x in trace.models],
        records=[renamed(x) for x in trace.records],
    )


def _in_the_references_unit(ranks: list[Trace], baseline: Baseline) -> list[Trace]:
    """The tensor given to backward may be a multiple of the loss, with the gradients divided afterwards.

    That is so under a scaler that does not report itself, and where micro-batches are averaged after backward.
    """
    signals, first = signals_of(ranks, baseline.steps), next(iter(ranks[0].applied), None)
    if first is None or first.scale is not None or any(LOSS not in x for x in (signals, baseline.signals)):
        return ranks

    def ratio(name: Signal) -> float:
        expected = baseline.signals[name][0]
        return float(signals[name][first.step - 1] / expected) if expected else math.nan

    def near(a: float, b: float) -> bool:
        return 1 / _NEAR < a / b < _NEAR

    if near(ratio(LOSS), 1):
        return ranks
    own_factor = baseline.reference.records[0].loss_factor or 1.0
    for known in (own_factor, 1.0):
        if (
            first.loss_factor
            and first.loss_factor / known > _LEAST_SCALE
            and near(ratio(LOSS), first.loss_factor / known)
        ):
            return [_with_scales(trace, known) for trace in ranks]
    for unit in (first.backwards, 1 / max(baseline.reference.records[0].backwards, 1)):
        if unit and near(ratio(LOSS), unit) and near(ratio(GRADIENT), 1):
            return [_divided(trace, unit) for trace in ranks]
    return ranks


def _with_scales(trace: Trace, known: float) -> Trace:
    records = []
    for record in trace.records:
        if record.loss is not None and record.loss_factor:
            scale = record.loss_factor / known
            record = replace(record, scale=scale, loss=record.loss / scale)
        records.append(record)
    return replace(trace, records=records)


def _divided(trace: Trace, unit: float) -> Trace:
    records = [x if x.loss is None else replace(x, loss=x.loss / unit) for x in trace.records]
    return replace(trace, records=records)
