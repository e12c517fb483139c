"""What the charts show, in the signals' own units. The page, the PNG plots and the terminal all draw from this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, DRIFT_STEPS, Band, bands_of
from convcheck.baseline.change import Change
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.facts.evidence import Evidence
from convcheck.facts.headroom import safe_scales
from convcheck.findings import scale_text, some
from convcheck.report import text
from convcheck.results import CaseResult
from convcheck.trace.events import Headroom
from convcheck.trace.signals import GRADIENT, LOSS, METRIC, UPDATE, Series, Signal, Signals

MOST_METRICS = 6
_NO_SIGNAL = Signal("")


@dataclass(frozen=True)
class Span:
    """What a chart's places stand for, where they are not the steps 1, 2, 3."""

    first: float
    last: float
    unit: str
    places: int

    def place(self, value: float) -> int:
        share = (value - self.first) / (self.last - self.first)
        return 1 + round(min(max(share, 0), 1) * (self.places - 1))


@dataclass(frozen=True)
class Chart:
    """Each series has a value for every step, which is NaN where there is none."""

    title: str
    caption: str
    ours: Series
    theirs: Series
    low: Series
    high: Series
    used: Series
    """Signed, as a share of the band: beyond ±1 is out of it."""
    kind: Literal["signal", "scale", "margin"] = "signal"
    signal: Signal = _NO_SIGNAL
    departs: int | None = None
    """The step at which this signal leaves its band."""
    cursor: tuple[int, str] | None = None
    """The step to look at, which is the same in all of a case's charts, and its label if this one needs it."""
    skipped: list[int] = field(default_factory=list)
    not_finite: list[int] = field(default_factory=list)
    stopped_after: int | None = None
    span: Span | None = None

    @property
    def unit(self) -> str:
        return self.span.unit if self.span else "step"


def of_case(case: CaseResult, evidence: Evidence) -> list[Chart]:
    comparison, steps, taken = evidence.comparison, evidence.baseline.steps, evidence.trace.steps
    first = comparison.first
    others = _further(comparison, evidence.baseline.signals)[:MOST_METRICS]
    names = [LOSS, GRADIENT, UPDATE, *others]
    if first and first.signal not in names:
        names.insert(1, first.signal)
    found = [of_signal(name, comparison, evidence.baseline.signals, steps) for name in names]
    found += filter(None, [_scale(evidence), _margin(comparison, steps)])

    cursor = None
    if first:
        cursor = first.step, f"first departure, step {first.step}"
    elif case.failures and (step := case.failures[0].step) and 1 <= step <= steps:
        cursor = step, text.title(case.failures[0])
    last = max((x.step for x in taken), default=0)
    skipped = [x.step for x in taken if x.skipped]
    not_finite = {
        LOSS: [x.step for x in taken if x.loss is not None and not math.isfinite(x.loss)],
        GRADIENT: [x.step for x in taken if not x.skipped and not all(map(math.isfinite, x.gradients.values()))],
        UPDATE: [x.step for x in taken if not x.skipped and not all(map(math.isfinite, x.updates.values()))],
    }
    for name, values in evidence.trace.metrics.items():
        not_finite[METRIC.of(name)] = [step for step, value in values.items() if not math.isfinite(value)]
    return [
        _with_breaks(
            replace(
                chart,
                cursor=_labelled(cursor, chart, first),
                skipped=skipped if chart.kind == "scale" or chart.signal in (GRADIENT, UPDATE) else [],
                stopped_after=last if last < steps else None,
            ),
            not_finite.get(chart.signal, []),
        )
        for chart in found
    ]


def left_out(evidence: Evidence) -> list[str]:
    """The metrics that have no chart."""
    first = evidence.comparison.first
    rest = _further(evidence.comparison, evidence.baseline.signals)[MOST_METRICS:]
    return [name.in_words for name in rest if not first or name != first.signal]


def of_change(change: Change) -> list[Chart]:
    """The new reference over the old one's band; or over its own, where it is the first."""
    old, new = change.old or change.new, change.new
    steps = max(old.steps, new.steps)

    def padded(series: Series) -> Series:
        return np.pad(series, (0, steps - len(series)), constant_values=np.nan)

    stored = bands_of(old.for_reference(), "fp32")
    bands = {name: Band(*map(padded, (x.centre, x.sigma, x.knee))) for name, x in stored.items()}
    comparison = Comparison({name: padded(series) for name, series in new.signals.items()}, bands)
    reference = {name: padded(series) for name, series in old.signals.items()}
    first = comparison.first
    names = [LOSS, *_further(comparison, reference)[:2], GRADIENT, UPDATE]
    cursor = (first.step, f"first departure, step {first.step}") if first else None
    names += [first.signal] if first else []
    found = [of_signal(name, comparison, reference, steps) for name in dict.fromkeys(names)]
    return [replace(chart, cursor=_labelled(cursor, chart, first)) for chart in found]


def title(signal: Signal) -> str:
    words = signal.in_words
    return words if signal.family == METRIC else words[4].upper() + words[5:]


