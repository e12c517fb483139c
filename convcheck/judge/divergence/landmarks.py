"""Finds the first landmark at which two runs differ: a value that both know by name, such as a module's output.

A step counts only if its weights, gradients or updates differ. Two programs may compute different values on the way,
as they do at padded positions, and that is no divergence unless it reaches training.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import median
from typing import get_args

import numpy as np

from convcheck.judge.divergence.sketches import Vector, distance, moments, numbered, results_of, total_projections
from convcheck.trace.events import Step
from convcheck.trace.flow_events import PER_PARAMETER, Flow, Landmark, Role
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace

_OVER_TWINS = 5
"""Rounding explains this many times a twin's distance from the reference, as in the bands of directions."""
_ROUNDOFFS = 4
"""Rounding always explains this many roundoffs, since a twin rounds only matmuls."""
_SHARE_OF_WORST = 1 / 2
"""A parameter that differs by less than this share of the worst is passed over: clipping may have passed it on."""


@dataclass(frozen=True)
class Runs:
    """The traces of the runs that are compared, each with one trace for each rank."""

    case: list[Trace]
    reference: list[Trace]
    twins: list[list[Trace]]
    roundoff: float
    """The roundoff of the twins' format."""

    @property
    def share_parameters(self) -> bool:
        """Whether both runs sketched an update of the same parameter. Otherwise their agreement would mean nothing."""
        actual, expected = (
            {x.name for flow in ranks[0].probed(Flow) for x in flow.landmarks if x.role == "update"}
            for ranks in (self.case, self.reference)
        )
        return not actual.isdisjoint(expected)


@dataclass
class Value:
    """One landmark of one run. It may gather the parts that several ranks and micro-batches measured."""

    role: Role
    name: str
    vector: Vector
    elements: int = 0
    """For an activation, the number of its elements. Tensors of different sizes are not compared."""
    producers: dict[int, list[int]] = field(default_factory=dict)
    """For each rank, the results that wrote the value."""
    resolution: float = 0.0
    """For an update, the share of it that is lost when the weights are rounded."""


Values = dict[object, Value]


@dataclass(frozen=True)
class Difference:
    step: int
    actual: Value
    expected: Value
    size: float
    explained: float
    """The size that rounding explains. Both are shares of the expected value's norm."""
    is_pooled: bool
    """Whether activations were compared by their moments over the whole batch. `size` is then too low."""


def find_first_difference(runs: Runs, steps: range) -> Difference | None:
    for step in steps:
        is_pooled = _layout(runs.case, step) != _layout(runs.reference, step)
        first = _compare_step(runs, step, is_pooled)
        if first and first.actual.role == "input" and _layout(runs.case, step) != (1, 1):
            # The same samples may only be dealt to other ranks or micro-batches.
            pooled = _compare_step(runs, step, is_pooled=True)
            first = pooled if pooled and pooled.actual.role != "input" else first
        if first:
            return first
    return None


def _layout(ranks: list[Trace], step: int) -> tuple[int, int]:
    return len(ranks), max((x.backwards for x in ranks[0].records if x.step == step), default=0)


def _compare_step(runs: Runs, step: int, is_pooled: bool) -> Difference | None:
    actual, expected, *twins = (_read_values(x, step, is_pooled) for x in (runs.case, runs.reference, *runs.twins))
    explained = _measure_rounding(expected, twins, runs.roundoff)
    differences = []
    for key, value in actual.items():
        if (other := expected.get(key)) is None or other.elements != value.elements:
            continue
        size = distance(value.vector, other.vector)
        if size > explained[key] and not _has_another_name(value, expected, explained[key]):
            differences.append(Difference(step, value, other, size, explained[key], is_pooled))
    if not any(x.actual.role == "gradient" for x in differences):
        differences = [x for x in differences if x.actual.role in PER_PARAMETER]
    if not differences or differences[0].actual.role not in PER_PARAMETER:
        return next(iter(differences), None)
    alike = [x for x in differences if x.actual.role == differences[0].actual.role]
    worst = max(x.size for x in alike)
    return next(x for x in alike if x.size >= _SHARE_OF_WORST * worst)


def _measure_rounding(expected: Values, twins: list[Values], roundoff: float) -> dict[object, float]:
    """Return the difference that rounding explains in each of the reference's landmarks."""
    noise = {
        key: max((distance(twin[key].vector, x.vector) for twin in twins if key in twin), default=0.0)
        for key, x in expected.items()
    }
    # In a small parameter, a twin may agree with the reference by luck.
    typical = {role: median([noise[k] for k, x in expected.items() if x.role == role] or [0]) for role in PER_PARAMETER}
    return {
        key: max(_OVER_TWINS * max(noise[key], typical.get(x.role, 0)), _ROUNDOFFS * max(roundoff, x.resolution))
        for key, x in expected.items()
    }


