"""Reports the signals that leave their bands, and checks that the loss falls.

A band is the range of a signal that rounding alone explains (see baseline/bands.py). A departure from it shows that
something is wrong but not what, so diagnosis ranks these findings after those of the exact checks.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from convcheck.baseline import learning
from convcheck.baseline.bands import ALARM, DRIFT_STEPS
from convcheck.baseline.comparison import Departure
from convcheck.baseline.half_weights import find_half_weights
from convcheck.core.findings import NotChecked, Verdicts, found, more, percent, some
from convcheck.judge.checks.first_departure import FirstDeparture, Phase, find_first_departure
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import HeldOut
from convcheck.trace.held_out import held_out
from convcheck.trace.signals import (
    BUFFER,
    DIRECTIONS,
    GRADIENT,
    GRADIENT_DIRECTION,
    LOSS,
    METRIC,
    UPDATE,
    UPDATE_DIRECTION,
    WEIGHT_CHANGE,
)

_LEAST_BANDED_SHARE = 1 / 2
"""With bands on a smaller share of the steps, a pass says nothing about most of the run."""
_LEAST_SHARE_OF_FALL = 1 / 4
"""A loss that falls by this share of the reference's fall is learning, even if noise makes its own fall unclear."""
_WIDE_RATIO, _WIDE_SHARE = 3.0, 1 / 2
"""A band is too wide if its top exceeds _WIDE_RATIO times its bottom and it spans _WIDE_SHARE of the signal's peak."""
_LEAST_WIDE_STEPS = 1 / 10
"""A band that is too wide at less than this share of its steps is not reported: the rest can still show a fault."""
_NEGLIGIBLE_NORM_CHANGE = 0.05
"""A smaller relative error in a norm is ignored, since a missing term of a gradient also changes its norm a little."""
_ORTHOGONAL = 1.41
"""The distance between orthogonal unit vectors. A direction band this wide detects nothing."""
_LARGEST_HIDDEN_RATE_ERROR = 1 / 4
"""If a larger error in the learning rate would stay inside every band, the learning rate counts as not checked."""
_DIRECTION_CAUSES = {GRADIENT_DIRECTION: "gradient-direction", UPDATE_DIRECTION: "update-direction"}
_COMPARE_THE_CODE = (
    "Look for code that computes this differently in the case and in the reference. In a suite, `convcheck explain` "
    "finds the flag or variable responsible, and a refresh accepts a deliberate change."
)


def check_curve(evidence: Evidence) -> Verdicts:
    yield from _list_unbanded(evidence)
    yield from _list_unmatched_metrics(evidence)
    yield from list_wide_bands(evidence)
    yield from _report_departures(evidence)
    yield from check_progress(evidence)


def _report_departures(evidence: Evidence) -> Verdicts:
    departures, training = evidence.comparison.departures, find_first_departure(evidence)
    if training:
        of_tensor = (x for x in training.departures if x.subject == training.tensor)
        first = min(of_tensor, key=lambda x: x.family in DIRECTIONS)  # a norm is easier to read than a direction
        seen = describe_departure(first) + more(len(departures) - 1, "signal", "out of range")
        yield found("curve", first.step, training.tensor, seen, _COMPARE_THE_CODE, expected=describe_band(first))
    for family, cause, remedy in (
        (BUFFER, "buffers", "Check the momentum of the running statistics, and that evaluation runs in eval mode."),
        (METRIC, "held-out", "Check that evaluation uses eval mode, enough precision, and the current weights."),
    ):
        own = next((x for x in departures if x.family == family), None)
        if own and not (training and training.step <= own.step):
            seen = f"{describe_departure(own)} Up to this step, the training loss, gradients and updates are normal."
            yield found(cause, own.step, own.subject, seen, remedy, expected=describe_band(own))


