"""Measures what the number format itself costs a model, even if the program has no bug.

Bands cannot show this cost, because they are centred on twins that have the format's rounding too. Two measures can:

- The loss gap is the case's loss minus the loss that fp32 computes from the same weights and batch. The shadow step
  measures it, and attributes it to modules and lines (docs/verdicts.md). Its systematic part is the "floor".
- The final loss is compared with that of fp32 runs. This finds harm that leaves no gap at equal weights, such as a line
  search that stalls on rounding noise.
"""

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
    Shared,
    Suspect,
    Verdicts,
    describe_line,
    estimate_text,
    found,
    percent,
    some,
)
from convcheck.core.formats import FORMATS, coarser_than, name_of
from convcheck.judge.checks.places import describe_module, describe_operator, describe_place, has_layers
from convcheck.judge.checks.rounding import MEASURED_IN_EAGER_MODE, OVER_REFERENCE
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import FORCED_AMP, Unprobed
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import FEWEST_GAP_STEPS, MOST_GAP_STEPS
from convcheck.trace.shadow_events import LossInFp32, Place, RoundingCost, Shadowed
from convcheck.trace.signals import LOSS, Series, Signal, signals_of

CHANCE = 0.005
"""One-sided. It is low because consecutive steps have nearly the same weights, so their gaps are not independent."""
_MIN_STEPS = 3
"""A final loss is a mean over at least this many steps."""
_MIN_FLOOR_SHARE = 0.25
"""A floor is reported only if it accounts for this share of the gap."""
_LIMITS_WITHOUT_FLOOR = 3
"""Unless its floor also exceeds the limit, a gap fails only at this many times the limit. Less may be chance."""
_CONVERGED_SHARE = 1e-4
"""A loss, or a cost, that is below this share of the first loss never fails a case."""
_FURTHER_FALL = 20
"""A falling loss may end this many times lower while its floor stays, so warn at a floor this far below the limit."""
_FURTHER_FALL_OF_CROSS_ENTROPY = 2
"""The same margin for a cross-entropy. It is smaller because the cost of rounding falls together with that loss."""
_GROWTH, _EARLY_WARNING = 2, 8
"""In a long run, a floor that has doubled warns from an eighth of the limit. It quadruples as a value doubles."""
_EXPLAINED_SHARE, _MAX_PLACES = 0.8, 3
"""A message names at most _MAX_PLACES places, and stops once they account for _EXPLAINED_SHARE of the cost."""
_MIN_PLACE_SHARE = 0.03
"""A place with a smaller share of the cost is not named, even if no place has more."""
_SAME_LOSS = 1e-3
"""Summing in another order changes an fp32 loss by less than this share."""
_CLEARLY_WORSE = 0.1
"""A final loss counts as worse if it exceeds fp32's by this share. A larger `max_loss_gap` replaces it."""
_CONSISTENT_SHARE = 3 / 4
"""The loss must be higher in this share of the final steps, so that one spike does not decide."""
_TO_ALLOW = "A higher `max_loss_gap:` would allow this cost."


@dataclass(frozen=True)
class Estimate:
    """A mean over the sampled steps."""

    mean: float
    error: float | None
    """The standard error. None if there is only one step."""
    count: int

    @classmethod
    def of(cls, values: list[float]) -> Estimate:
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(statistics.fmean(values), error, len(values))

    def exceeds(self, limit: float, chance: float = CHANCE) -> bool:
        """Whether the mean is above the limit by more than the noise between batches explains (Student's t)."""
        if self.error is None or self.mean <= limit:
            return False
        from scipy.special import stdtrit  # a slow import, which most healthy cases never need

        return bool(self.mean + stdtrit(self.count - 1, chance) * self.error > limit)


@dataclass(frozen=True)
class LossGap:
    """The loss gap of one optimizer's loss, in that loss's units."""

    optimizer: int
    steps: list[int]
    gap: Estimate
    floor: Estimate
    """The loss that rounding would leave if the fp32 loss fell to its minimum. It is far less noisy than the gap."""
    in_fp32: float
    """The mean loss that fp32 computes at the sampled steps."""
    losses: list[float]
    """The case's own loss at every step."""
    is_positive: bool
    """Whether the loss stays above zero. A signed loss may be shifted by any constant, so its size means little."""
    is_cross_entropy: bool
    costs: list[RoundingCost]
    """The mean cost of each module and line, the largest first."""
    restarts: list[str]
    """The operators that the shadow step could not run in fp32."""
    evicted: bool
    """Whether the shadow step dropped some values for lack of memory."""

    @property
    def share(self) -> float | None:
        return self.gap.mean / self.in_fp32 if self.is_positive else None

    @property
    def loss_size(self) -> float:
        """The loss that `max_loss_gap` is relative to. For a signed loss, this is at least the range of its values."""
        return self.in_fp32 if self.is_positive else max(abs(self.in_fp32), max(self.losses) - min(self.losses))

    @property
    def has_floor(self) -> bool:
        return self.floor.exceeds(0) and self.floor.mean > _MIN_FLOOR_SHARE * self.gap.mean


