"""Recognises gradients or updates that are off by one common factor, and what that factor equals."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convcheck.baseline.bands import ALARM
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.core.findings import Finding, Verdicts, found, scale_text
from convcheck.judge.checks.first_divergence import Phase, find_first_divergence
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import GRADIENT, GRADIENT_TURN, LOSS, RATIO, TRAVEL, UNCLIPPED, UPDATE, UPDATE_TURN, Signal

_SAME_FACTOR = 0.05
"""A factor within this of the loss scale, or of a count of ranks, is read as that."""
_AGREEING = 0.75
"""The share of the departed tensors that must agree on a factor. The others may be mostly rounding."""
_SPREAD = 1 / 4
"""A tensor agrees within this share of the factor's logarithm, so that a small factor is not read into noise."""
_MOST_SPREAD = 0.2
"""As a logarithm. However large the factor, tensors that lie farther apart have no common one."""
_LEAST_RATIO = 1e-30
"""Keeps the logarithms of zero and of infinity finite."""
_EXPLAINED = 0.5
"""The share of an update's factor, as a logarithm, from which the gradients are its cause."""
_IN_BAND = 3
"""Standard deviations, within which a tensor fits a factor."""
_TURNED, _MOST_TURN = 1 / 2, 0.5
"""A factor turns nothing. Tensors that are turned by this share of its logarithm, or by this much, differ otherwise."""
_LEAST_SCALE = 8
"""A smaller loss scale could equal a factor by chance."""


@dataclass(frozen=True)
class _Shared:
    """A factor, and what the tensors of the optimizers that it shows in say to it. The rest are too noisy to tell."""

    factor: float
    first: Departure
    sharing: list[str]
    against: list[str]
    far_off: list[str]
    """Those that would be out of band even with the factor taken out."""
    tensors: int


def check_common_factor(evidence: Evidence) -> Verdicts:
    departures = [x for x in evidence.comparison.departures if not x.drift and x.family != LOSS]
    if not departures:
        return
    step = departures[0].step
    first = [x for x in departures if x.step == step]
    loss = next((x for x in evidence.comparison.departures if x.family == LOSS and x.step <= step), None)
    if any(x.family in (GRADIENT, UNCLIPPED) for x in first):
        before_clipping = any(x.family == UNCLIPPED for x in first)
        unclipped = _gradients(evidence.comparison, before_clipping)
        judged = [x for x in unclipped.departures if x.step == step and not x.drift]
        shared = _shared(judged, GRADIENT, unclipped, evidence)
        if shared is None or _are_turned(shared, GRADIENT_TURN, first):
            return
        # A loss that is off by something else means that the forward differs, not the scale.
        if loss and (shared.far_off or not _near(_ratio(loss), shared.factor)):
            return
        if _is_of_most(shared) or _is_the_loss_scale(shared.factor, evidence.scale_at(step)):
            yield _gradient_scale(shared, evidence)
        return
    updates = [x for x in first if x.family in (UPDATE, RATIO)]
    family = UPDATE if updates else TRAVEL
    shared = _shared(updates or [x for x in first if x.family == TRAVEL], family, evidence.comparison, evidence)
    if loss or shared is None or _gradients_explain(shared.factor, step, evidence.comparison):
        return
    if any(x.family == GRADIENT_TURN for x in first) or _are_turned(shared, UPDATE_TURN, first):
        return
    if _is_of_most(shared) or not shared.factor or _is_a_group(shared.sharing, evidence):
        yield _update_scale(shared, evidence)


