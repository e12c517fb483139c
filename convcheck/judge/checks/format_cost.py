"""Measures what the number format itself costs the model: the loss gap, and the final loss."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from convcheck.baseline import learning
from convcheck.baseline.bands import bands_of
from convcheck.core.causes import CAUSES
from convcheck.core.findings import (
    Finding,
    NotChecked,
    Severity,
    Suspect,
    Verdicts,
    estimate_text,
    found,
    module_text,
    percent,
    some,
)
from convcheck.core.formats import FORMATS, name_of
from convcheck.judge.checks.rounding import place_text
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import FORCED_AMP
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import LossInFp32, RoundingCost
from convcheck.trace.signals import LOSS, Series, Signal, signals_of

_CONFIDENCE = 0.995
"""One-sided. Steps in a row have nearly the same weights, so their gaps are not quite independent."""
_GOOD_PART = 0.25
_SAME_LOSS = 1e-3
"""Relative. Sums in another order move an fp32 loss by less."""


_FEWEST_STEPS = 3
"""Fewer give no useful standard error."""
_WITHOUT_FLOOR = 3
"""Times the limit. A smaller gap that the loss's curvature does not account for may be luck in how weights round."""
_CONVERGED = 1e-4
"""Of the first loss. A cost this small limits only a loss that has fallen ten-thousandfold."""
_FALLS_FURTHER = 20
"""A loss that is still falling may well end this many times lower, and its floor stays where it is."""
_CROSS_ENTROPY_FALLS_FURTHER = 2
"""A cross-entropy's curvature falls with it, and so does the cost of rounding."""
_MOST_OF_IT, _MOST_PLACES = 0.8, 3
"""Places are named until they account for this share of the cost."""
_LEAST_SHARE = 0.03
"""A place with less is no answer, even if none has more."""


_CLEARLY_WORSE = 0.1
"""A share of fp32's final loss, or of its fall if it can be negative. A larger `max_loss_gap` replaces it."""
_FEWEST_FINAL_STEPS = 3
_CONSISTENT = 3 / 4
"""Of the final steps. One spike must not carry the mean."""
_CONVERGED_LOSS = 1e-4
"""Of its first value. A loss that has fallen so far has converged, however much lower fp32's is."""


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


def check_loss_gap(evidence: Evidence) -> Verdicts:
    gaps = loss_gaps(evidence)
    yield from _not_checked(evidence, gaps)
    said = [x for gap in gaps if len(gap.steps) >= _FEWEST_STEPS and (x := _judged(gap, evidence))]
    yield from sorted(said, key=lambda x: 1 if isinstance(x, Suspect) else 0 if x.severity == "failure" else 2)[:1]


def _not_checked(evidence: Evidence, gaps: list[LossGap]) -> Verdicts:
    if not gaps and evidence.precision != "fp32" and evidence.reruns:
        reason = "the shadow step could not follow any late step in fp32 as far as its loss"
        if evidence.precision == "tf32":
            reason = "TF32 rounds inside kernels, where the shadow step cannot follow it"
        yield NotChecked("loss-gap", next((x.reason for x in evidence.unprobed("shadow", check="loss-gap")), reason))
    for gap in gaps:
        if len(gap.steps) < _FEWEST_STEPS:
            yield NotChecked("loss-gap", f"it was measured in fewer than {_FEWEST_STEPS} steps, too few to judge")
        if gap.restarts:
            reason = "the shadow step cannot run that in fp32, so earlier rounding on that path is left out"
            yield NotChecked(f"loss-gap before {some(gap.restarts, 3)}", reason)
        if gap.evicted:
            yield NotChecked("part of loss-gap", "some values did not fit into the shadow step's memory budget")


def _judged(gap: LossGap, evidence: Evidence) -> Finding | Suspect | None:
    # A signed loss may be shifted by any constant, so it is measured by how far it moves.
    size = gap.in_fp32 if gap.is_positive else max(abs(gap.in_fp32), max(gap.losses) - min(gap.losses))
    allowed, negligible = evidence.max_loss_gap * size, _CONVERGED * abs(gap.losses[0])
    if not size:
        return None
    is_falling = _is_falling(gap, evidence)
    is_certain = gap.floor.exceeds(allowed) or gap.gap.exceeds(_WITHOUT_FLOOR * allowed)
    if is_certain and gap.gap.mean > max(allowed, negligible) and (gap.is_positive or is_falling):
        return _as_it_ran(_finding(gap, evidence, size, "failure"), gap, evidence)
    if gap.floor.exceeds(allowed) or gap.gap.exceeds(allowed):
        warning = _finding(gap, evidence, size, "warning")
        return _suspect(warning, evidence) if max(gap.floor.mean, gap.gap.mean) > negligible else warning
    further = _CROSS_ENTROPY_FALLS_FURTHER if gap.is_cross_entropy else _FALLS_FURTHER
    if is_falling and gap.floor.exceeds(max(allowed / further, negligible)):
        return _finding(gap, evidence, size, "warning")
    return None