def loss_gaps(evidence: Evidence, of_all_steps: bool = False) -> list[LossGap]:
    """Return a gap for each optimizer whose loss was measured, the largest relative gap first."""
    by_optimizer: defaultdict[int, defaultdict[int, list[LossInFp32]]] = defaultdict(lambda: defaultdict(list))
    for trace in (*evidence.ranks, *evidence.probe_reruns):
        for sample in _collect_unscaled_samples(trace):
            by_optimizer[sample.optimizer][sample.step].append(sample)
    gaps = [_average_gap(evidence, at, x if of_all_steps else _latest(x)) for at, x in by_optimizer.items()]
    return sorted(gaps, key=lambda x: (-(x.share or 0), x.optimizer))


def _latest(samples: dict[int, list[LossInFp32]]) -> dict[int, list[LossInFp32]]:
    """Drop the first half of a run that was sampled along the way, as far as enough steps remain."""
    steps = sorted(samples)
    count = min(max(sum(2 * step > steps[-1] for step in steps), FEWEST_GAP_STEPS), MOST_GAP_STEPS)
    return {step: samples[step] for step in steps[-count:]}


def _collect_unscaled_samples(trace: Trace) -> Iterator[LossInFp32]:
    """Divide each sample by its loss scale, and leave out the steps that overflowed."""
    scales = {(x.optimizer, x.step): x.scale or 1.0 for x in trace.records if not x.skipped}
    for x in trace.probed(LossInFp32):
        if (scale := scales.get((x.optimizer, x.step))) and math.isfinite(x.loss + x.in_fp32 + (x.floor or 0)):
            costs = [replace(cost, gap=cost.gap / scale, floor=cost.floor / scale) for cost in x.costs]
            floor = None if x.floor is None else x.floor / scale
            yield replace(x, loss=x.loss / scale, in_fp32=x.in_fp32 / scale, floor=floor, costs=costs)


def _average_gap(evidence: Evidence, optimizer: int, steps: dict[int, list[LossInFp32]]) -> LossGap:
    """Average the samples over the ranks of each step, and then over the steps."""
    samples = [x for ranks in steps.values() for x in ranks]
    in_fp32 = [statistics.fmean(x.in_fp32 for x in ranks) for ranks in steps.values()]
    floors = ([x.floor for x in ranks if x.floor is not None] for ranks in steps.values())
    recorded = (x.loss for x in evidence.trace.records if x.optimizer == optimizer)
    losses = [loss for loss in recorded if loss is not None and math.isfinite(loss)]
    return LossGap(
        optimizer=optimizer,
        steps=sorted(steps),
        gap=Estimate.of([statistics.fmean(x.loss - x.in_fp32 for x in ranks) for ranks in steps.values()]),
        floor=Estimate.of([statistics.fmean(ranks) for ranks in floors if ranks] or [0.0]),
        in_fp32=statistics.fmean(in_fp32),
        losses=losses or in_fp32,
        is_positive=min([*in_fp32, *losses]) >= 0 and max(in_fp32) > 0,
        is_cross_entropy=any(x.is_cross_entropy for x in samples),
        costs=_average_costs([x for x in samples if x.floor is not None]),
        restarts=sorted({name for x in samples for name in x.restarts}),
        evicted=any(x.evicted for x in samples),
    )


def _average_costs(samples: list[LossInFp32]) -> list[RoundingCost]:
    by_line: defaultdict[tuple[str | None, str | None], list[RoundingCost]] = defaultdict(list)
    for cost in (cost for x in samples for cost in x.costs):
        by_line[cost.place.module, cost.place.source].append(cost)
    count = len(samples)
    means = [
        replace(costs[0], gap=sum(x.gap for x in costs) / count, floor=sum(x.floor for x in costs) / count)
        for costs in by_line.values()
    ]
    return sorted(means, key=lambda x: -x.gap)


