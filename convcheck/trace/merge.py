"""Merges a run's ranks into the trace that a single process would have recorded for the same training."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from convcheck.trace.events import Inputs, Model, Step
from convcheck.trace.reader import Trace

Batch = dict[str, Inputs]
Holders = dict[str, list[int]]
"""For each sharded tensor, the first rank that holds each of its shards."""


def merged(ranks: list[Trace]) -> Trace:
    """Combine shards into whole tensors, and the ranks' batches into the global batch.

    Values that must be equal on all ranks are taken from rank 0. judge/checks/distributed.py checks that they are.
    """
    first = ranks[0]
    if len(ranks) == 1:
        return first
    holders, sharded = _find_holders(ranks), first.sharded
    by_rank = (
        {x: trace.records[at] for x, trace in enumerate(ranks) if at < len(trace.records)}
        for at in range(len(first.records))
    )
    records = [_merge_step(steps, [trace.data_group for trace in ranks], holders, sharded) for steps in by_rank]
    logged: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trace in ranks:
        for name, values in trace.metrics.items():
            for step, value in values.items():
                logged[name][step].append(value)
    return replace(
        first,
        models=[_merge_model(at, ranks, holders) for at in range(len(first.models))],
        records=records,
        metrics={name: {step: _mean(x) for step, x in sorted(steps.items())} for name, steps in logged.items()},
        probes=[probe for trace in ranks for probe in trace.probes],
        drew_random=any(trace.drew_random for trace in ranks),
    )


def _norm(values: list[float]) -> float:
    return math.hypot(*values)


def _find_holders(ranks: list[Trace]) -> Holders:
    by_part: dict[str, dict[str, int]] = defaultdict(dict)
    for at, trace in enumerate(ranks):
        for name, part in trace.parts.items():
            by_part[name].setdefault(part, at)
    return {name: list(parts.values()) for name, parts in by_part.items()}


def _merge_model(at: int, ranks: list[Trace], holders: Holders) -> Model:
    tensors = dict(ranks[0].models[at].tensors)
    for name in (name for name in tensors if name in holders):
        described = [ranks[x].models[at].tensors for x in holders[name] if at < len(ranks[x].models)]
        parts = [x[name] for x in described if name in x]
        is_whole = len(parts) == len(holders[name])
        fullest = max(parts, key=lambda x: x.start[:1])
        start = _add_vectors([x.start for x in parts]) if is_whole else []
        tensors[name] = replace(tensors[name], start=start, start_holds=fullest.start_holds, part=None)
    return replace(ranks[0].models[at], tensors=tensors)


def _merge_step(steps: dict[int, Step], groups: list[int], holders: Holders, sharded: set[str]) -> Step:
    """`steps` maps each rank that reached this step to its record."""
    first = steps[0]

    def whole(
        field: str, add: Callable[[list[float]], float] = _norm, among: Container[str] = holders
    ) -> dict[str, float]:
        """Combine one field over the shards. A rank whose shard of a tensor is empty may have no entry for it."""
        names = dict.fromkeys(name for step in steps.values() for name in getattr(step, field) if name in among)
        added = {name: add([getattr(x, field).get(name, 0.0) for x in holding(name)]) for name in names}
        return {**getattr(first, field), **added}

    def holding(name: str) -> list[Step]:
        return [steps[at] for at in holders[name] if at in steps]

    gradients, updates = whole("gradients"), whole("updates")
    gradients |= {
        name: _norm(_add_vectors([x.addends.get(name, []) for x in steps.values()])) for name in first.addends
    }
    gradient_directions, update_directions = dict(first.gradient_directions), dict(first.update_directions)
    for name in (name for name in gradient_directions if name in holders or name in first.addends):
        terms = steps.values() if name in first.addends else holding(name)
        parts = [(x.gradient_directions.get(name, []), x.gradients.get(name, 0.0)) for x in terms]
        gradient_directions[name] = _merge_direction(parts, gradients[name])
    for name in (name for name in update_directions if name in holders):
        parts = [(x.update_directions.get(name, []), x.updates.get(name, 0.0)) for x in holding(name)]
        update_directions[name] = _merge_direction(parts, updates[name])

    losses: dict[int, list[float]] = defaultdict(list)
    for at, step in steps.items():
        if step.loss is not None:
            losses[groups[at]].append(step.loss)
    dtypes = dict.fromkeys(dtype for step in steps.values() for dtype in step.compute)
    return replace(
        first,
        loss=_mean(list(map(_mean, losses.values()))) if losses else None,
        data=_global_batch(_distinct_batches((groups[at], x.data) for at, x in steps.items())),
        targets=_global_batch(_distinct_batches((groups[at], x.targets) for at, x in steps.items())),
        compute={dtype: _mean([step.compute.get(dtype, 0.0) for step in steps.values()]) for dtype in dtypes},
        gradients=gradients,
        addends={},
        updates=updates,
        weights=whole("weights", among=sharded & holders.keys()),
        gradient_directions=gradient_directions,
        update_directions=update_directions,
        travel=whole("travel", sum),
        spacing=whole("spacing"),
    )


def _merge_direction(parts: list[tuple[list[float], float]], size: float) -> list[float]:
    """Compute a tensor's direction from each shard's direction and norm, and the norm of the whole."""
    return _add_vectors([[x * norm / size if size else 0.0 for x in projections] for projections, norm in parts])


def _distinct_batches(batches: Iterable[tuple[int, Batch]]) -> Iterable[Batch]:
    """Count a batch once per group. Under expert or sequence parallelism, one group has several batches."""
    return {(group, repr(batch)): batch for group, batch in batches}.values()


def _add_vectors(vectors: list[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*filter(None, vectors), strict=False)]


def _global_batch(batches: Iterable[Batch]) -> Batch:
    total: Batch = {}
    for batch in batches:
        for key, part in batch.items():
            if so_far := total.get(key):
                sketch = [a + b for a, b in zip(so_far.sketch, part.sketch, strict=True)]
                part = Inputs(rows=so_far.rows + part.rows, sketch=sketch)
            total[key] = part
    return total


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