def _is_falling(gap: LossGap, evidence: Evidence) -> bool:
    """In the case or in the reference, since the format may be what keeps it from falling."""
    name = LOSS.of_optimizer(gap.optimizer)
    falls = (learning.falls(signals).get(name) for signals in (evidence.signals, evidence.baseline.signals))
    return any(fall and fall.is_clear for fall in falls)


def _as_it_ran(finding: Finding, gap: LossGap, evidence: Evidence) -> Finding | Suspect:
    """Compiled code rounds a matmul's operands and result as eager mode does. It may keep other values in fp32."""
    if not evidence.trace.notes.get("graphs") or any(cost.has_matmul for cost, _ in _main_costs(gap)[:1]):
        return finding
    remark = "That was measured in eager mode. A compiler may keep those values in fp32."
    return _suspect(finding.with_remarks(remark), evidence)


def _suspect(finding: Finding, evidence: Evidence) -> Suspect:
    """Rounding cannot explain a common factor in the gradients or updates, nor a departure that fp32 has too."""
    cannot_explain = CAUSES if differs_in_fp32(evidence) else ("gradient-scale", "update-scale")
    return Suspect(replace(finding, severity="failure"), cannot_explain=cannot_explain)


def _finding(gap: LossGap, evidence: Evidence, size: float, severity: Severity) -> Finding:
    name, limit, costs = evidence.precision, percent(evidence.max_loss_gap), _main_costs(gap)
    loss = f"the loss of optimizer {gap.optimizer + 1}" if gap.optimizer else "the loss"
    measured = (
        f"At the same weights and batches, {loss} in {name} minus the loss in fp32 is {gap.gap}, as a mean of "
        f"{len(gap.steps)} steps from step {gap.steps[0]}."
    )
    whole = "the fp32 loss at those weights" if gap.is_positive else "this signed loss's size or range"
    of_size = f"of {whole}, {size:.3g}"
    if severity == "warning" and gap.has_floor:
        seen = (
            f"Rounding to {name} puts a floor of about {gap.floor.mean:.2g} under {loss}, at these weights. "
            f"So far the floor is {percent(gap.floor.mean / size)} {of_size}.{_origin(costs)} {measured}"
        )
    else:
        seen = f"{measured} That is {percent(gap.gap.mean / size)} {of_size}; the limit is {limit}.{_origin(costs)}"
    if severity == "failure" and FORCED_AMP in evidence.trace.notes:
        seen = f"{name} is not safe to switch on for the whole model. {seen}"
    place = costs[0][0].place if costs else None
    return found(
        "precision-loss",
        gap.steps[0],
        place.module if place else None,
        seen,
        f"{_remedy([cost for cost, _ in costs], evidence)} To accept the cost, raise max_loss_gap (--max-loss-gap).",
        expected=f"a gap of up to {evidence.max_loss_gap * size:.2g}",
        source=place.source if place else None,
        severity=severity,
    )


def _main_costs(gap: LossGap) -> list[tuple[RoundingCost, float]]:
    """With the share of each. Where there is a floor, its shares are far less noisy than the gap's."""
    whole = gap.floor.mean if gap.has_floor else gap.gap.mean
    shares = [(cost, (cost.floor if gap.has_floor else cost.gap) / whole) for cost in gap.costs]
    main: list[tuple[RoundingCost, float]] = []
    for cost, share in sorted(shares, key=lambda x: -x[1])[:_MOST_PLACES]:
        if share > _LEAST_SHARE and sum(x for _, x in main) < _MOST_OF_IT:
            main.append((cost, min(share, 1.0)))
    return main


def _origin(costs: list[tuple[RoundingCost, float]]) -> str:
    return "".join(f" {percent(share)} of it comes from {place_text(cost.place)}." for cost, share in costs)


def _remedy(costs: list[RoundingCost], evidence: Evidence) -> str:
    if not costs:
        return "Train this model in fp32, or keep parts of it in fp32 and check again."
    places = [module_text(x.place.module) if x.place.module else x.place.source or x.place.operator for x in costs]
    names = " and ".join(dict.fromkeys(places))
    if FORMATS[name_of(costs[0].dtype)].within:
        return f"Leave {names} out of {name_of(costs[0].dtype)}, and check again."
    has_half_weights = any(tensor.dtype == costs[0].dtype for _, tensor in evidence.trace.tensors.values())
    how = "with fp32 weights" if has_half_weights else "inside `torch.autocast(device_type, enabled=False)`"
    return f"Run {names} in fp32, {how} and on inputs cast with `.float()`. Then check again."