def describe_departure(departure: Departure) -> str:
    if departure.family in DIRECTIONS:
        noun = "gradient" if departure.family == GRADIENT_DIRECTION else "update"
        return (
            f"The {noun} of {departure.subject} has cosine similarity {_format_cosine(departure.value)} with the "
            f"reference's, but rounding alone would leave at least {_format_cosine(departure.high)}."
        )
    subject = departure.signal.in_words
    subject = subject if departure.family == METRIC else subject[0].upper() + subject[1:]
    if departure.drift:
        side = "above" if departure.z > 0 else "below"
        return (
            f"{subject} stays {side} the reference's for {DRIFT_STEPS} steps, by {abs(departure.z):.1f} standard "
            f"deviations on average. It is now {departure.value:.4g}, where {departure.expected:.4g} is normal."
        )
    value = f"{departure.value:.{_count_digits(departure)}g}"
    return f"{subject} is {value}, outside the range that rounding explains ({describe_band(departure)})."


def describe_band(departure: Departure) -> str:
    if departure.family in DIRECTIONS:
        return f"a cosine similarity of at least {_format_cosine(departure.high)}"
    low = max(departure.low, 0) if departure.expected > 0 else departure.low
    digits = _count_digits(departure)
    return f"{low:.{digits}g} to {departure.high:.{digits}g}"


def _count_digits(departure: Departure) -> int:
    """Return the number of significant digits that tells a value from both edges of its band."""
    value, edges = departure.value, (departure.low, departure.high)
    return next((n for n in range(4, 10) if all(f"{value:.{n}g}" != f"{x:.{n}g}" for x in edges)), 4)


def _format_cosine(distance: float) -> str:
    """Format the cosine similarity of unit vectors at this distance, showing two digits of its gap from 1."""
    gap = min(max(distance**2 / 2, 1e-9), 2)  # the distance is an estimate, and can exceed 2
    return f"{1 - gap:.{max(1 - math.floor(math.log10(gap)), 2)}f}"


def _list_unbanded(evidence: Evidence) -> Verdicts:
    if reason := evidence.why_no_bands:
        after = f" after step {evidence.banded_steps}" if evidence.banded_steps else ""
        yield NotChecked(f"curve{after}", reason)
        if evidence.banded_steps < _LEAST_BANDED_SHARE * evidence.steps:
            seen = f"The loss, gradients and updates were not compared with the reference's{after}, because {reason}."
            remedy = "Move this case to a suite of its own, whose reference has the same difference."
            yield found("no-bands", None, None, seen, remedy, severity="warning")
    elif evidence.statistics_differ:
        reason = "running statistics depend on how the batch is split, and the reference splits it differently"
        yield NotChecked("buffers and held-out", reason)
    if LOSS not in evidence.signals:
        yield NotChecked("loss", "backward() was not called on a scalar", due=LOSS in evidence.reference_signals)


def _list_unmatched_metrics(evidence: Evidence) -> Verdicts:
    if not (evidence.why_no_bands or evidence.statistics_differ):
        for name in (name for name in evidence.signals if name.family == METRIC):
            if np.isnan(evidence.comparison.z.get(name, np.nan)).all():
                reason = (
                    "the baseline does not have this metric at the same steps. In a suite, refresh it to check that"
                )
                yield NotChecked(name.in_words, reason)
    held_out_losses = {x.name for x in evidence.reference.probed(HeldOut)}  # check_held_out covers these
    for name, series in evidence.reference_signals.items():
        if name.family == METRIC and name.subject not in held_out_losses:
            logged = {step for trace in evidence.ranks for step in trace.metrics.get(str(name.subject), ())}
            expected = {int(index) + 1 for index in np.flatnonzero(~np.isnan(series[: len(evidence.trace.steps)]))}
            if steps := sorted(expected - logged):
                reason = f"the reference logs it at step {some(steps)}, but this run does not"
                yield NotChecked(name.in_words, reason, due=True)


