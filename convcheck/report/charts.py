"""What the charts show, in the signals' own units. The page, the PNG plots and the terminal all draw from this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, DRIFT_STEPS, Band, bands_of
from convcheck.baseline.change import Change
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.baseline.early import early_signals, stored_samples
from convcheck.core.findings import scale_text, some
from convcheck.core.formats import band_format
from convcheck.core.results import CaseResult
from convcheck.judge.checks.scaling import safe_scales
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.report import text
from convcheck.trace.early import samples_of
from convcheck.trace.events import Headroom
from convcheck.trace.merge import merged
from convcheck.trace.signals import GRADIENT, LOSS, METRIC, UPDATE, Series, Signal, Signals

MOST_METRICS = 6
_MOST_PROBES_TOLD, _MOST_NAMED = 3, 5
_NO_SIGNAL = Signal("")


class Key(NamedTuple):
    """What a set of charts calls its solid line, its dashed line and its shaded area. Empty if it has none."""

    ours: str
    theirs: str
    band: str


@dataclass(frozen=True)
class Span:
    """Where a chart's values lie, if not at the steps 1, 2, 3, and the range that its frame covers."""

    steps: Series
    first: float
    last: float


@dataclass(frozen=True)
class SafeScales:
    """The loss scales that the headroom probe found safe at one step. It says nothing of any other step."""

    step: int
    lowest: float
    highest: float
    is_open: bool
    """Whether scales below `lowest` were not tried."""


@dataclass(frozen=True)
class Chart:
    """Each series has an entry for every step, which is NaN where there is no value."""

    title: str
    caption: str
    ours: Series
    theirs: Series
    """The reference, as it was measured. The band need not be centred on it."""
    low: Series
    high: Series
    used: Series
    """The signed distance from the band's centre, as a share of the band: beyond ±1 is out of it."""
    kind: Literal["signal", "scale", "margin"] = "signal"
    signal: Signal = _NO_SIGNAL
    departs: float | None = None
    """The step at which this signal leaves its band."""
    cursor: tuple[float, str] | None = None
    """The step to look at in this chart, and why."""
    skipped: list[int] = field(default_factory=list)
    not_finite: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """Further steps that no line may cross, since nothing was measured there."""
    red: list[int] = field(default_factory=list)
    """In a history, the nights on which the case failed or was an error."""
    safe: list[SafeScales] = field(default_factory=list)
    stopped_after: int | None = None
    span: Span | None = None
    unit: str = "step"

    @property
    def steps(self) -> Series:
        return self.span.steps if self.span else np.arange(1.0, len(self.ours) + 1)


def of_case(case: CaseResult, evidence: Evidence) -> list[Chart]:
    comparison, steps, taken = evidence.comparison, evidence.baseline.steps, evidence.trace.steps
    first, reference = comparison.first, reference_of(evidence)
    names = [LOSS, GRADIENT, UPDATE, *_further(comparison, evidence.baseline.signals)[:MOST_METRICS]]
    if first and first.signal not in names:
        names.insert(1, first.signal)
    found = [_marked(of_signal(name, comparison, reference, steps), first) for name in names]
    found += filter(None, [_scale(evidence), _margin(comparison, steps)])
    if not first and case.failures and (step := case.failures[0].step) and 1 <= step <= steps:
        found[0] = replace(found[0], cursor=(step, text.title(case.failures[0])))
    if not first and case.cause == "precision-loss" and LOSS in comparison.bands:
        why = "The band includes the format's rounding, so it hides that cost."
        found[0] = replace(found[0], caption=f"{found[0].caption} {why}")

    last = max((x.step for x in taken), default=0)
    skipped = [x.step for x in taken if x.skipped]
    not_finite: dict[Signal, list[float]] = {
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
                skipped=skipped if chart.kind == "scale" or chart.signal.family in (GRADIENT, UPDATE) else [],
                stopped_after=last if last < steps else None,
            ),
            not_finite.get(chart.signal, []),
        )
        for chart in found
    ]