def check_loss_gap(evidence: Evidence) -> Verdicts:
    """Judge the loss gap against `max_loss_gap`. Of several optimizers' losses, the worst is reported."""

    def priority(verdict: Finding | Suspect) -> int:
        if isinstance(verdict, Suspect):
            return 1
        return 0 if verdict.severity == "failure" else 2

    gaps = loss_gaps(evidence)
    yield from _list_unmeasured(evidence, gaps)
    verdicts = [(gap, verdict) for gap in gaps if (verdict := _judge_gap(gap, evidence))]
    if own := [verdict for gap, verdict in verdicts if not _is_in_reference(gap, evidence)]:
        yield min(own, key=priority)
    elif verdicts:
        worst = min((verdict for _, verdict in verdicts), key=priority)
        yield Shared(worst.finding if isinstance(worst, Suspect) else worst)


def find_certain_gap(evidence: Evidence, chance: float, floors: dict[int, float]) -> Finding | None:
    """Judge the recent samples of a long run, with this `chance` of taking noise for a gap.

    `floors` has the floors of the whole run, by step. A floor below the limit warns only if it has grown. Later
    samples will show what becomes of a steady one.
    """
    for gap in loss_gaps(evidence, of_all_steps=True):
        limit, negligible = evidence.max_loss_gap * gap.loss_size, _CONVERGED_SHARE * abs(gap.losses[0])
        is_certain = any(x.exceeds(max(limit, negligible), chance) for x in (gap.floor, gap.gap))
        if is_certain and (verdict := _judge_gap(gap, evidence)):
            return replace(verdict.finding, severity="warning") if isinstance(verdict, Suspect) else verdict
        earlier_floors = [floor for step, floor in floors.items() if step < gap.steps[0]]
        if gap.optimizer or not gap.is_positive or len(earlier_floors) < FEWEST_GAP_STEPS:
            continue
        earlier = statistics.median(earlier_floors)
        if gap.floor.exceeds(max(limit / _EARLY_WARNING, negligible, _GROWTH * earlier), chance) and gap.has_floor:
            growth = f"The floor is growing: its median over the earlier samples is {earlier:.2g}."
            return _gap_finding(gap, evidence, "warning").with_remarks(growth)
    return None


def _is_in_reference(gap: LossGap, evidence: Evidence) -> bool:
    """Whether low precision costs the reference about as much. Floors are compared if they can be, as less noisy."""
    in_reference = evidence.baseline.loss_gaps if evidence.baseline else []
    return any(
        gap.floor.mean <= OVER_REFERENCE * x.floor if gap.has_floor else gap.gap.mean <= OVER_REFERENCE * x.gap
        for x in in_reference
        if x.optimizer == gap.optimizer
    )


def _list_unmeasured(evidence: Evidence, gaps: list[LossGap]) -> Verdicts:
    was_tried = any([evidence.reruns, evidence.probed(Shadowed), evidence.probed(Unprobed)])
    if not gaps and evidence.precision != "fp32" and was_tried:
        reason = "convcheck could not recompute the loss of any late step in fp32"
        if evidence.precision == "tf32":
            reason = "TF32 rounds inside the GPU's kernels, where convcheck cannot measure it"
        yield NotChecked("loss-gap", next((x.reason for x in evidence.unprobed("shadow", check="loss-gap")), reason))
    for gap in gaps:
        if len(gap.steps) < FEWEST_GAP_STEPS:
            reason = f"the gap was measured in fewer than {FEWEST_GAP_STEPS} steps, too few to judge"
            yield NotChecked("loss-gap", reason)
        if gap.restarts:
            reason = "convcheck cannot rerun this operator in fp32, so the gap leaves out the rounding of its inputs"
            yield NotChecked(f"loss-gap before {some(gap.restarts, 3)}", reason)
        if gap.evicted:
            yield NotChecked("part of loss-gap", "the fp32 copies of some values did not fit in the memory budget")