def of_signal(name: Signal, comparison: Comparison, reference: Signals, steps: int) -> Chart:
    nothing = np.full(steps, np.nan)
    ours, theirs = comparison.signals.get(name, nothing), reference.get(name, nothing)
    chart = Chart(title(name), "", ours, theirs, nothing, nothing, nothing, signal=name)
    band = comparison.bands.get(name)
    if band is None:
        return replace(chart, caption="Not recorded." if np.isnan(ours).all() else "It has no band, and is not judged.")
    theirs, low, used = band.at(0), band.at(-ALARM), comparison.z[name] / ALARM
    if not (theirs < 0).any() and not (ours < 0).any():
        low = np.maximum(low, 0)
    departure = next((x for x in comparison.departures if x.signal == name), None)
    if np.isnan(used).all():
        caption = "No step of it could be compared."
    elif departure is None and np.nanmax(np.abs(used)) > 1:
        step = np.flatnonzero(np.abs(used) > 1)[0] + 1
        caption = f"Leaves its band at step {step} by chance: reruns under other rounding do not."
    elif departure is None:
        caption = f"Stays in its band, and uses {text.share(np.nanmax(np.abs(used)))} of it."
    elif departure.drift:
        side = "above" if departure.z > 0 else "below"
        caption = f"Drifts {side} the reference over the {DRIFT_STEPS} steps up to step {departure.step}."
    else:
        at = departure.step - 1
        allowed = f"{low[at]:.4g} to {departure.high:.4g}"
        caption = f"Leaves its band at step {departure.step}: {departure.value:.4g}, against {allowed}."
    departs = departure.step if departure else None
    return replace(chart, caption=caption, theirs=theirs, low=low, high=band.at(ALARM), used=used, departs=departs)


def shares(comparison: Comparison) -> Signals:
    """How much of the room before an alarm each signal takes up at each step, by distance or by drift."""
    found = {name: np.abs(z) / ALARM for name, z in comparison.z.items()}
    return found | {name: np.fmax(found[name], np.abs(z) / DRIFT_ALARM) for name, z in comparison.drifts.items()}


def _further(comparison: Comparison, reference: Signals) -> list[Signal]:
    """Metrics, and further optimizers' losses. Those that depart come first."""
    names = [x for x in comparison.signals | reference if x.family in (LOSS, METRIC) and x != LOSS]
    departs = {x.signal: x.step for x in comparison.departures}
    return sorted(names, key=lambda name: departs.get(name, math.inf))


def _labelled(cursor: tuple[int, str] | None, chart: Chart, first: Departure | None) -> tuple[int, str] | None:
    if cursor is None or chart.signal == LOSS:
        return cursor
    return cursor[0], f"departs first, at step {cursor[0]}" if first and first.signal == chart.signal else ""


def _with_breaks(chart: Chart, not_finite: list[int]) -> Chart:
    if not not_finite:
        return chart
    caption = f"First not finite at step {min(not_finite)}."
    if chart.departs:
        caption += f" {chart.caption}"
    return replace(chart, not_finite=not_finite, caption=caption)


def _scale(evidence: Evidence) -> Chart | None:
    steps = evidence.baseline.steps
    scales, low, high, nothing = np.full((4, steps), np.nan)
    for record in evidence.trace.steps:
        if 1 <= record.step <= steps and record.scale and 0 < record.scale < math.inf:
            scales[record.step - 1] = record.scale
    probes = sorted(evidence.probed(Headroom), key=lambda probe: probe.step)
    measured = [(x.step, safe) for x in probes if 1 <= x.step <= steps and (safe := safe_scales(evidence, x))]
    skipped = [x.step for x in evidence.trace.steps if x.skipped]
    unseen = bool(np.isnan(scales).all())
    if unseen and not measured and not skipped:
        return None
    # Only a few steps are probed, so each range is drawn until the next. With no known floor it is open below.
    for step, (lowest, highest) in measured:
        low[step - 1 :], high[step - 1 :] = lowest or 0, highest
    words = ["No loss scaling was seen."] if unseen else []
    if measured:
        step, (lowest, highest) = measured[0]
        span = f"from {scale_text(lowest)} to" if lowest else "up to"
        # The probe looks for a floor only where gradients underflow. Otherwise the floor is the scale in use.
        untried = "; lower was not tried" if lowest and all(x.lowest is None for x in probes) else ""
        words.append(f"Safe {span} {scale_text(highest)} at step {step}{untried}.")
    else:
        words.append("The safe range was not measured.")
    words.append(f"Skipped steps: {some(skipped)}." if skipped else "No step was skipped.")
    return Chart("Loss scale", " ".join(words), scales, nothing, low, high, nothing, "scale")


def _margin(comparison: Comparison, steps: int) -> Chart | None:
    peak, nothing = np.full((2, steps), np.nan)
    farthest, nearest_alarm = -1.0, ""
    for name, share in shares(comparison).items():
        np.fmax(peak, share, out=peak)
        if (own := np.fmax.reduce(share)) > farthest:
            farthest, nearest_alarm = own, f"{name.in_words}, at step {np.nanargmax(share) + 1}"
    if not nearest_alarm:
        return None
    first = comparison.first
    caption = f"The farthest of {len(comparison.z):,} signals is {nearest_alarm}: {text.share(farthest)}."
    band = np.zeros(steps), np.ones(steps)
    return Chart("Band used", caption, peak, nothing, *band, nothing, "margin", departs=first.step if first else None)
