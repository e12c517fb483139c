"""Follows a landmark that differs back to the operator at which the difference began.

The two programs may run different code, so results are matched by value and not by position. The search goes back from
the landmark through each result that has no counterpart in the other run, and stops at those that have one. The
earliest result that it reaches is the origin. Code that computes the same values in another way is never reached,
because the search stops at its last result.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from convcheck.judge.divergence.landmarks import Difference, Runs
from convcheck.judge.divergence.sketches import Vector, moments, numbered, results_of, total_projections
from convcheck.trace.flow_events import Flow, Result, Sketch, Stage
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Place

_REARRANGING = {f"aten.{x}" for x in ("transpose", "t", "permute", "clone", "_unsafe_view")}


@dataclass(frozen=True)
class Origin:
    own: Result | None = None
    """The case's first result that the reference does not compute."""
    expected: Result | None = None
    """The reference's first result that the case does not compute, if the case never runs that code."""
    is_omitted: bool = False
    """Whether the lack of `expected` is the whole difference, because the reference runs the code of `own` too."""
    stopped_by: Literal["case", "reference"] | None = None
    """The run that stops a gradient which the other passes on. Its result is then where the gradient stops."""
    stage: str | None = None
    """The part of the step in which a gradient began to differ: a `Stage`, "reduction" or "clip"."""
    is_coarse: bool = False
    """Whether either run has values coarser than fp32 that the other lacks, on the way to the landmark."""
    is_other_code: bool = False
    """Whether the reference has other operators here. Any line from `own` on may then hold the fault."""

    @property
    def place(self) -> Place | None:
        result = self.expected if self.is_omitted else self.own
        return result.place if result else None


class _Graph:
    """The results of one rank, each with the forms in which the other run may hold the same value."""

    def __init__(self, ranks: list[Trace], rank: int, difference: Difference) -> None:
        trace = ranks[rank]
        self.results = results_of(trace)
        landmarks = [x for flow in trace.probed(Flow) if flow.step == difference.step for x in flow.landmarks]
        self.losses = [x.producer for x in landmarks if x.role == "loss"]
        self._weights = np.array([x.sketch.projections for x in landmarks if x.role == "weights" and x.sketch])
        self.sites = {_site(x) for x in self.results}
        self.clip_lines = {clip.call.source for x in trace.records for clip in x.clips if clip.call}
        scale = next((x.scale or 1.0 for x in trace.steps if x.step == difference.step), 1.0)
        if difference.is_pooled:
            self._forms = _pooled_forms(ranks, rank, scale)
        else:
            self._forms = [_plain_forms(x, scale) for x in self.results]
        self._tolerance = difference.explained
        self._scopes: defaultdict[object, list[int]] = defaultdict(list)
        """The results of each site in a module, of each operator, of each module, and under None, all of them."""
        for at, x in enumerate(self.results):
            for scope in {(x.place.module, _site(x)), (x.place.operator,), x.place.module, None}:
                self._scopes[scope].append(at)
        self._tables: dict[object, tuple[list[int], Vector]] = {}

    def find_counterparts(self, other: _Graph, index: int) -> list[Result]:
        """Return this run's results that have the value of the other run's result."""
        found = []
        for scope, form in itertools.product(self._choose_scopes(other.results[index]), other._forms[index]):
            indices, table = self._get_table(scope, len(form))
            found += [self.results[indices[at]] for at in np.flatnonzero(self._are_near(table, form))]
        return found

    def has_value_of(self, other: _Graph, index: int) -> bool:
        """Whether this run has the value of the other run's result. That may be a copy of weights, as FSDP makes."""
        forms = (x for x in other._forms[index] if x.shape == self._weights.shape[1:])
        return any(self._are_near(self._weights, x).any() for x in forms) or bool(self.find_counterparts(other, index))

    def _are_near(self, table: Vector, form: Vector) -> NDArray[np.bool_]:
        distances: Vector = np.linalg.norm(table - form, axis=1)
        return distances <= self._tolerance * float(np.linalg.norm(form))

    def _choose_scopes(self, result: Result) -> list[object]:
        """Choose where to look for a counterpart. A wider search than needed would find equal values by chance."""
        module = result.place.module
        if (module, _site(result)) in self._scopes:
            return [(module, _site(result))]
        return [module, (result.place.operator,)] if module and module in self._scopes else [None]

    def _get_table(self, scope: object, length: int) -> tuple[list[int], Vector]:
        if (scope, length) not in self._tables:
            rows = [(at, x) for at in self._scopes[scope] for x in self._forms[at] if len(x) == length]
            self._tables[scope, length] = [at for at, _ in rows], np.array([x for _, x in rows]).reshape(-1, length)
        return self._tables[scope, length]

    def skip_rearranging(self, result: Result) -> Result:
        """Return the first result from this one on that does arithmetic, if its line has one."""
        later = self.results[self.results.index(result) :]
        on_line = itertools.takewhile(lambda x: x.place.source == result.place.source, later)
        return next((x for x in on_line if x.place.operator not in _REARRANGING), result)

    def reach(self, starts: Iterable[int | None], can_enter: Callable[[int], bool]) -> list[int]:
        """Return the starts, and the results that they were computed from by way of those that can be entered."""
        reached = [at for at in dict.fromkeys(starts) if at is not None]
        tried = set(reached)
        for at in reached:
            reached += [x for x in self.results[at].inputs if x not in tried and can_enter(x)]
            tried.update(self.results[at].inputs)
        return sorted(reached)