def _shared(departures: list[Departure], family: Signal, comparison: Comparison, evidence: Evidence) -> _Shared | None:
    factor = _common_factor(departures) if departures else None
    if factor is None:
        return None
    first, tensors = next((x for x in departures if x.subject), departures[0]), evidence.reference.tensors
    optimizers = {tensors[x.subject][0] for x in departures if x.subject in tensors}
    names = [name for name, (optimizer, _) in tensors.items() if optimizer in optimizers or not optimizers]
    everyone = [comparison.departure(family.of(x), first.step) for x in names if family.of(x) in comparison.bands]
    everyone = [x for x in everyone if not math.isnan(x.z)]
    sharing, against, far_off = [], [], []
    for own in everyone:
        name, band = str(own.subject), comparison.bands[own.signal]
        rest = abs(band.z(comparison.signals[own.signal] / factor)[own.step - 1]) if factor else math.inf
        if _agrees(_ratio(own), factor) or rest <= _IN_BAND < abs(own.z):
            sharing.append(name)
        elif rest > _IN_BAND:
            against.append(name)
            if rest > ALARM:
                far_off.append(name)
    first = next((x for x in departures if x.subject in sharing), first)
    return _Shared(factor, first, sharing, against, far_off, len(everyone))


def _is_of_most(shared: _Shared) -> bool:
    return len(shared.sharing) > len(shared.against) or not shared.against


def _is_the_loss_scale(factor: float, scale: float | None) -> bool:
    return scale is not None and scale >= _LEAST_SCALE and (_near(factor, scale) or _near(factor, 1 / scale))


def _is_a_group(names: list[str], evidence: Evidence) -> bool:
    """Whether they are most of each parameter group that they are in. A group has a rate of its own."""
    groups = {name: (optimizer, tensor.group) for name, (optimizer, tensor) in evidence.trace.tensors.items()}
    touched = {groups[name] for name in names if name in groups}
    return len(names) > 1 and len(names) >= _AGREEING * sum(group in touched for group in groups.values())


def _are_turned(shared: _Shared, family: Signal, departures: list[Departure]) -> bool:
    if not shared.factor:
        return False
    least = min(_TURNED * abs(math.log(shared.factor)), _MOST_TURN)
    turned = {x.subject for x in departures if x.family == family and x.value > least}
    return 2 * len(turned.intersection(shared.sharing)) > len(shared.sharing)


def _gradients_explain(factor: float, step: int, comparison: Comparison) -> bool:
    """Whether the gradients carry the updates' factor, though their own bands are too wide to show it."""
    if not factor or GRADIENT not in comparison.bands:
        return False
    ratio = _ratio(comparison.departure(GRADIENT, step))
    return ratio > 0 and math.log(ratio) / math.log(factor) > _EXPLAINED


def _gradients(comparison: Comparison, before_clipping: bool) -> Comparison:
    """Compares gradients as they were before clipping, which makes all seem too small where one is too large."""
    signals, bands, undo = comparison.signals, comparison.bands, np.ones(1)
    if before_clipping and UNCLIPPED in bands and GRADIENT in bands:
        with np.errstate(all="ignore"):
            undo = signals[UNCLIPPED] / signals[GRADIENT] / (bands[UNCLIPPED].at(0) / bands[GRADIENT].at(0))
        undo = np.where(np.isfinite(undo), undo, 1.0)
    return Comparison({name: x * undo for name, x in signals.items() if name.family == GRADIENT}, bands)


def _ratio(departure: Departure) -> float:
    return departure.value / departure.expected if departure.expected else math.inf


def _near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME_FACTOR)


def _common_factor(departures: list[Departure]) -> float | None:
    tensors = [x for x in departures if x.subject] or departures
    ratios = np.array([_ratio(x) for x in tensors])
    if np.median(ratios) == 0:
        return 0.0
    factor = math.exp(np.median(np.log(np.clip(ratios, _LEAST_RATIO, 1 / _LEAST_RATIO))))
    return factor if np.mean([_agrees(ratio, factor) for ratio in ratios]) >= _AGREEING else None


def _agrees(ratio: float, factor: float) -> bool:
    if not factor:
        return not ratio
    apart = math.log(min(max(ratio, _LEAST_RATIO), 1 / _LEAST_RATIO) / factor)
    return abs(apart) <= min(_SPREAD * abs(math.log(factor)), _MOST_SPREAD)


