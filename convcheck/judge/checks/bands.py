"""Every signal stays in its band, and the loss falls."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from convcheck.baseline import learning
from convcheck.baseline.bands import ALARM, DRIFT_STEPS
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.baseline.half_weights import held_in_half
from convcheck.core.findings import NotChecked, Verdicts, found, more, percent, some
from convcheck.judge.checks.first_divergence import FirstDivergence, Phase, find_first_divergence
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import HeldOut
from convcheck.trace.held_out import held_out
from convcheck.trace.signals import BUFFER, GRADIENT, GRADIENT_TURN, LOSS, METRIC, TRAVEL, TURNS, UPDATE, UPDATE_TURN

_LEAST_BANDED = 1 / 2
"""Of the steps. With bands on fewer, a pass says nothing of most of the run."""
_LEAST_FALL = 1 / 4
"""Of the reference's. A loss that falls that far learns, even where noise keeps the fall from being clear."""
_WIDE_RATIO, _WIDE_SHARE = 3.0, 1 / 2
"""A band means nothing if its top is so many times its bottom, and it spans this share of the signal's peak."""
_LEAST_WIDE = 1 / 10
"""Of a signal's steps. Fewer leave the rest of the curve to show a fault."""


def _range(departure: Departure) -> str:
    if departure.family in TURNS:
        return f"up to {percent(departure.high)}"
    low = max(departure.low, 0) if departure.expected > 0 else departure.low
    return f"{low:.4g} to {departure.high:.4g}"


def _account(departure: Departure) -> str:
    subject = departure.signal.in_words
    subject = subject if departure.family == METRIC else subject[0].upper() + subject[1:]
    if departure.family in TURNS:
        return f"{subject} is {percent(departure.value)}; rounding explains {_range(departure)}."
    if departure.drift:
        side = "above" if departure.z > 0 else "below"
        return (
            f"{subject} stays {side} the reference's for {DRIFT_STEPS} steps, by {abs(departure.z):.1f} standard "
            f"deviations on average: it is {departure.value:.4g} against {departure.expected:.4g}."
        )
    return f"{subject} is {departure.value:.4g}; rounding explains {_range(departure)} (z = {departure.z:+.0f})."


def check_curve(evidence: Evidence) -> Verdicts:
    yield from _unchecked(evidence)
    yield from _too_wide(evidence.comparison)
    yield from _departures(evidence)
    yield from check_progress(evidence)


def _unchecked(evidence: Evidence) -> Verdicts:
    if why := evidence.meant_to_differ:
        yield NotChecked(f"curve after step {evidence.banded_steps}" if evidence.banded_steps else "curve", why)
        if evidence.banded_steps < _LEAST_BANDED * evidence.baseline.steps:
            after = f" after step {evidence.banded_steps}" if evidence.banded_steps else ""
            message = f"No band is left{after}, since {why}: only invariants and probes judged that."
            yield found("no-bands", None, None, message, "Give it a suite of its own.", severity="warning")
    elif evidence.statistics_differ:
        reason = "running statistics depend on how a batch is split over ranks and micro-batches"
        yield NotChecked("buffers and held-out", reason)
    if LOSS not in evidence.signals:
        due = LOSS in evidence.baseline.signals
        yield NotChecked("loss", "backward was not called on a single number", due)
    for name, series in evidence.signals.items():
        unscored = np.isnan(evidence.comparison.z.get(name, series * np.nan)).all()
        if name.family == METRIC and unscored and not (evidence.meant_to_differ or evidence.statistics_differ):
            yield NotChecked(name.in_words, "the baseline has no value of it at the same steps; refresh to band it")
    unasked = {x.name for x in evidence.reference.probed(HeldOut)}  # `held_out` answers for those
    for name, series in evidence.baseline.signals.items():
        if name.family == METRIC and name.subject not in unasked:
            logged = {step for trace in evidence.ranks for step in trace.metrics.get(str(name.subject), ())}
            expected = {int(at) + 1 for at in np.flatnonzero(~np.isnan(series[: len(evidence.trace.steps)]))}
            if steps := sorted(expected - logged):
                reason = f"the reference logs it at step {some(steps)}, and this case does not"
                yield NotChecked(name.in_words, reason, due=True)


