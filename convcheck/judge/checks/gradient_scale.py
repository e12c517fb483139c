"""Explains a departure from the bands as one common factor on the gradients or on the updates.

A factor that equals the loss scale, the number of ranks or the number of micro-batches identifies the bug.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convcheck.baseline.bands import ALARM
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.core.findings import Finding, Verdicts, found, more, scale_text
from convcheck.core.formats import MIN_LOSS_SCALE
from convcheck.judge.alignment import relative_scale
from convcheck.judge.checks.first_departure import Phase, find_first_departure
from convcheck.judge.checks.nonfinite import failing_step
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import (
    GRADIENT,
    GRADIENT_DIRECTION,
    LOSS,
    RATIO,
    UNCLIPPED,
    UPDATE,
    UPDATE_DIRECTION,
    WEIGHT_CHANGE,
    Signal,
)

_FACTOR_TOLERANCE = 0.05
"""A factor this close to the loss scale, or to the number of ranks, is taken to be that number."""
_SCALED_WITHIN = 2
"""Without bands, a gradient counts as scaled if its ratio to the reference's is within this factor of the scale."""
_LEAST_AGREEING_SHARE = 0.75
"""This share of the out-of-band tensors must agree on a factor. The others may be mostly rounding error."""
_RELATIVE_SPREAD, _MOST_SPREAD = 1 / 4, 0.2
"""A tensor agrees if |log(ratio / factor)| is within _RELATIVE_SPREAD * |log(factor)| and within _MOST_SPREAD."""
_LEAST_RATIO = 1e-30
"""Keeps the logarithms of zero and of infinity finite."""
_GRADIENTS_SHARE = 0.5
"""The optimizer is not at fault if log(the gradients' ratio) exceeds this share of log(the updates' factor)."""
_FITS_WITHIN = 3
"""A tensor fits a factor if dividing by it brings the tensor within this many standard deviations."""
_RELATIVE_DIRECTION_ERROR, _MOST_DIRECTION_ERROR = 1 / 2, 0.5
"""Scaling changes no direction, so a direction error above min(relative * |log(factor)|, most) rules out a factor."""
LOOK_FOR_A_FACTOR = "Look for a factor on the loss, or on the gradients between backward() and the optimizer step."


@dataclass(frozen=True)
class _CommonFactor:
    """A factor, and how well it fits the tensors of the affected optimizers. A tensor in no list is too noisy."""

    value: float
    first: Departure
    fitting: list[str]
    contradicting: list[str]
    still_out_of_band: list[str]
    """The contradicting tensors that stay outside their bands even when the factor is divided out."""
    tensor_count: int

    @property
    def fits_most(self) -> bool:
        return len(self.fitting) > len(self.contradicting) or not self.contradicting


def check_accumulation(evidence: Evidence) -> Verdicts:
    """Report a zero_grad() between the backward passes of one step, if the reference has none there."""
    # A program may copy its gradients before it clears them, so this is a fault only if they then differ.
    first = find_first_departure(evidence)
    if first is None or first.phase is not Phase.BACKWARD:
        return
    for record, expected in evidence.paired:
        if record.step == first.step and record.cleared_backwards and expected.cleared_backwards == 0:
            seen = (
                f"zero_grad() is called after {record.cleared_backwards} of this step's {record.backwards} backward "
                "passes, and the accumulated gradients differ from the reference's."
            )
            remedy = "Call zero_grad() once per optimizer step, not once per micro-batch."
            finding = found("gradient-scale", record.step, None, seen, remedy)
            yield finding.at_call("The call is", record.calls.get("zero_grad"))


