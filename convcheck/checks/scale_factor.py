"""Recognises gradients or updates that are off by one common factor, and what that factor equals."""

from __future__ import annotations

import math

import numpy as np

from convcheck.baseline.comparison import Comparison, Departure
from convcheck.facts.evidence import Evidence
from convcheck.findings import Finding, Verdicts, found, more, scale_text
from convcheck.trace.signals import GRADIENT, LOSS, RATIO, UNCLIPPED, UPDATE, Signal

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
"""A tensor within so many standard deviations is surely spared."""


def check(evidence: Evidence) -> Verdicts:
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
        factor = _common_factor(judged) if judged else None
        # A loss that is off by something else means that the forward differs, not the scale.
        if factor is not None and (loss is None or _near(_ratio(loss), factor)):
            yield _gradient_scale(judged, factor, unclipped, evidence)
        return
    updates = [x for x in first if x.family in (UPDATE, RATIO)]
    factor = _common_factor(updates) if loss is None and updates else None
    if factor is not None and not _gradients_explain(factor, step, evidence.comparison):
        yield _update_scale(updates, factor, evidence.comparison)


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
    logs = np.log(np.clip(ratios, _LEAST_RATIO, 1 / _LEAST_RATIO))
    middle = float(np.median(logs))
    agreeing = np.abs(logs - middle) <= min(_SPREAD * abs(middle), _MOST_SPREAD)
    return math.exp(middle) if agreeing.mean() >= _AGREEING else None


def _subject(departures: list[Departure], family: Signal, comparison: Comparison) -> tuple[str | None, str, str]:
    """Returns the place, the start of a sentence, and a sentence about the other tensors."""
    step = departures[0].step
    tensors = [x for x in departures if x.subject]
    factor = _ratio((tensors or departures)[0])
    everyone = [comparison.departure(x, step) for x in comparison.bands if x.family == family and x.subject]
    spared = [x for x in everyone if abs(x.z) < _IN_BAND and not x.low <= x.expected * factor <= x.high]
    if not tensors or not spared:
        return tensors[0].subject if tensors else None, f"Every {family}", ""
    return tensors[0].subject, f"The {family} of {tensors[0].subject}", more(len(tensors) - 1, "tensor")


def _expected(departures: list[Departure]) -> str:
    named = next((x for x in departures if x.subject), departures[0])
    return f"{named.expected:.4g}"


def _gradient_scale(departures: list[Departure], factor: float, comparison: Comparison, evidence: Evidence) -> Finding:
    step = departures[0].step
    where, subject, rest = _subject(departures, GRADIENT, comparison)
    scale, world = evidence.scale_at(step) or 1.0, evidence.trace.world
    backwards = evidence.trace.steps[step - 1].backwards
    readings = [
        (scale, f"That is the loss scale, {scale_text(scale)}: unscale every parameter group before the step."),
        (1 / scale, f"That is one over the loss scale, {scale_text(scale)}: it is unscaled twice."),
    ]
    of_layout = [
        (world, f"That is the number of ranks, {world}: gradients are summed over them, not averaged."),
        (1 / world, f"That is one over the number of ranks, {world}: DDP already averages, so do not divide again."),
        (backwards, f"That is the number of micro-batches, {backwards}: divide the loss by it."),
        (1 / max(backwards, 1), f"That is one over the number of micro-batches, {backwards}: it is divided out twice."),
    ]
    unexplained = "Look for a factor between backward and the step, or in the loss."
    # Ranks and micro-batches would have shown from the start.
    if not any(earlier.step < step for earlier in evidence.trace.applied):
        readings += of_layout
    remedy = next((text for value, text in readings if value != 1 and _near(factor, value)), unexplained)
    seen = f"{subject} is {factor:.3g} times the reference's.{rest}"
    return found("gradient-scale", step, where, seen, remedy, expected=_expected(departures))


def _update_scale(departures: list[Departure], factor: float, comparison: Comparison) -> Finding:
    where, subject, rest = _subject(departures, UPDATE, comparison)
    size = f"is {factor:.3g} times the reference's" if factor else "is zero"
    return found(
        "update-scale",
        departures[0].step,
        where,
        f"{subject} {size}, though the gradients agree.{rest}",
        "Check the learning rate that is really applied, the optimizer's state, and anything that writes to weights.",
        expected=_expected(departures),
    )