def _has_another_name(value: Value, expected: Values, explained: float) -> bool:
    """Whether the reference has this activation elsewhere, as it does if modules or arguments are in another order."""
    if value.role not in ("input", "output"):
        return False
    kind = value.role, value.elements, value.producers.keys()
    alike = (x for x in expected.values() if (x.role, x.elements, x.producers.keys()) == kind)
    return any(distance(value.vector, x.vector) <= explained for x in alike)


def _read_values(ranks: list[Trace], step: int, is_pooled: bool) -> Values:
    """Return the landmarks of a step in the order in which they were computed, by keys that both runs share."""
    values: Values = {}
    records = [x for x in merged(ranks).records if x.step == step]
    flows = [[x for x in trace.probed(Flow) if x.step == step] for trace in ranks]
    for number, (record, *of_ranks) in enumerate(zip(records, *flows, strict=False)):  # one for each optimizer
        parts: defaultdict[object, list[tuple[int, Landmark]]] = defaultdict(list)
        for rank, flow in enumerate(of_ranks):
            for key, x in zip(_list_keys(flow, rank, is_pooled), flow.landmarks, strict=True):
                parts[number, key].append((rank, x))
        combined = [(key, value) for key, x in parts.items() if (value := _combine(x, is_pooled, record))]
        if unclipped := _read_unclipped_norm(record, ranks):
            combined.append(((number, "unclipped"), unclipped))
        values.update(sorted(combined, key=lambda pair: get_args(Role).index(pair[1].role)))
    return values


def _read_unclipped_norm(record: Step, ranks: list[Trace]) -> Value | None:
    """Return the norm before clipping, as a gradient with no name. Clipping can remove a wrong factor from the rest."""
    clip = next(iter(record.clips), None)
    if clip is None or clip.norm is None or clip.scaled:
        return None
    producers = {
        rank: [at for at, x in enumerate(results_of(trace)) if clip.call and x.place.source == clip.call.source]
        for rank, trace in enumerate(ranks)
    }
    return Value("gradient", "", np.array([clip.norm]), producers=producers)


def _list_keys(flow: Flow, rank: int, is_pooled: bool) -> list[object]:
    """Give each landmark a key. Those with the same key are parts of one value."""
    keys: list[object] = []
    # A whole model is named by its class, which may differ between the runs.
    names = ((x.role, "" if x.role == "input" else x.name, x.micro_batch) for x in flow.landmarks)
    for (role, name, micro_batch), call in numbered(names):
        if role not in ("input", "output"):
            keys.append((role, name))
        else:
            keys.append((role, name, call) if is_pooled else (role, name, call, rank, micro_batch))
    return keys


def _combine(parts: list[tuple[int, Landmark]], is_pooled: bool, record: Step) -> Value | None:
    """Make one value of its parts, each of which comes with its rank. Return None if it cannot be compared."""
    first = parts[0][1]
    producers: dict[int, list[int]] = {rank: [] for rank, _ in parts}
    for rank, x in parts:
        producers[rank] += [] if x.producer is None else [x.producer]
    if first.role == "loss":
        return None if record.loss is None else Value("loss", "", np.array([record.loss]), producers=producers)
    if first.role in PER_PARAMETER:
        value = _combine_shards([x for _, x in parts], record)
        return value and replace(value, producers=producers)
    sketches = [x.sketch for _, x in parts if x.sketch]
    vector = moments(sketches) if is_pooled else total_projections(sketches)
    return Value(first.role, first.name, vector, sum(x.elements for x in sketches), producers)


def _combine_shards(parts: list[Landmark], record: Step) -> Value | None:
    """Add up a parameter's shards. Ranks that hold the same shard agree, or `rank-divergence` would have been found."""
    shards = list({x.part: x for x in reversed(parts)}.values())
    role, name, sketches = parts[0].role, parts[0].name, [x.sketch for x in shards if x.sketch]
    vector = total_projections(sketches)
    if role != "gradient":
        spacing = math.hypot(*(x.spacing for x in shards))
        return Value(role, name, vector, resolution=spacing / float(np.linalg.norm(vector) or math.inf))
    # A gradient may still hold a loss scale or a learning rate. The step's record has its norm without them.
    norm, recorded = math.sqrt(sum(x.sums[2] for x in sketches)), record.gradients.get(name, 0.0)
    if not math.isfinite(norm + recorded) or (recorded and not norm) or (record.gradient_factor or 1) < 0:
        return None
    return Value(role, name, vector * (recorded / norm if norm else 1))