def _judge_gap(gap: LossGap, evidence: Evidence) -> Finding | Suspect | None:
    if len(gap.steps) < FEWEST_GAP_STEPS or not gap.loss_size:
        return None
    limit, negligible = evidence.max_loss_gap * gap.loss_size, _CONVERGED_SHARE * abs(gap.losses[0])
    is_falling = _is_falling(gap, evidence)
    is_certain = gap.floor.exceeds(limit) or gap.gap.exceeds(_LIMITS_WITHOUT_FLOOR * limit)
    if is_certain and gap.gap.mean > max(limit, negligible) and (gap.is_positive or is_falling):
        failure = _gap_finding(gap, evidence, "failure")
        # Compiled code rounds a matmul's operands and result as eager mode does. It may keep other values in fp32.
        is_from_matmul = any(cost.has_matmul for cost, _ in _main_costs(gap)[:1])
        if evidence.trace.is_meant_to_compile and not is_from_matmul:
            return _suspect(failure.with_remarks(MEASURED_IN_EAGER_MODE), evidence)
        return failure
    if gap.floor.exceeds(limit) or gap.gap.exceeds(limit):
        warning = _gap_finding(gap, evidence, "warning")
        return _suspect(warning, evidence) if max(gap.floor.mean, gap.gap.mean) > negligible else warning
    if is_falling and gap.floor.exceeds(harmless_floor(gap, evidence)):
        return _gap_finding(gap, evidence, "warning")
    return None


def harmless_floor(gap: LossGap, evidence: Evidence) -> float:
    """Return the largest floor that gets no warning while the loss is still falling."""
    further_fall = _FURTHER_FALL_OF_CROSS_ENTROPY if gap.is_cross_entropy else _FURTHER_FALL
    return max(evidence.max_loss_gap * gap.loss_size / further_fall, _CONVERGED_SHARE * abs(gap.losses[0]))


def _suspect(finding: Finding, evidence: Evidence) -> Suspect:
    """Make a suspect that cannot explain a common factor on gradients or updates, or a departure that fp32 has too."""
    cannot_explain = CAUSES if differs_in_fp32(evidence) else ("gradient-scale", "update-scale")
    return Suspect(replace(finding, severity="failure"), cannot_explain=cannot_explain)


def _is_falling(gap: LossGap, evidence: Evidence) -> bool:
    """Whether the case's or the reference's loss falls. The format may be what stops the case's from falling."""
    name = LOSS.of_optimizer(gap.optimizer)
    return any(fall.is_clear for loss, fall in evidence.loss_falls if loss == name)


def _gap_finding(gap: LossGap, evidence: Evidence, severity: Severity) -> Finding:
    name, size, costs = evidence.precision, gap.loss_size, _main_costs(gap)
    loss = f"the loss of optimizer {gap.optimizer + 1}" if gap.optimizer else "the loss"
    measured = (
        f"With the same weights and batches, {loss} is {estimate_text(abs(gap.gap.mean), gap.gap.error)} "
        f"{'higher' if gap.gap.mean >= 0 else 'lower'} in {name} than in fp32 (mean of {len(gap.steps)} steps, from "
        f"step {gap.steps[0]})."
    )
    of_loss = f"of the fp32 loss ({size:.3g})" if gap.is_positive else f"of the size of this signed loss ({size:.3g})"
    if severity == "warning" and gap.has_floor:
        seen = (
            f"Rounding to {name} adds a floor of about {gap.floor.mean:.2g} to {loss}, which further training may not "
            f"remove. So far that is {percent(gap.floor.mean / size)} {of_loss}.{_describe_costs(costs, evidence)} "
            f"{measured}"
        )
    else:
        seen = (
            f"{measured} That is {percent(gap.gap.mean / size)} {of_loss}, and the limit is "
            f"{percent(evidence.max_loss_gap)}.{_describe_costs(costs, evidence)}"
        )
    if severity == "failure" and FORCED_AMP in evidence.trace.notes:
        seen = f"{name} is not safe to switch on for the whole model. {seen}"
    finding = _cost_finding(gap.steps[0], seen, costs, evidence)
    return replace(finding, severity=severity, expected=f"a gap of up to {evidence.max_loss_gap * size:.2g}")


def _main_costs(gap: LossGap) -> list[tuple[RoundingCost, float]]:
    """Return the places that cost most, each with its share. Shares of the floor are less noisy than the gap's."""
    whole = gap.floor.mean if gap.has_floor else gap.gap.mean
    shares = [(cost, (cost.floor if gap.has_floor else cost.gap) / whole) for cost in gap.costs]
    main: list[tuple[RoundingCost, float]] = []
    for cost, share in sorted(shares, key=lambda x: -x[1])[:_MAX_PLACES]:
        if share > _MIN_PLACE_SHARE and sum(x for _, x in main) < _EXPLAINED_SHARE:
            main.append((cost, min(share, 1.0)))
    return main