def check_unscaling(evidence: Evidence) -> Verdicts:
    """Explain a run that blows up by gradients that were never unscaled. Such a run gets no bands."""
    first = next(iter(evidence.trace.applied), None)
    if first is None or evidence.baseline is None or failing_step(evidence.ranks) is None:
        return
    scale, signals = relative_scale(first, evidence.reference), evidence.reference_signals
    # Skipped steps leave the weights as they were, so the first applied step compares with the reference's first.
    expected = {name: float(signals[GRADIENT.of(name)][0]) for name in first.gradients if GRADIENT.of(name) in signals}
    ratios = {name: first.gradients[name] / norm for name, norm in expected.items() if norm > 0}
    names = [name for name, ratio in ratios.items() if scale / _SCALED_WITHIN < ratio < scale * _SCALED_WITHIN]
    if names and scale >= MIN_LOSS_SCALE:
        seen = (
            f"The gradient of {names[0]} is still multiplied by the loss scale, {scale_text(first.scale or 1)}, when "
            f"the weights are updated: it is {ratios[names[0]]:.3g} times the reference's."
        )
        seen += more(len(names) - 1, "tensor")
        remedy = _advise_unscaling(evidence)
        yield found("gradient-scale", first.step, names[0], seen, remedy, expected=f"{expected[names[0]]:.4g}")


def _advise_unscaling(evidence: Evidence) -> str:
    if evidence.trace.has_manual_updates:
        return "Divide every gradient by the loss scale before the update, as in `p.grad /= scaler.get_scale()`."
    return "Unscale every parameter group before the optimizer step."


def check_common_factor(evidence: Evidence) -> Verdicts:
    departures = [x for x in evidence.comparison.departures if not x.drift and x.family != LOSS]
    if not departures:
        return
    step = departures[0].step
    earliest = [x for x in departures if x.step == step]
    loss = next((x for x in evidence.comparison.departures if x.family == LOSS and x.step <= step), None)
    if any(x.family in (GRADIENT, UNCLIPPED) for x in earliest):
        yield from _check_gradient_factor(step, earliest, loss, evidence)
    elif loss is None:
        yield from _check_update_factor(step, earliest, evidence)


def _check_gradient_factor(
    step: int, earliest: list[Departure], loss: Departure | None, evidence: Evidence
) -> Verdicts:
    unclipped = next((x for x in earliest if x.family == UNCLIPPED), None)
    comparison = _compare_gradients(evidence.comparison, undo_clipping=unclipped is not None)
    departures = [x for x in comparison.departures if x.step == step and not x.drift]
    factor = _fit_factor(departures, GRADIENT, comparison, evidence)
    if factor is None or _changes_direction(factor, GRADIENT_DIRECTION, earliest):
        return
    # If the loss is off by a different factor, the forward pass differs, and not merely the scale.
    if loss and (factor.still_out_of_band or not _is_near(_ratio(loss), factor.value)):
        return
    if factor.fits_most or _is_loss_scale(factor.value, evidence.scale_at(step)):
        yield _describe_gradient_factor(factor, unclipped, evidence)


def _check_update_factor(step: int, earliest: list[Departure], evidence: Evidence) -> Verdicts:
    # Single updates of half-precision weights may have no band. Their cumulative change then shows the factor.
    updates = [x for x in earliest if x.family in (UPDATE, RATIO)]
    departures = updates or [x for x in earliest if x.family == WEIGHT_CHANGE]
    factor = _fit_factor(departures, UPDATE if updates else WEIGHT_CHANGE, evidence.comparison, evidence)
    if factor is None or _gradients_carry(factor.value, step, evidence):
        return
    if any(x.family == GRADIENT_DIRECTION for x in earliest) or _changes_direction(factor, UPDATE_DIRECTION, earliest):
        return
    if factor.fits_most or not factor.value or _fill_parameter_groups(factor.fitting, evidence):
        yield _describe_update_factor(factor, evidence)


def _compare_gradients(comparison: Comparison, undo_clipping: bool) -> Comparison:
    """Compare only the gradient norms. Clipping is undone because one large gradient makes it shrink all the rest."""
    signals, bands, undo = comparison.signals, comparison.bands, np.ones(1)
    if undo_clipping and UNCLIPPED in bands and GRADIENT in bands:
        with np.errstate(all="ignore"):
            undo = signals[UNCLIPPED] / signals[GRADIENT] / (bands[UNCLIPPED].at(0) / bands[GRADIENT].at(0))
        undo = np.where(np.isfinite(undo), undo, 1.0)
    return Comparison({name: x * undo for name, x in signals.items() if name.family == GRADIENT}, bands)