def _too_wide(comparison: Comparison) -> Verdicts:
    for name, band in comparison.bands.items():
        banded = ~np.isnan(comparison.z[name])
        if name.family not in (LOSS, METRIC) or not banded.any():
            continue
        low, high, peak = band.at(-ALARM), band.at(ALARM), np.nanmax(np.abs(band.at(0)))
        if np.nanmin(band.at(0)) >= 0:
            low = np.maximum(low, 0)
        nearest, farthest = np.abs(np.clip(0, low, high)), np.maximum(-low, high)
        wide = np.flatnonzero(banded & (farthest > _WIDE_RATIO * nearest) & (high - low > _WIDE_SHARE * peak))
        if peak and len(wide) >= _LEAST_WIDE * banded.sum():
            widest = wide[np.argmax((high - low)[wide])]
            reason = (
                f"its band is too wide to mean anything, {low[widest]:.2g} to {high[widest]:.2g} at step {widest + 1}; "
                "a lower learning rate, a warm-up or a larger batch narrows it"
            )
            yield NotChecked(f"{name.in_words.removeprefix('the ')} at {_stretch(wide + 1)}", reason)


def _stretch(steps: NDArray[np.intp]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    span = f"steps {steps[0]} to {steps[-1]}"
    return span if len(steps) == steps[-1] - steps[0] + 1 else f"{len(steps)} of {span}"


def _place(parted: FirstDivergence) -> str:
    if parted.phase is Phase.FORWARD:
        return "The runs first part in the forward."
    if parted.phase is Phase.UPDATE:
        return f"The runs first part in the update{f' of {parted.tensor}' if parted.tensor else ''}."
    if parted.tensor is None:
        return "The runs first part in backward."
    return f"The runs first part in backward, at the gradient of {parted.tensor}."


def _departures(evidence: Evidence) -> Verdicts:
    departures, parted = evidence.comparison.departures, find_first_divergence(evidence)
    if parted:
        there = (x for x in parted.departures if x.subject == parted.tensor)
        first = min(there, key=lambda x: x.family in TURNS)
        place = "" if first.drift else f" {_place(parted)}"  # a drift began at no one place
        seen = _account(first) + place + more(len(departures) - 1, "signal", "out of band")
        remedy = "In a suite, `convcheck explain` finds the difference that causes it, and a refresh accepts it."
        yield found("curve", first.step, parted.tensor, seen, remedy, expected=_range(first))
    for family, cause, remedy in (
        (BUFFER, "buffers", "Check the momentum of running statistics, and that evaluation runs in eval mode."),
        (METRIC, "held-out", "Check evaluation: its mode, its precision, and the weights and statistics that it uses."),
    ):
        own = next((x for x in departures if x.family == family), None)
        if own and not (parted and parted.step <= own.step):
            seen = f"{_account(own)} Training itself is still in its bands."
            yield found(cause, own.step, own.subject, seen, remedy, expected=_range(own))


def check_progress(evidence: Evidence) -> Verdicts:
    applied = [record for record in evidence.trace.records if not record.skipped]
    if applied and not any(any(record.updates.values()) for record in applied):
        yield found("no-progress", None, None, "No step changes a weight.", "Check the learning rate.")
    if not evidence.must_learn:
        yield NotChecked("no-progress", "the suite has `must_learn: false`")
        return
    # A replay of what was intended fails to learn whenever the case does. One of skipped steps may rightly lag.
    replay = None if evidence.intended - {"buffers"} else evidence.replay
    expected = learning.falls(replay or evidence.baseline.signals)
    for name, ours in learning.falls(evidence.signals).items():
        theirs = expected.get(name)
        if (
            theirs
            and theirs.is_clear
            and not ours.is_clear
            and ours.first - ours.last < _LEAST_FALL * (theirs.first - theirs.last)
        ):
            message = f"The loss does not fall: it goes {ours}, and the reference's {theirs}."
            yield found("no-progress", None, None, message, "Check that updates reach the model.", expected=str(theirs))


_BARELY = 0.05
"""A norm that leaves a narrow band is still right, if it moves by less than this: few terms are quite orthogonal."""
_BLIND = 1.41
"""The distance between unrelated directions. A band that holds it catches nothing."""
_MOST = 1 / 2
_BLUNT = 1 / 4
"""A rate that may be off by more than this, and still stay in every band of travel, is hardly judged."""
_CAUSES = {GRADIENT_TURN: "gradient-direction", UPDATE_TURN: "update-direction"}
_OF_GRADIENT = "Look for a term that is missing from its gradient: a detach, a custom backward, a hook or a mask."
_OF_UPDATE = "Check that each gradient and each state reaches its own elements: memory layout, flat buffers, order."


def check_directions(evidence: Evidence) -> Verdicts:
    yield from _unchecked_directions(evidence)
    first = find_first_divergence(evidence)
    named = next((x for x in first.turned if x.subject == first.tensor), None) if first else None
    if first is None or named is None or _split_may_explain(first, evidence):
        return
    resized = _resized(named, evidence)
    if resized > named.value:  # its size is the larger part of what is wrong
        return
    size = f"is {percent(resized)} off in size" if resized else "has the right size"
    if first.phase is Phase.BACKWARD:
        noun, agrees, remedy = "gradient", "the loss agrees", _OF_GRADIENT
    else:
        noun, agrees, remedy = "update", "the gradients agree", _OF_UPDATE
    expected = f"up to {percent(named.high)}"
    seen = (
        f"The {noun} of {named.subject} {size} and is turned by {percent(named.value)}, though {agrees}; "
        f"rounding explains {expected}.{more(len(first.turned) - 1, 'tensor')}"
    )
    yield found(_CAUSES[named.family], first.step, named.subject, seen, remedy, expected=expected)


def _resized(turned: Departure, evidence: Evidence) -> float:
    """The share by which its norm is off, or 0 if that is right."""
    norm = (GRADIENT if turned.family == GRADIENT_TURN else UPDATE).of(str(turned.subject))
    if norm not in evidence.comparison.bands:
        return np.inf
    size = evidence.comparison.departure(norm, turned.step)
    share = abs(size.value / size.expected - 1) if size.expected else np.inf
    return share if abs(size.z) > ALARM and share > _BARELY else 0.0


def _split_may_explain(first: FirstDivergence, evidence: Evidence) -> bool:
    """The parts of a batch can be weighted wrongly, and they are BatchNorm's batches. Then the loss is another
    function though its value may agree, and gradients turn all over, from the last layer on.
    """
    is_split = any(x.world > 1 or x.records[0].backwards > 1 for x in (evidence.trace, evidence.reference))
    if not is_split or first.phase is not Phase.BACKWARD:
        return False
    last = next(name for name in reversed(evidence.reference.tensors) if GRADIENT.of(name) in evidence.baseline.signals)
    from_the_end = str(first.tensor).rpartition(".")[0] == last.rpartition(".")[0]
    judged = _room(evidence, GRADIENT_TURN, first.step)
    return len(first.turned) > _MOST * len(judged) and (from_the_end or evidence.other_layout)


def _room(evidence: Evidence, family: str, step: int) -> list[float]:
    """How far each tensor may be turned at that step."""
    bands = (band for name, band in evidence.comparison.bands.items() if name.family == family)
    return [room for band in bands if not np.isnan(room := float(band.at(ALARM)[step - 1]))]


def _unchecked_directions(evidence: Evidence) -> Verdicts:
    if not evidence.trace.applied or (evidence.meant_to_differ and not evidence.banded_steps):
        return
    families = {name.family for name in evidence.baseline.early}
    if held_in_half(evidence.trace):
        yield from _unchecked_rate(evidence, recorded=TRAVEL in families)
    if GRADIENT_TURN not in families:
        yield NotChecked("directions", "the baseline has none; refresh it to band them")
        return
    if not any(record.gradient_directions for record in evidence.trace.records):
        yield NotChecked("directions", "this case's trace has none")
        return
    for family, cause in _CAUSES.items():
        rooms = [x for step in evidence.trace.applied[:1] for x in _room(evidence, family, step.step)]
        blind = sum(room >= _BLIND for room in rooms)
        if blind > _MOST * len(rooms):
            yield NotChecked(cause, f"rounding alone could turn {blind} of {len(rooms)} tensors anywhere")


def _unchecked_rate(evidence: Evidence, recorded: bool) -> Verdicts:
    if not recorded:
        yield NotChecked("update-scale", "half-precision weights are judged by their travel; refresh to band that")
    bands = (band for name, band in evidence.comparison.bands.items() if name.family == TRAVEL)
    shares = [top / mid - 1 for x in bands for top, mid in zip(x.at(ALARM), x.at(0), strict=True) if mid > 0]
    if shares and min(shares) > _BLUNT:
        reason = f"against the spacing of half-precision weights, a rate {percent(min(shares))} off would not show"
        yield NotChecked("update-scale", reason)


def check_held_out(evidence: Evidence) -> Verdicts:
    ours, theirs = held_out(evidence.ranks), held_out([evidence.reference])
    missing: dict[str, list[int]] = {}
    for (name, step), expected in theirs.items():
        if (got := ours.get((name, step))) is None:
            missing.setdefault(name, []).append(step)
        elif math.isfinite(expected.total) and not math.isfinite(got.total):
            mean = expected.total / expected.count
            seen = f"After step {step}, {name} is {got.total}. The reference's is {mean:.4g}."
            yield found("held-out", step, name, seen, "Check evaluation's precision, and the statistics that it uses.")
            break
    for name, steps in missing.items():
        yield NotChecked(name, f"after step {some(steps)}, it was not seen on the samples that the reference evaluates")
