"""Every signal stays in its band, and the loss falls."""

from __future__ import annotations

import numpy as np

from convcheck.baseline import learning
from convcheck.baseline.bands import DRIFT_STEPS
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.facts.evidence import Evidence
from convcheck.findings import NotChecked, Verdicts, found, more, some
from convcheck.trace.signals import BUFFER, LOSS, METRIC

_LEAST_BANDED = 1 / 2
"""Of the steps. With bands on fewer, a pass says nothing of most of the run."""
_LEAST_FALL = 1 / 4
"""Of the reference's. A loss that falls that far learns, even where noise keeps the fall from being clear."""


def _range(departure: Departure) -> str:
    low = max(departure.low, 0) if departure.expected > 0 else departure.low
    return f"{low:.4g} to {departure.high:.4g}"


def _account(departure: Departure) -> str:
    subject = departure.signal.in_words
    subject = subject if departure.family == METRIC else subject[0].upper() + subject[1:]
    if departure.drift:
        side = "above" if departure.z > 0 else "below"
        return (
            f"{subject} stays {side} the reference's for {DRIFT_STEPS} steps, by {abs(departure.z):.1f} standard "
            f"deviations on average: it is {departure.value:.4g} against {departure.expected:.4g}."
        )
    return f"{subject} is {departure.value:.4g}; rounding explains {_range(departure)} (z = {departure.z:+.0f})."


def check(evidence: Evidence) -> Verdicts:
    yield from _unchecked(evidence)
    yield from _departures(evidence.comparison.departures)
    yield from _progress(evidence)
    yield from _chance(evidence.comparison)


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
    for name, series in evidence.baseline.signals.items():
        if name.family == METRIC:
            logged = {step for trace in evidence.ranks for step in trace.metrics.get(str(name.subject), ())}
            expected = {int(at) + 1 for at in np.flatnonzero(~np.isnan(series[: len(evidence.trace.steps)]))}
            if steps := sorted(expected - logged):
                reason = f"the reference logs it at step {some(steps)}, and this case does not"
                yield NotChecked(name.in_words, reason, due=True)


def _chance(comparison: Comparison) -> Verdicts:
    if not comparison.confirming or comparison.departures:
        return
    if chance := Comparison(comparison.signals, comparison.bands).first:
        verdict = f"That is chance: under other rounding, not all of {len(comparison.confirming)} reruns do the same."
        remedy = "A larger batch or a lower learning rate makes the suite calmer."
        seen = f"{_account(chance)} {verdict}"
        yield found("curve", chance.step, chance.subject, seen, remedy, expected=_range(chance), severity="warning")


def _departures(departures: list[Departure]) -> Verdicts:
    training = [x for x in departures if x.family not in (BUFFER, METRIC)]
    if training:
        first = min(training, key=Departure.prominence)
        tensor = next((x.subject for x in training if x.step == first.step and x.subject), None)
        seen = _account(first) + more(len(departures) - 1, "signal", "out of band")
        remedy = "`convcheck explain` finds the difference that causes it. If it is wanted, refresh the baseline."
        yield found("curve", first.step, tensor, seen, remedy, expected=_range(first))
    for family, cause, remedy in (
        (BUFFER, "buffers", "Check the momentum of running statistics, and that evaluation runs in eval mode."),
        (METRIC, "held-out", "Check evaluation: its mode, its precision, and the weights and statistics that it uses."),
    ):
        own = next((x for x in departures if x.family == family), None)
        if own and not any(x.step <= own.step for x in training):
            seen = f"{_account(own)} Training itself is still in its bands."
            yield found(cause, own.step, own.subject, seen, remedy, expected=_range(own))


def _progress(evidence: Evidence) -> Verdicts:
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
