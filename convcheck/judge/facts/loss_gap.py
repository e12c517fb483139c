"""The loss gap: how far a case's loss lies above the fp32 lane's, at the same weights and batch."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import estimate_text
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import LossInFp32, RoundingCost
from convcheck.trace.signals import LOSS, signals_of

_CONFIDENCE = 0.995
"""One-sided. Steps in a row have nearly the same weights, so their gaps are not quite independent."""
_GOOD_PART = 0.25
_SAME_LOSS = 1e-3
"""Relative. Sums in another order move an fp32 loss by less."""


@dataclass(frozen=True)
class Estimate:
    """A mean over the sampled steps."""

    mean: float
    error: float | None
    """Its standard error. None from a single step."""
    count: int

    @classmethod
    def of(cls, values: list[float]) -> Estimate:
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(statistics.fmean(values), error, len(values))

    def exceeds(self, limit: float) -> bool:
        """Beyond what chance in the batches explains."""
        if self.error is None or self.mean <= limit:
            return False
        from scipy.special import stdtrit  # only here, since a healthy case never needs this slow import

        return bool(self.mean - stdtrit(self.count - 1, _CONFIDENCE) * self.error > limit)

    def __str__(self) -> str:
        return estimate_text(self.mean, self.error)


@dataclass(frozen=True)
class LossGap:
    """Of one optimizer's loss, in that loss's units."""

    optimizer: int
    steps: list[int]
    gap: Estimate
    floor: Estimate
    """The part of the gap that comes from the loss's curvature. It varies far less between batches."""
    in_fp32: float
    """The mean of the fp32 lane's loss."""
    losses: list[float]
    """The case's own, at every step."""
    is_positive: bool
    """Whether the loss stays above zero. If not, its size may be no more than an arbitrary constant."""
    is_cross_entropy: bool
    costs: list[RoundingCost]
    """The mean for each module and line, the largest first."""
    restarts: list[str]
    evicted: bool

    @property
    def share(self) -> float | None:
        return self.gap.mean / self.in_fp32 if self.is_positive else None

    @property
    def has_floor(self) -> bool:
        """Whether curvature accounts for a good part of the gap."""
        return self.floor.exceeds(0) and self.floor.mean > _GOOD_PART * self.gap.mean


def loss_gaps(evidence: Evidence) -> list[LossGap]:
    """One for each optimizer whose loss was measured. The largest share of its loss comes first."""
    by_optimizer: defaultdict[int, defaultdict[int, list[LossInFp32]]] = defaultdict(lambda: defaultdict(list))
    for trace in evidence.probe_reruns:
        for sample in _unscaled(trace):
            by_optimizer[sample.optimizer][sample.step].append(sample)
    gaps = [_over_steps(evidence, optimizer, steps) for optimizer, steps in by_optimizer.items()]
    return sorted(gaps, key=lambda x: (-(x.share or 0), x.optimizer))


def differs_in_fp32(evidence: Evidence) -> bool:
    """Whether the case, run in fp32, was seen to train otherwise than the reference. The format cannot explain that."""
    if (in_fp32 := evidence.rerun(Purpose.FP32)) is None:
        return False
    own, reference = signals_of(in_fp32.ranks, evidence.baseline.steps), evidence.baseline.signals
    losses = (name for name in reference if name.family == LOSS and name in own)
    return not all(np.allclose(own[name], reference[name], _SAME_LOSS, 0, equal_nan=True) for name in losses)


def _unscaled(trace: Trace) -> list[LossInFp32]:
    """Without the steps that overflowed."""
    scales = {(x.optimizer, x.step): x.scale or 1.0 for x in trace.records if not x.skipped}
    samples = []
    for x in trace.probed(LossInFp32):
        if (scale := scales.get((x.optimizer, x.step))) and math.isfinite(x.loss + x.in_fp32 + x.floor):
            costs = [replace(cost, gap=cost.gap / scale, floor=cost.floor / scale) for cost in x.costs]
            samples.append(
                replace(x, loss=x.loss / scale, in_fp32=x.in_fp32 / scale, floor=x.floor / scale, costs=costs)
            )
    return samples


def _over_steps(evidence: Evidence, optimizer: int, steps: dict[int, list[LossInFp32]]) -> LossGap:
    """Each step has one sample from each rank, and its loss is their mean."""
    samples = [x for ranks in steps.values() for x in ranks]
    in_fp32 = [statistics.fmean(x.in_fp32 for x in ranks) for ranks in steps.values()]
    own = (x.loss for x in evidence.trace.records if x.optimizer == optimizer)
    losses = [loss for loss in own if loss is not None and math.isfinite(loss)]
    return LossGap(
        optimizer=optimizer,
        steps=sorted(steps),
        gap=Estimate.of([statistics.fmean(x.loss - x.in_fp32 for x in ranks) for ranks in steps.values()]),
        floor=Estimate.of([statistics.fmean(x.floor for x in ranks) for ranks in steps.values()]),
        in_fp32=statistics.fmean(in_fp32),
        losses=losses or in_fp32,
        is_positive=min([*in_fp32, *losses]) >= 0 and max(in_fp32) > 0,
        is_cross_entropy=any(x.is_cross_entropy for x in samples),
        costs=_mean_costs(samples),
        restarts=sorted({name for x in samples for name in x.restarts}),
        evicted=any(x.evicted for x in samples),
    )


def _mean_costs(samples: list[LossInFp32]) -> list[RoundingCost]:
    by_line: defaultdict[tuple[str | None, str | None], list[RoundingCost]] = defaultdict(list)
    for cost in (cost for x in samples for cost in x.costs):
        by_line[cost.place.module, cost.place.source].append(cost)
    means = [
        replace(
            costs[0], gap=sum(x.gap for x in costs) / len(samples), floor=sum(x.floor for x in costs) / len(samples)
        )
        for costs in by_line.values()
    ]
    return sorted(means, key=lambda x: -x.gap)