def list_wide_bands(evidence: Evidence) -> Verdicts:
    comparison = evidence.comparison
    for name, band in comparison.bands.items():
        banded = ~np.isnan(comparison.z[name])
        if name.family not in (LOSS, METRIC) or not banded.any():
            continue
        low, high, peak = band.at(-ALARM), band.at(ALARM), np.nanmax(np.abs(band.at(0)))
        if np.nanmin(band.at(0)) >= 0:
            low = np.maximum(low, 0)
        nearest, farthest = np.abs(np.clip(0, low, high)), np.maximum(-low, high)  # from zero
        wide = np.flatnonzero(banded & (farthest > _WIDE_RATIO * nearest) & (high - low > _WIDE_SHARE * peak))
        if peak and len(wide) >= _LEAST_WIDE_STEPS * banded.sum():
            widest = wide[np.argmax((high - low)[wide])]
            is_unseeded = evidence.noise is not None and evidence.noise.batches
            remedy = "a fixed seed" if is_unseeded else "a lower learning rate, a warm-up or a larger batch"
            reason = (
                f"the range that {_name_spread(evidence)} explains is too wide to show a fault ({low[widest]:.2g} to "
                f"{high[widest]:.2g} at step {widest + 1}); {remedy} would narrow it"
            )
            check = f"{name.in_words.removeprefix('the ')} at {_describe_steps(wide + 1)}"
            yield NotChecked(check, reason, is_whole_loss=name == LOSS and len(wide) == int(banded.sum()))


def _name_spread(evidence: Evidence) -> str:
    return "rounding or noise" if evidence.noise else "rounding"


