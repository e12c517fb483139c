"""Makes one trace of a run's ranks: what a single process would have recorded of the same training."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from convcheck.trace.events import Inputs, Step
from convcheck.trace.reader import Trace

Value = TypeVar("Value")


def merged(ranks: list[Trace]) -> Trace:
    """Ranks of one data-parallel group share a batch, and a replicated tensor is the same on all ranks.

    Whether that is so is a check's business. Here the first rank speaks for what must be equal.
    """
    first = ranks[0]
    if len(ranks) == 1:
        return first
    one_of_each_group = list({trace.data_group: trace for trace in reversed(ranks)}.values())[::-1]
    sharded = first.sharded

    def at(index: int, traces: list[Trace]) -> list[Step]:
        return [trace.records[index] for trace in traces if index < len(trace.records)]

    records = [_step(at(index, ranks), at(index, one_of_each_group), sharded) for index in range(len(first.records))]
    logged: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trace in ranks:
        for name, values in trace.metrics.items():
            for step, value in values.items():
                logged[name][step].append(value)
    return replace(
        first,
        records=records,
        metrics={name: {step: _mean(x) for step, x in sorted(steps.items())} for name, steps in logged.items()},
        probes=[probe for trace in ranks for probe in trace.probes],
        drew_random=any(trace.drew_random for trace in ranks),
    )


def _step(on_ranks: list[Step], on_groups: list[Step], sharded: set[str]) -> Step:
    def whole(tables: list[dict[str, float]]) -> dict[str, float]:
        """A sharded tensor's norm is that of all its shards, of which a rank may hold none."""
        shards = dict.fromkeys(name for table in tables for name in table if name in sharded)
        return tables[0] | {name: math.hypot(*(table.get(name, 0.0) for table in tables)) for name in shards}

    def replicated(table: dict[str, Value]) -> dict[str, Value]:
        """A shard's projections do not say where in the whole tensor it lies."""
        return {name: value for name, value in table.items() if name not in sharded}

    travel = {name: sum(step.travel.get(name, 0.0) for step in on_ranks) for name in sharded if on_ranks[0].travel}
    losses = [step.loss for step in on_groups if step.loss is not None]
    dtypes = dict.fromkeys(dtype for step in on_ranks for dtype in step.compute)
    return replace(
        on_ranks[0],
        loss=_mean(losses) if losses else None,
        data=_global_batch(step.data for step in on_groups),
        targets=_global_batch(step.targets for step in on_groups),
        compute={dtype: _mean([step.compute.get(dtype, 0.0) for step in on_ranks]) for dtype in dtypes},
        gradients=whole([step.gradients for step in on_ranks]),
        updates=whole([step.updates for step in on_ranks]),
        weights=whole([step.weights for step in on_ranks]),
        gradient_directions=replicated(on_ranks[0].gradient_directions),
        update_directions=replicated(on_ranks[0].update_directions),
        travel=on_ranks[0].travel | travel,
        spacing=whole([step.spacing for step in on_ranks]),
    )


def _global_batch(batches: Iterable[dict[str, Inputs]]) -> dict[str, Inputs]:
    total: dict[str, Inputs] = {}
    for batch in batches:
        for key, part in batch.items():
            if so_far := total.get(key):
                sketch = [a + b for a, b in zip(so_far.sketch, part.sketch, strict=True)]
                part = Inputs(rows=so_far.rows + part.rows, sketch=sketch)
            total[key] = part
    return total


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