def reference_of(evidence: Evidence) -> Signals:
    """The fp32 run that the case is held to: the baseline's, or its replay with the case's skipped steps."""
    replay = evidence.rerun(Purpose.REPLAY)
    samples = samples_of(merged(replay.ranks)) if replay else stored_samples(evidence.baseline)
    return (evidence.replay or evidence.baseline.signals) | early_signals(samples, samples, evidence.baseline.steps)


def key_of(evidence: Evidence) -> Key:
    theirs = "fp32" if evidence.replay is None else "fp32, replayed with this case's skips and rates"
    band = f"band: the range that {band_format(evidence.precision)} rounding alone explains"
    return Key("this case", theirs, band if evidence.comparison.bands else "")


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
    reference = {name: padded(series) for name, series in old.signals.items()} if change.old else {}
    first = comparison.first
    names = [LOSS, *_further(comparison, reference)[:2], GRADIENT, UPDATE]
    names += [first.signal] if first else []
    return [_marked(of_signal(name, comparison, reference, steps), first) for name in dict.fromkeys(names)]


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
    low, used = band.at(-ALARM), comparison.z[name] / ALARM
    if not (band.at(0) < 0).any() and not (theirs < 0).any() and not (ours < 0).any():
        low = np.maximum(low, 0)
    share = _share(comparison, name)
    departure = next((x for x in comparison.departures if x.signal == name), None)
    if np.isnan(used).all():
        caption = "No step of it could be compared."
    elif departure is None and np.nanmax(share) > 1:
        step = np.flatnonzero(share > 1)[0] + 1
        caption = f"Leaves its band at step {step} by chance: reruns under other rounding do not."
    elif departure is None:
        caption = f"Stays in its band, and uses {text.share(np.nanmax(share))} of it."
    elif departure.drift:
        side = "above" if departure.z > 0 else "below"
        caption = f"Drifts {side} its band's centre over the {DRIFT_STEPS} steps up to step {departure.step}."
    else:
        allowed = f"{low[departure.step - 1]:.4g} to {departure.high:.4g}"
        caption = f"Leaves its band at step {departure.step}: {departure.value:.4g}, against {allowed}."
    if name.family in (LOSS, METRIC) and (both := np.flatnonzero(~np.isnan(ours + theirs))).size:
        at = both[-1]
        caption += f" At step {at + 1} it is {ours[at]:.4g}, and the reference is {theirs[at]:.4g}."
    departs = departure.step if departure else None
    return replace(chart, caption=caption, low=low, high=band.at(ALARM), used=used, departs=departs)


def shares(comparison: Comparison) -> Signals:
    """How much of the room before an alarm each signal takes up at each step, by distance or by drift."""
    return {name: _share(comparison, name) for name in comparison.z}


def _share(comparison: Comparison, name: Signal) -> Series:
    drift = comparison.drifts.get(name, np.nan)
    return np.asarray(np.fmax(np.abs(comparison.z[name]) / ALARM, np.abs(drift) / DRIFT_ALARM))


class Peak(NamedTuple):
    signal: Signal
    share: float
    step: int
    departs: int | None


def peaks(comparison: Comparison) -> list[Peak]:
    """Where each signal uses most of its band, the farthest first. That one is the case's `band_used`."""
    scored = ((name, share) for name, share in shares(comparison).items() if not np.isnan(share).all())
    departs = {x.signal: x.step for x in comparison.departures}
    found = [Peak(name, float(np.nanmax(x)), int(np.nanargmax(x)) + 1, departs.get(name)) for name, x in scored]
    return sorted(found, key=lambda peak: -peak.share)


def nearest_to_alarm(every: list[Peak]) -> list[Peak]:
    """The earliest to depart and then the farthest. The farthest of all is always there, as the header gives it."""
    first = sorted(every, key=lambda peak: peak.departs or math.inf)[:_MOST_NAMED]
    return list(dict.fromkeys([*first, *every[:1]]))