@dataclass(frozen=True)
class LossTail:
    """The last quarter of one loss curve, where the case is clearly above the reference."""

    signal: Signal
    at: list[int]
    """The indices of those steps."""
    case: Series
    reference: Series
    margin: float
    """The least difference that counts."""

    def level(self, loss: Series) -> float:
        return float(loss[self.at].mean())

    @property
    def has_converged(self) -> bool:
        first = self.reference[np.isfinite(self.reference)][0]
        return bool(self.reference[self.at].min() >= 0 and self.level(self.case) < _CONVERGED_LOSS * first)

    def separates(self, rounded: list[Series], exact: list[Series]) -> bool:
        """Whether the case and all `rounded` runs end above the reference and all `exact` ones."""
        rounded, exact = [self.case, *rounded], [self.reference, *exact]
        gap = np.min([self.level(x) for x in rounded]) - np.max([self.level(x) for x in exact])
        above = np.min(rounded, 0)[self.at] > np.max(exact, 0)[self.at]
        return bool(gap > self.margin and above.mean() >= _CONSISTENT)


def worse_final_losses(evidence: Evidence) -> Iterator[LossTail]:
    """The losses that end clearly above fp32's, and whose twins do so on average. Chaos alone can still do that."""
    if evidence.precision == "fp32" or evidence.meant_to_differ or not evidence.must_learn:
        return
    stored, share = evidence.baseline.signals, max(_CLEARLY_WORSE, evidence.max_loss_gap)
    for name, band in bands_of(evidence.baseline, evidence.precision).items():
        case, reference = evidence.signals.get(name), (evidence.replay or stored).get(name)
        if name.family != LOSS or case is None or reference is None:
            continue
        known = np.flatnonzero(np.isfinite(case + reference + stored[name])).tolist()
        at = known[-max(len(known) // 4, _FEWEST_FINAL_STEPS) :]
        if len(known) < 2 * _FEWEST_FINAL_STEPS or not (size := _size(reference, at)):
            continue
        ending = LossTail(name, at, case, reference, share * size)
        # The band's centre is a mean that includes the reference, and is stored to two digits.
        twins_excess = ending.level(band.at(0)) - ending.level(stored[name])
        if twins_excess > share / 2 * _size(stored[name], at) and ending.separates([], []):
            yield ending


def _size(loss: Series, at: list[int]) -> float:
    """What a difference is a share of. Zero for a signed loss that does not fall, such as a policy's or a critic's."""
    if np.nanmin(loss) >= 0:
        return float(loss[at].mean())
    fall = learning.fall(loss)
    return fall.first - fall.last if fall and fall.is_clear else 0.0


def rerun_losses(evidence: Evidence, purpose: Purpose, name: Signal) -> list[Series]:
    """Of the reruns of that purpose. One that lacks a value has NaN there, and then nothing separates."""
    steps = evidence.baseline.steps
    runs = (signals_of(x.ranks, steps) if x.ranks else {} for x in evidence.reruns if x.purpose is purpose)
    return [signals.get(name, np.full(steps, np.nan)) for signals in runs]


def check_final_loss(evidence: Evidence) -> Verdicts:
    twin_runs = (x for x in evidence.reruns if x.purpose in (Purpose.TWIN, Purpose.FP32_TWIN))
    if problem := next((x.problem for x in twin_runs if x.problem), None):
        reason = f"it ends above fp32's, and a twin that could tell why did not finish. {problem.splitlines()[0]}"
        yield NotChecked("final loss", reason.removesuffix("."), due=True)
        return
    for ending in worse_final_losses(evidence):
        twins, exact = (rerun_losses(evidence, x, ending.signal) for x in (Purpose.TWIN, Purpose.FP32_TWIN))
        if twins and exact and not ending.has_converged and ending.separates(twins, exact):
            name, steps = evidence.precision, f"steps {ending.at[0] + 1} to {ending.at[-1] + 1}"
            seen = (
                f"It ends worse than fp32: over {steps}, {ending.signal.in_words} averages "
                f"{ending.level(ending.case):.3g} against {ending.level(ending.reference):.3g}. Rounding to {name} is "
                f"enough to do that: {len(twins)} fp32 runs with that rounding added end at {_span(ending, twins)}, "
                f"and {len(exact)} that have it only in their first steps end at {_span(ending, exact)}."
            )
            remedy = (
                f"Keep the sensitive layers out of {name}, or train this model in fp32. To accept the cost, raise "
                "max_loss_gap (--max-loss-gap)."
            )
            expected = _span(ending, [ending.reference, *exact])
            yield found("precision-loss", None, None, seen, remedy, expected=expected)


def _span(ending: LossTail, losses: list[Series]) -> str:
    levels = sorted(map(ending.level, losses))
    return " to ".join(dict.fromkeys([f"{levels[0]:.3g}", f"{levels[-1]:.3g}"]))