def _describe_steps(steps: NDArray[np.intp]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    span = f"steps {steps[0]} to {steps[-1]}"
    return span if len(steps) == steps[-1] - steps[0] + 1 else f"{len(steps)} of {span}"


def check_progress(evidence: Evidence) -> Verdicts:
    """Check that the weights change, and that the loss falls if the reference's does."""
    applied = [record for record in evidence.trace.records if not record.skipped]
    if applied and not any(any(record.updates.values()) for record in applied):
        yield found("no-progress", None, None, "No optimizer step changes any weight.", "Check the learning rate.")
    if not evidence.must_learn:
        yield NotChecked("no-progress", "the suite has `must_learn: false`")
        return
    if evidence.baseline is None:
        return
    # Skipped steps may delay learning, so compare with their replay. Do not use the replay of an intended difference,
    # because it would fail to learn whenever the case does.
    replay = None if evidence.intended - {"buffers"} else evidence.replay
    expected_falls = learning.falls(replay or evidence.reference_signals)
    for name, fall in learning.falls(evidence.signals).items():
        expected = expected_falls.get(name)
        if not expected or not expected.is_clear or fall.is_clear:
            continue
        by_chance = evidence.loss_margin * abs(expected.first)
        if fall.size < min(_LEAST_SHARE_OF_FALL * expected.size, expected.size - by_chance):
            seen = f"The loss does not fall: it goes {fall}, while the reference's goes {expected}."
            remedy = "Check that the optimizer's updates reach the model's weights."
            yield found("no-progress", None, None, seen, remedy, expected=str(expected))


def check_held_out(evidence: Evidence) -> Verdicts:
    """List the reference's held-out losses that the case lacks. `check_curve` compares the values of the others."""
    actual = held_out(evidence.ranks)
    missing: dict[str, list[int]] = {}
    for name, step in held_out([evidence.reference]):
        if (name, step) not in actual:
            missing.setdefault(name, []).append(step)
    for name, steps in missing.items():
        yield NotChecked(name, f"after step {some(steps)}, no such loss was recorded on the reference's samples")


def check_directions(evidence: Evidence) -> Verdicts:
    """Report a first departure at which a gradient or an update differs more in direction than in norm."""
    yield from _list_unchecked_directions(evidence)
    first = find_first_departure(evidence)
    if first is None:
        return
    departure = next((x for x in first.direction_departures if x.subject == first.tensor), None)
    if departure is None or _batch_split_may_explain(first, evidence):
        return
    norm_error = _find_norm_error(departure, evidence)
    if norm_error > departure.value:
        return
    norm = f"Its norm is off by {percent(norm_error)}" if norm_error else "Its norm is right"
    seen = f"{describe_departure(departure)} {norm}." + more(len(first.direction_departures) - 1, "tensor")
    cause = _DIRECTION_CAUSES[departure.family]
    yield found(cause, first.step, departure.subject, seen, _COMPARE_THE_CODE, expected=describe_band(departure))


def _find_norm_error(direction: Departure, evidence: Evidence) -> float:
    """Return the relative error in the same tensor's norm, or 0 if that is negligible or inside its band."""
    signal = (GRADIENT if direction.family == GRADIENT_DIRECTION else UPDATE).of(str(direction.subject))
    if signal not in evidence.comparison.bands:
        return np.inf
    norm = evidence.comparison.departure(signal, direction.step)
    error = abs(norm.value / norm.expected - 1) if norm.expected else np.inf
    return error if abs(norm.z) > ALARM and error > _NEGLIGIBLE_NORM_CHANGE else 0.0


def _batch_split_may_explain(first: FirstDeparture, evidence: Evidence) -> bool:
    """Whether the way that the batch is split over ranks or micro-batches could cause these direction errors.

    The parts of a batch can be weighted wrongly, and BatchNorm normalises each part by itself. The loss is then a
    different function, even if its value matches, and most gradients change direction, starting at the last layer.
    """
    is_split = any(x.world > 1 or x.records[0].backwards > 1 for x in (evidence.trace, evidence.reference))
    if not is_split or first.phase is not Phase.BACKWARD:
        return False
    last = next(
        name for name in reversed(evidence.reference.tensors) if GRADIENT.of(name) in evidence.reference_signals
    )
    starts_at_last_layer = str(first.tensor).rpartition(".")[0] == last.rpartition(".")[0]
    is_widespread = 2 * len(first.direction_departures) > len(_upper_limits(evidence, GRADIENT_DIRECTION, first.step))
    return is_widespread and (starts_at_last_layer or evidence.other_layout)


def _upper_limits(evidence: Evidence, family: str, step: int) -> list[float]:
    """Return the top of each band of that family that exists at that step."""
    bands = (band for name, band in evidence.comparison.bands.items() if name.family == family)
    return [limit for band in bands if not np.isnan(limit := float(band.at(ALARM)[step - 1]))]


def _list_unchecked_directions(evidence: Evidence) -> Verdicts:
    if not evidence.trace.applied or (evidence.why_no_bands and not evidence.banded_steps):
        return
    yield from evidence.required_baseline.not_checked
    if find_half_weights(evidence.trace):
        bands = (band for name, band in evidence.comparison.bands.items() if name.family == WEIGHT_CHANGE)
        margins = [top / mid - 1 for x in bands for top, mid in zip(x.at(ALARM), x.at(0), strict=True) if mid > 0]
        if margins and min(margins) > _LARGEST_HIDDEN_RATE_ERROR:
            reason = f"rounding the half-precision weights would hide a {percent(min(margins))} learning rate error"
            yield NotChecked("update-scale", reason)
    if not any(record.gradient_directions for record in evidence.trace.records):
        yield NotChecked("directions", "no gradient directions were recorded for this run")
        return
    for family, cause in _DIRECTION_CAUSES.items():
        limits = _upper_limits(evidence, family, evidence.trace.applied[0].step)
        useless = sum(limit >= _ORTHOGONAL for limit in limits)
        if 2 * useless > len(limits):
            reason = f"{_name_spread(evidence)} alone could give any direction to {useless} of {len(limits)} tensors"
            yield NotChecked(cause, reason)