def _describe_costs(costs: list[tuple[RoundingCost, float]], evidence: Evidence) -> str:
    places = ((percent(share), describe_place(cost.place, evidence)) for cost, share in costs)
    return "".join(f" {share} of the cost comes from {place}." for share, place in places)


def _cost_finding(step: int | None, seen: str, costs: list[tuple[RoundingCost, float]], evidence: Evidence) -> Finding:
    if not costs:
        remedy = f"Train this model in fp32, or keep parts of it in fp32 and check again. {_TO_ALLOW}"
        return found("precision-loss", step, None, seen, remedy)
    worst, places = costs[0][0], [cost.place for cost, _ in costs]
    *first, last = dict.fromkeys(_name_smallest_place(x, evidence) for x in places)
    names = f"{', '.join(first)} and {last}" if first else last
    if FORMATS[name_of(worst.dtype)].within:
        remedy = f"Leave {names} out of {name_of(worst.dtype)}, and check again."
    else:
        has_half_weights = any(tensor.dtype == worst.dtype for _, tensor in evidence.trace.tensors.values())
        how = "with fp32 weights" if has_half_weights else "inside `torch.autocast(device_type, enabled=False)`"
        remedy = f"Run {names} in fp32, {how} and on inputs cast with `.float()`. Then check again."
    return found("precision-loss", step, worst.place.module, seen, f"{remedy} {_TO_ALLOW}", source=worst.place.source)


def _name_smallest_place(place: Place, evidence: Evidence) -> str:
    module, line = describe_module(place, evidence), describe_line(place)
    if line and has_layers(place.module or "", evidence.ranks):
        return line
    return module or line or describe_operator(place.operator)


def differs_in_fp32(evidence: Evidence) -> bool:
    """Whether the case's fp32 rerun has other losses than the reference in fp32. The format cannot explain that."""
    in_fp32, forced = evidence.rerun(Purpose.FP32), evidence.rerun(Purpose.REFERENCE_IN_FP32)
    if in_fp32 is None or evidence.baseline is None or (evidence.reference_precision != "fp32" and forced is None):
        return False
    rerun = signals_of(in_fp32.ranks, evidence.steps)
    reference = signals_of(forced.ranks, evidence.steps) if forced else evidence.reference_signals
    losses = (name for name in reference if name.family == LOSS and name in rerun)
    tolerance = _SAME_LOSS + evidence.loss_margin
    return not all(np.allclose(rerun[name], reference[name], tolerance, 0, equal_nan=True) for name in losses)


@dataclass(frozen=True)
class LossTail:
    """The last quarter of one loss curve, in the case and in the reference."""

    signal: Signal
    at: list[int]
    """The indices of those steps."""
    case: Series
    reference: Series
    margin: float
    """The smallest difference in the final loss that counts."""

    def level(self, loss: Series) -> float:
        """Return the mean of a loss curve over these steps."""
        return float(loss[self.at].mean())

    @property
    def has_converged(self) -> bool:
        first = self.reference[np.isfinite(self.reference)][0]
        return bool(self.reference[self.at].min() >= 0 and self.level(self.case) < _CONVERGED_SHARE * first)

    def separates(self, rounded: list[Series], exact: list[Series]) -> bool:
        """Whether the case and all `rounded` runs end clearly above the reference and all `exact` runs."""
        rounded, exact = [self.case, *rounded], [self.reference, *exact]
        distance = np.min([self.level(x) for x in rounded]) - np.max([self.level(x) for x in exact])
        is_above = np.min(rounded, 0)[self.at] > np.max(exact, 0)[self.at]
        return bool(distance > self.margin and is_above.mean() >= _CONSISTENT_SHARE)


def check_final_loss(evidence: Evidence) -> Verdicts:
    """Find a loss that ends above fp32's by more than the variation between fp32 runs explains."""
    twin_runs = (x for x in evidence.reruns if x.purpose in (Purpose.TWIN, Purpose.FP32_TWIN))
    if problem := next((x.problem for x in twin_runs if x.problem), None):
        reason = f"the loss ends above the reference's, and a rerun to find out why failed. {problem.splitlines()[0]}"
        yield NotChecked("final loss", reason.removesuffix("."), due=True)
        return
    for tail in worse_final_losses(evidence):
        rounded, exact = (rerun_losses(evidence, x, tail.signal) for x in (Purpose.TWIN, Purpose.FP32_TWIN))
        if rounded and exact and not tail.has_converged and tail.separates(rounded, exact):
            yield _final_loss_finding(tail, rounded, exact, evidence)


