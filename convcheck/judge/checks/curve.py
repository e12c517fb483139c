"""Every signal stays in its band, and the loss falls."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from convcheck.baseline import learning
from convcheck.baseline.bands import ALARM, DRIFT_STEPS
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.core.findings import NotChecked, Verdicts, found, more, percent, some
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.parting import Parting, Phase, parting
from convcheck.trace.events import HeldOut
from convcheck.trace.signals import BUFFER, LOSS, METRIC, TURNS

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


def check(evidence: Evidence) -> Verdicts:
    yield from _unchecked(evidence)
    yield from _too_wide(evidence.comparison)
    yield from _departures(evidence)
    yield from progress(evidence)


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


def _place(parted: Parting) -> str:
    if parted.phase is Phase.FORWARD:
        return "The runs first part in the forward."
    if parted.phase is Phase.UPDATE:
        return f"The runs first part in the update{f' of {parted.tensor}' if parted.tensor else ''}."
    if parted.tensor is None:
        return "The runs first part in backward."
    return f"The runs first part in backward, at the gradient of {parted.tensor}."


def _departures(evidence: Evidence) -> Verdicts:
    departures, parted = evidence.comparison.departures, parting(evidence)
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


def progress(evidence: Evidence) -> Verdicts:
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