def _subject(shared: _Shared, noun: str, evidence: Evidence) -> tuple[str, str]:
    """Returns the start of a sentence, and a sentence about the other tensors."""
    count = len(shared.sharing)
    if count == shared.tensors == sum(GRADIENT.of(name) in evidence.signals for name in evidence.reference.tensors):
        return f"Every {noun}", ""
    if shared.first.subject is None:
        return f"The whole {noun}", ""
    others = f" {count} of {shared.tensors} tensors share that." if count > 1 else ""
    return f"The {noun} of {shared.first.subject}", others


def _gradient_scale(shared: _Shared, evidence: Evidence) -> Finding:
    step, factor = shared.first.step, shared.factor
    subject, rest = _subject(shared, "gradient", evidence)
    scale, world = evidence.scale_at(step) or 1.0, len({trace.data_group for trace in evidence.ranks})
    backwards = evidence.trace.steps[step - 1].backwards
    readings = [
        (scale, f"That is the loss scale, {scale_text(scale)}: unscale every parameter group before the step."),
        (1 / scale, f"That is one over the loss scale, {scale_text(scale)}: it is unscaled twice."),
    ]
    of_layout = [
        (world, f"That is the number of ranks, {world}: gradients are summed over them, not averaged."),
        (
            1 / world,
            f"That is one over the number of ranks, {world}: they are averaged already, so do not divide again.",
        ),
        (backwards, f"That is the number of micro-batches, {backwards}: divide the loss by it."),
        (1 / max(backwards, 1), f"That is one over the number of micro-batches, {backwards}: it is divided out twice."),
    ]
    unexplained = "Look for a factor between backward and the step, or in the loss."
    # Ranks and micro-batches would have shown from the start.
    if not any(earlier.step < step for earlier in evidence.trace.applied):
        readings += of_layout
    fitting = [text for value, text in readings if value != 1 and _near(factor, value)]
    remedy = " ".join([*fitting[:1], *(x.replace("That is", "It is also", 1) for x in fitting[1:])]) or unexplained
    seen = f"{subject} is {factor:.3g} times the reference's.{rest}"
    return found("gradient-scale", step, shared.first.subject, seen, remedy, expected=f"{shared.first.expected:.4g}")


def _update_scale(shared: _Shared, evidence: Evidence) -> Finding:
    subject, rest = _subject(shared, "summed update" if shared.first.family == TRAVEL else "update", evidence)
    size = f"is {shared.factor:.3g} times the reference's" if shared.factor else "is zero"
    ours, theirs = (next((x.state for x in y.applied), None) for y in (evidence.trace, evidence.reference))
    if ours and theirs and ours.sizes.get("step") and not theirs.tensors:
        rest += f" The optimizer's `step` is {ours.sizes['step']:g} before its first update, and the reference's is 0."
    return found(
        "update-scale",
        shared.first.step,
        shared.first.subject,
        f"{subject} {size}, though the gradients agree.{rest}",
        "Check the learning rate that is really applied, the optimizer's state, and anything that writes to weights.",
        expected=f"{shared.first.expected:.4g}",
    )


def check_accumulation(evidence: Evidence) -> Verdicts:
    # A program may copy the gradients before it clears them, so this counts only where they are then wrong.
    first = find_first_divergence(evidence)
    if first is None or first.phase is not Phase.BACKWARD:
        return
    for record, expected in evidence.paired:
        if record.step == first.step and record.cleared_backwards and expected.cleared_backwards == 0:
            seen = (
                f"zero_grad is called after {record.cleared_backwards} of this step's {record.backwards} backward "
                "passes, and the gradients then differ from the reference's."
            )
            remedy = "Clear gradients once for each update, not before each micro-batch."
            yield found("gradient-scale", record.step, None, seen, remedy).at_call(
                "That call is", record.calls.get("zero_grad")
            )
            return