def _further(comparison: Comparison, reference: Signals) -> list[Signal]:
    """Metrics, and further optimizers' losses. Those that depart come first."""
    names = [x for x in comparison.signals | reference if x.family in (LOSS, METRIC) and x != LOSS]
    departs = {x.signal: x.step for x in comparison.departures}
    return sorted(names, key=lambda name: departs.get(name, math.inf))


def _marked(chart: Chart, first: Departure | None) -> Chart:
    """Only the chart of the signal that departs first is marked, so that no other seems to depart there."""
    is_first = first and first.signal == chart.signal
    return replace(chart, cursor=(first.step, f"first departure, step {first.step}")) if first and is_first else chart


def _with_breaks(chart: Chart, not_finite: list[float]) -> Chart:
    if not not_finite:
        return chart
    caption = f"First not finite at step {min(not_finite)}."
    if chart.departs:
        caption += f" {chart.caption}"
    return replace(chart, not_finite=not_finite, caption=caption)


def _scale(evidence: Evidence) -> Chart | None:
    steps = evidence.baseline.steps
    scales, nothing = np.full((2, steps), np.nan)
    for record in evidence.trace.steps:
        if 1 <= record.step <= steps and record.scale and 0 < record.scale < math.inf:
            scales[record.step - 1] = record.scale
    safe = [x for step in sorted({x.step for x in evidence.probed(Headroom)}) if (x := _safe_at(evidence, step))]
    skipped = [x.step for x in evidence.trace.steps if x.skipped]
    unseen = bool(np.isnan(scales).all())
    if unseen and not safe and not skipped:
        return None
    words = ["No loss scaling was seen."] if unseen else []
    words.append(f"Skipped steps: {some(skipped)}." if skipped else "No step was skipped.")
    told = [
        f"{'up' if x.is_open else f'from {scale_text(x.lowest)}'} to {scale_text(x.highest)} at step {x.step}"
        for x in safe
    ]
    words.append(f"Safe {some(told, _MOST_PROBES_TOLD)}." if safe else "The safe range was not measured.")
    words += ["Other steps were not probed."] if safe else []
    return Chart("Loss scale", " ".join(words), scales, nothing, nothing, nothing, nothing, "scale", safe=safe)


def _safe_at(evidence: Evidence, step: int) -> SafeScales | None:
    """Each rank probes its own batch, and a scale is safe only if it is safe on all of them."""
    probes = [x for x in evidence.probed(Headroom) if x.step == step]
    ranges = [found for x in probes if (found := safe_scales(evidence, x))]
    if len(ranges) < len(probes) or not 1 <= step <= evidence.baseline.steps:
        return None
    highest = min(top for _, top in ranges)
    lowest = max((bottom for bottom, _ in ranges if bottom), default=highest)
    # The probe looks for a floor only where gradients underflow. Otherwise it goes no lower than the scale in use.
    is_open = all(x.lowest is None for x in probes)
    return SafeScales(step, min(lowest, highest), highest, is_open) if is_open or lowest <= highest else None


def _margin(comparison: Comparison, steps: int) -> Chart | None:
    if not (found := peaks(comparison)):
        return None
    farthest, first = found[0], comparison.first
    used = np.fmax.reduce(list(shares(comparison).values()))
    caption = (
        f"The farthest of {len(found):,} signals at each step. The peak is {text.share(farthest.share)}, in "
        f"{farthest.signal.in_words} at step {farthest.step}."
    )
    if first:
        caption += f" The first to leave its band is {first.signal.in_words}, at step {first.step}."
    nothing, band = np.full(steps, np.nan), (np.zeros(steps), np.ones(steps))
    return Chart("Band used", caption, used, nothing, *band, nothing, "margin", departs=first.step if first else None)