def _fit_factor(
    departures: list[Departure], family: Signal, comparison: Comparison, evidence: Evidence
) -> _CommonFactor | None:
    """Estimate a factor from the departures, and then test it on every tensor of the same optimizers."""
    factor = _estimate_factor(departures) if departures else None
    if factor is None:
        return None
    first, tensors = next((x for x in departures if x.subject), departures[0]), evidence.reference.tensors
    optimizers = {tensors[x.subject][0] for x in departures if x.subject in tensors}
    names = [name for name, (optimizer, _) in tensors.items() if optimizer in optimizers or not optimizers]
    scores = [comparison.departure(family.of(x), first.step) for x in names if family.of(x) in comparison.bands]
    scores = [x for x in scores if not math.isnan(x.z)]
    fitting, contradicting, still_out_of_band = [], [], []
    for score in scores:
        name, band = str(score.subject), comparison.bands[score.signal]
        residual = abs(band.z(comparison.signals[score.signal] / factor)[score.step - 1]) if factor else math.inf
        if _agrees(_ratio(score), factor) or residual <= _FITS_WITHIN < abs(score.z):
            fitting.append(name)
        elif residual > _FITS_WITHIN:
            contradicting.append(name)
            if residual > ALARM:
                still_out_of_band.append(name)
    first = next((x for x in departures if x.subject in fitting), first)
    return _CommonFactor(factor, first, fitting, contradicting, still_out_of_band, len(scores))


def _estimate_factor(departures: list[Departure]) -> float | None:
    """Return the median ratio to the reference, if most of the tensors agree on it."""
    ratios = np.array([_ratio(x) for x in [x for x in departures if x.subject] or departures])
    if np.median(ratios) == 0:
        return 0.0
    factor = math.exp(np.median(np.log(np.clip(ratios, _LEAST_RATIO, 1 / _LEAST_RATIO))))
    return factor if np.mean([_agrees(ratio, factor) for ratio in ratios]) >= _LEAST_AGREEING_SHARE else None


def _ratio(departure: Departure) -> float:
    return departure.value / departure.expected if departure.expected else math.inf


def _agrees(ratio: float, factor: float) -> bool:
    if not factor:
        return not ratio
    distance = abs(math.log(min(max(ratio, _LEAST_RATIO), 1 / _LEAST_RATIO) / factor))
    return distance <= min(_RELATIVE_SPREAD * abs(math.log(factor)), _MOST_SPREAD)


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_FACTOR_TOLERANCE)


def _is_loss_scale(factor: float, scale: float | None) -> bool:
    return scale is not None and scale >= MIN_LOSS_SCALE and (_is_near(factor, scale) or _is_near(factor, 1 / scale))


def _fill_parameter_groups(names: list[str], evidence: Evidence) -> bool:
    """Whether these tensors make up most of their parameter groups, which have learning rates of their own."""
    groups = {name: (optimizer, tensor.group) for name, (optimizer, tensor) in evidence.trace.tensors.items()}
    affected = {groups[name] for name in names if name in groups}
    return len(names) > 1 and len(names) >= _LEAST_AGREEING_SHARE * sum(x in affected for x in groups.values())


def _changes_direction(factor: _CommonFactor, family: Signal, departures: list[Departure]) -> bool:
    if not factor.value:
        return False
    limit = min(_RELATIVE_DIRECTION_ERROR * abs(math.log(factor.value)), _MOST_DIRECTION_ERROR)
    changed = {x.subject for x in departures if x.family == family and x.value > limit}
    return 2 * len(changed.intersection(factor.fitting)) > len(factor.fitting)