def find_origin(runs: Runs, difference: Difference) -> Origin:
    """Return the origin on the rank where it is earliest. The other ranks may only receive the difference."""
    origins = []
    for rank in [min(difference.actual.producers)] if difference.is_pooled else difference.actual.producers:
        other_rank = rank if rank in difference.expected.producers else min(difference.expected.producers)
        case, reference = _Graph(runs.case, rank, difference), _Graph(runs.reference, other_rank, difference)
        starts = difference.actual.producers[rank], difference.expected.producers[other_rank]
        origin = _find_on_rank(case, reference, *starts, difference.actual.role)
        origins.append((case.results.index(origin.own) if origin.own else len(case.results), origin))
    return min(origins, key=lambda pair: pair[0])[1]


def _find_on_rank(case: _Graph, reference: _Graph, starts: list[int], expected_starts: list[int], role: str) -> Origin:
    own, other = _trace_back(case, reference, starts, role), _trace_back(reference, case, expected_starts, role)
    # Code that both runs have may differ in the reference only because it does in the case.
    is_known = other.own is not None and own.own is not None and _site(other.own) in case.sites
    expected = None if is_known else other.own
    is_omitted = expected is not None and (own.own is None or _site(own.own) in reference.sites)
    stage = other.stage if is_omitted else own.stage
    if role == "gradient" and stage in (None, "backward") and (stopped := _find_stopped_gradient(case, reference)):
        return stopped
    origin = Origin(own.own, expected, is_omitted, stage=stage, is_coarse=own.is_coarse or other.is_coarse)
    if own.own is None or _site(own.own) in reference.sites:
        return origin
    if expected is None:
        return replace(origin, is_other_code=True)
    if expected.place.operator == own.own.place.operator:
        return origin
    first, expected = case.skip_rearranging(own.own), reference.skip_rearranging(expected)
    return replace(origin, own=first, expected=expected, is_other_code=True)