def _final_loss_finding(tail: LossTail, rounded: list[Series], exact: list[Series], evidence: Evidence) -> Finding:
    def span(losses: list[Series]) -> str:
        levels = sorted(map(tail.level, losses))
        return " to ".join(dict.fromkeys([f"{levels[0]:.3g}", f"{levels[-1]:.3g}"]))

    name = evidence.precision
    seen = (
        f"Training ends worse in {name} than in {evidence.reference_precision}: over steps {tail.at[0] + 1} to "
        f"{tail.at[-1] + 1}, {tail.signal.in_words} averages {tail.level(tail.case):.3g} against "
        f"{tail.level(tail.reference):.3g}. Rounding alone causes this: {len(rounded)} runs of the reference with "
        f"simulated {name} rounding end at {span(rounded)}, while {len(exact)} runs with that rounding only in their "
        f"first steps end at {span(exact)}."
    )
    # Name places only if the gap is large enough to report. Otherwise their costs are noise.
    gaps = (x for x in loss_gaps(evidence) if LOSS.of_optimizer(x.optimizer) == tail.signal)
    costs = next((_main_costs(gap) for gap in gaps if _judge_gap(gap, evidence)), [])
    finding = _cost_finding(None, seen + _describe_costs(costs, evidence), costs, evidence)
    return replace(finding, expected=span([tail.reference, *exact]))


def higher_final_losses(evidence: Evidence) -> Iterator[LossTail]:
    """Yield each loss that ends clearly above a more precise reference's."""
    if evidence.baseline is None or evidence.why_no_bands or evidence.reference_skips or not evidence.must_learn:
        return
    if evidence.precision not in coarser_than(evidence.reference_precision):
        return
    stored, share = evidence.reference_signals, max(_CLEARLY_WORSE, evidence.max_loss_gap)
    for name in stored:
        case, reference = evidence.signals.get(name), (evidence.replay or stored).get(name)
        if name.family != LOSS or case is None or reference is None:
            continue
        at = _final_steps(case + reference + stored[name])
        if not at or not (size := _final_loss_size(reference, at)):
            continue
        tail = LossTail(name, at, case, reference, share * size)
        if tail.separates([], []):
            yield tail


def worse_final_losses(evidence: Evidence) -> Iterator[LossTail]:
    """Yield each loss that ends clearly above a more precise reference's, in the case and in the twins' mean."""
    share = max(_CLEARLY_WORSE, evidence.max_loss_gap)
    for tail in higher_final_losses(evidence):
        if band := bands_of(evidence.required_baseline, evidence.precision).get(tail.signal):
            stored = evidence.reference_signals[tail.signal]
            # Half the share is enough: the band's centre is a mean that includes the reference, stored to two digits.
            if tail.level(band.at(0)) - tail.level(stored) > share / 2 * _final_loss_size(stored, tail.at):
                yield tail


def twins_end_worse(evidence: Evidence) -> bool:
    """Whether the mean of the baseline's twins ends clearly above the reference, whatever the case does."""
    for name, band in bands_of(evidence.required_baseline, evidence.precision).items():
        at = _final_steps(loss := evidence.reference_signals[name]) if name.family == LOSS else []
        if at and (band.at(0) - loss)[at].mean() > _CLEARLY_WORSE / 2 * _final_loss_size(loss, at) > 0:
            return True
    return False


def _final_steps(loss: Series) -> list[int]:
    """Return the indices of the last quarter of the finite values, or none if there are too few."""
    finite: list[int] = np.flatnonzero(np.isfinite(loss)).tolist()
    return finite[-max(len(finite) // 4, _MIN_STEPS) :] if len(finite) >= 2 * _MIN_STEPS else []


def _final_loss_size(loss: Series, at: list[int]) -> float:
    """Return the final loss, or how far a signed loss falls. That is 0 if it has no clear fall, like a policy loss."""
    if np.nanmin(loss) >= 0:
        return float(loss[at].mean())
    fall = learning.fall(loss)
    return fall.first - fall.last if fall and fall.is_clear else 0.0


def rerun_losses(evidence: Evidence, purpose: Purpose, name: Signal) -> list[Series]:
    """Return the loss curves of the reruns with that purpose. Missing values are NaN, so `separates` gives False."""
    steps = evidence.steps
    runs = (signals_of(x.ranks, steps) if x.ranks else {} for x in evidence.reruns if x.purpose is purpose)
    return [signals.get(name, np.full(steps, np.nan)) for signals in runs]