def _gradients_carry(factor: float, step: int, evidence: Evidence) -> bool:
    """Whether the gradients already have the updates' factor, though their own bands are too wide to show it."""
    if not factor or GRADIENT not in evidence.comparison.bands:
        return False
    ratio = _ratio(evidence.comparison.departure(GRADIENT, step))
    if evidence.noise and abs(ratio - 1) < evidence.noise.gradient_margin:  # another batch would give this ratio too
        return False
    return ratio > 0 and math.log(ratio) / math.log(factor) > _GRADIENTS_SHARE


def _describe_factor(factor: _CommonFactor, noun: str, evidence: Evidence) -> str:
    size = f"is {factor.value:.3g} times the reference's" if factor.value else "is zero"
    count = len(factor.fitting)
    if count == factor.tensor_count == sum(GRADIENT.of(x) in evidence.signals for x in evidence.reference.tensors):
        return f"Every {noun} {size}."
    if factor.first.subject is None:
        return f"The norm of the whole {noun} {size}."
    others = f" The same holds for {count} of {factor.tensor_count} tensors." if count > 1 else ""
    return f"The {noun} of {factor.first.subject} {size}.{others}"


def _describe_clipped_factor(factor: _CommonFactor, unclipped: Departure | None, evidence: Evidence) -> str:
    """Describe a factor that may have been fitted with clipping undone, which the optimizer then never sees."""
    seen = _describe_factor(factor, "gradient", evidence)
    if unclipped is None or GRADIENT not in evidence.comparison.bands:
        return seen
    before, after = _ratio(unclipped), _ratio(evidence.comparison.departure(GRADIENT, unclipped.step))
    if _is_near(before, after):
        return seen
    if factor.first.subject and len(factor.fitting) < factor.tensor_count:
        return f"With clipping undone, {seen[0].lower()}{seen[1:]}"
    return (
        f"The gradient norm that reaches the optimizer is {after:.3g} times the reference's, but the norm that "
        f"clipping measured is {before:.3g} times the reference's."
    )


def _describe_gradient_factor(factor: _CommonFactor, unclipped: Departure | None, evidence: Evidence) -> Finding:
    step = factor.first.step
    scale, world = evidence.scale_at(step) or 1.0, len({trace.data_group for trace in evidence.ranks})
    backwards = evidence.trace.steps[step - 1].backwards
    explanations = [
        (scale, f"the loss scale, {scale_text(scale)}. {_advise_unscaling(evidence)}"),
        (1 / scale, f"one over the loss scale, {scale_text(scale)}. Unscale the gradients only once."),
    ]
    # A factor from ranks or micro-batches would have been there from the first applied step.
    if not any(earlier.step < step for earlier in evidence.trace.applied):
        explanations += [
            (world, f"the number of ranks, {world}. Average the gradients over the ranks instead of summing them."),
            (1 / world, f"one over the number of ranks, {world}. The gradients are already averaged over the ranks."),
            (backwards, f"the number of micro-batches, {backwards}. Divide each micro-batch's loss by it."),
            (1 / max(backwards, 1), f"one over the number of micro-batches, {backwards}. Divide by it only once."),
        ]
    matches = [text for value, text in explanations if value != 1 and _is_near(factor.value, value)]
    remedy = f"That factor is {' It is also '.join(matches)}" if matches else LOOK_FOR_A_FACTOR
    seen = _describe_clipped_factor(factor, unclipped, evidence)
    return found("gradient-scale", step, factor.first.subject, seen, remedy, expected=f"{factor.first.expected:.4g}")


def _describe_update_factor(factor: _CommonFactor, evidence: Evidence) -> Finding:
    first = factor.first
    noun = "cumulative weight change" if first.family == WEIGHT_CHANGE else "update"
    seen = f"{_describe_factor(factor, noun, evidence)} The gradients match the reference's."
    state, expected = (next((x.state for x in run.applied), None) for run in (evidence.trace, evidence.reference))
    if state and expected and state.step_count and not expected.tensors:
        seen += f" The optimizer's step count starts at {state.step_count:g}, but the reference's starts at 0."
    remedy = "Check the learning rate that is really applied, the optimizer's state, and any code that changes weights."
    return found("update-scale", first.step, first.subject, seen, remedy, expected=f"{first.expected:.4g}")