def _trace_back(run: _Graph, other: _Graph, starts: list[int], role: str) -> Origin:
    """Find one run's earliest result, on the way to a landmark, that the other run lacks."""
    results = run.results

    def is_unmatched(at: int) -> bool:
        return not other.has_value_of(run, at)

    def is_written_alike(at: int) -> bool:
        # A copy can put a value that both runs have into the wrong tensor, so the operator must be the same too.
        return any(x.place.operator == results[at].place.operator for x in other.find_counterparts(run, at))

    # In the stages whose landmarks agree, a value that was kept for later may differ only because the code does.
    stages = get_args(Stage)
    agreed = {"gradient": stages[:1], "update": stages[:-1]}.get(role, ())
    starts = [at for at in starts if not is_written_alike(at)]
    indices = run.reach(starts, lambda at: results[at].stage not in agreed and is_unmatched(at))
    if not indices:
        return Origin()
    first = results[indices[0]]
    # The first result to differ shows which of those kept values to follow.
    reached = [results[at] for at in run.reach(indices[:1], is_unmatched) + indices]
    is_coarse = any(x.is_coarse for x in reached)
    if (first.sketch is None or not first.place.source) and any(x.sketch is None for x in reached):
        return Origin(first, stage="reduction", is_coarse=is_coarse)
    stage = "clip" if first.place.source in run.clip_lines else first.stage
    return Origin(next((x for x in reached if x.place.source), first), stage=stage, is_coarse=is_coarse)


def _find_stopped_gradient(case: _Graph, reference: _Graph) -> Origin | None:
    """Find the first result on the way to the loss that both runs compute, but with a gradient for different inputs."""

    def find_stop(run: _Graph, result: Result) -> Result:
        inputs = (run.results[at] for at in result.inputs)
        return next((x for x in inputs if x.place.operator == "aten.detach"), result)

    for at in case.reach(case.losses, lambda _: True):
        if (own := case.results[at]).tracked is None:
            continue
        same = [x for x in reference.find_counterparts(case, at) if x.place.operator == own.place.operator]
        counts = [x.tracked for x in same if x.tracked is not None]
        if counts and own.tracked < min(counts):
            return Origin(find_stop(case, own), stopped_by="case", stage="backward")
        if counts and own.tracked > max(counts):
            return Origin(own, find_stop(reference, same[0]), is_omitted=True, stopped_by="reference", stage="backward")
    return None


def _site(result: Result) -> tuple[str | None, str, str]:
    return result.place.source, result.place.operator, result.stage


def _plain_forms(result: Result, scale: float) -> list[Vector]:
    if result.sketch is None:
        return []
    projections = np.array(result.sketch.projections)
    return [projections] if scale == 1 or result.stage == "update" else [projections, projections / scale]


def _pooled_forms(ranks: list[Trace], rank: int, scale: float) -> list[list[Vector]]:
    """Join each result with those of the same call in the other ranks and micro-batches.

    The parts may be slices of the batch, which share its moments. They may be terms of a sum, as a weight's gradients
    are, or of a mean, as losses are. In backward they are too large by the number of ranks, until they are averaged.
    """

    def list_keys(results: list[Result]) -> list[object]:
        calls = numbered((x.micro_batch, x.place.module, _site(x)) for x in results)
        return [(module, site, call) for (_, module, site), call in calls]

    parts: defaultdict[object, list[Sketch]] = defaultdict(list)
    for results in map(results_of, ranks):
        for key, x in zip(list_keys(results), results, strict=True):
            parts[key] += [x.sketch] if x.sketch else []

    def list_forms(sketches: list[Sketch], stage: str) -> list[Vector]:
        total, world = total_projections(sketches), len(ranks)
        sums = [total / divisor for divisor in {world, len(sketches), world * scale}]
        if all(x.elements == 1 for x in sketches):
            return sums
        return sums + [moments(sketches) / divisor for divisor in {1, scale * (world if stage == "backward" else 1)}]

    own = results_of(ranks[rank])
    keys = list_keys(own)
    stages = {key: x.stage for key, x in zip(keys, own, strict=True)}
    forms = {key: list_forms(parts[key], stage) if parts[key] else [] for key, stage in stages.items()}
    return [forms[key] for key in keys]
