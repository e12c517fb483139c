"""Decides what is plotted for a case, a refresh or a log: the series, their marks and their captions.

A `Chart` is plain data in the signal's own units. The page, the PNG plots and the terminal all draw from it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from convcheck.baseline.bands import ALARM, DRIFT_ALARM, DRIFT_STEPS, Band, bands_of
from convcheck.baseline.change import Change
from convcheck.baseline.comparison import Comparison, Departure
from convcheck.baseline.early import early_signals, samples_of, stored_samples
from convcheck.core.findings import scale_text, some
from convcheck.core.results import CaseResult
from convcheck.judge.checks.scaling import safe_scales
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.logs.plot_data import PlotData
from convcheck.report import text
from convcheck.report.text import name_reference
from convcheck.trace.events import Headroom
from convcheck.trace.merge import merged
from convcheck.trace.signals import GRADIENT, LOSS, METRIC, UPDATE, Series, Signal, Signals

_MAX_METRICS, _MAX_PEAKS, _MAX_SAFE_RANGES = 6, 5, 3


class Legend(NamedTuple):
    """The labels of the solid line, the dashed line and the shaded area. A label is empty if that part is absent."""

    values: str
    reference: str
    band: str


@dataclass(frozen=True)
class Span:
    """The steps of a log's values, which may be any numbers, and the range of steps that its chart covers."""

    steps: Series
    first: float
    last: float


@dataclass(frozen=True)
class SafeScales:
    """The loss scales that were measured to be safe at one step. Other steps may have another safe range."""

    step: int
    lowest: float
    highest: float
    is_open: bool
    """True if the probe tried no scale below `lowest`, so the range may extend lower."""


@dataclass(frozen=True)
class Chart:
    """One plot. Each series has an entry for every step, which is NaN where there is no value."""

    title: str
    caption: str
    values: Series
    reference: Series
    """The reference as it was measured. The band need not be centred on it."""
    low: Series
    high: Series
    used: Series
    """The signed distance from the centre of the band, where ±1 is its edge."""
    kind: Literal["signal", "scale", "band used"] = "signal"
    signal: Signal | None = None
    departure: float | None = None
    """The step at which the signal leaves its band."""
    cursor: tuple[float, str] | None = None
    """A step to point out, and its label."""
    skipped: list[int] = field(default_factory=list)
    not_finite: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """Other steps at which the line must break, because nothing was measured there."""
    red_nights: list[int] = field(default_factory=list)
    safe: list[SafeScales] = field(default_factory=list)
    stopped_after: int | None = None
    span: Span | None = None
    """None if the steps are 1, 2, 3 and so on."""
    unit: str = "step"

    @classmethod
    def without_band(cls, title: str, caption: str, values: Series, **more: Any) -> Chart:
        blank = np.full(len(values), np.nan)
        return cls(title, caption, values, blank, blank, blank, blank, **more)

    @classmethod
    def of_band_used(cls, caption: str, used: Series, **more: Any) -> Chart:
        chart = cls.without_band("Band used", caption, used, kind="band used", **more)
        return replace(chart, low=np.zeros(len(used)), high=np.ones(len(used)))

    @property
    def steps(self) -> Series:
        return self.span.steps if self.span else np.arange(1.0, len(self.values) + 1)


class ChartSet(NamedTuple):
    """Charts that are shown together, under one legend."""

    charts: list[Chart]
    legend: Legend


class Peak(NamedTuple):
    """The largest share of its band that one signal uses."""

    signal: Signal
    share: float
    step: int
    departure: int | None


# A case


def chart_case(case: CaseResult, evidence: Evidence) -> ChartSet:
    """Chart the loss, the signal that leaves its band first, the norms, the metrics, the scale and the band used."""
    comparison, steps = evidence.comparison, evidence.steps
    first, reference = comparison.first, reference_signals(evidence)
    signals = [LOSS, GRADIENT, UPDATE, *_list_metrics(comparison, reference)[:_MAX_METRICS]]
    if first and first.signal not in signals:
        signals.insert(1, first.signal)
    loss, *others = (chart_signal(signal, comparison, reference, steps) for signal in signals)
    every = [_explain_loss(loss, case, comparison), *others, _chart_scale(evidence), _chart_band_used(comparison)]
    label = name_reference(evidence.reference_precision)
    if evidence.replay is not None:
        label = "the reference in fp32" if evidence.reference_skips else label
        label += ", replayed with this case's skipped steps and learning rates"
    # An fp8, TF32 or fp32 case has twins that round in more than one format, or in another one.
    rounding = f"{evidence.precision} rounding" if evidence.band_format == evidence.precision else "rounding"
    band = f"band: the range that {rounding} explains" if comparison.bands else ""
    titled = (replace(chart, title=evidence.describe_unnamed_weights(chart.title)) for chart in every if chart)
    legend = Legend("the rerun" if case.notes_of("rerun") else "this case", label if reference else "", band)
    return ChartSet([_mark_events(chart, evidence) for chart in titled], legend)


def chart_case_briefly(case: CaseResult, evidence: Evidence) -> ChartSet:
    """Choose three charts: the loss, the first signal to leave its band, and the loss scale. Norms fill any gap."""
    (every, legend), first = chart_case(case, evidence), evidence.comparison.first
    by_name: dict[str, Chart] = {chart.signal or chart.kind: chart for chart in every}
    wanted = dict.fromkeys([LOSS, first.signal if first else GRADIENT, "scale", GRADIENT, UPDATE])
    return ChartSet([by_name[name] for name in wanted if name in by_name][:3], legend)


def reference_signals(evidence: Evidence) -> Signals:
    """Return the run that the case is compared with: the baseline, or its replay with the case's skipped steps."""
    if evidence.baseline is None:
        return {}
    replay = evidence.rerun(Purpose.REPLAY)
    samples = samples_of(merged(replay.ranks)) if replay else stored_samples(evidence.baseline)
    return (evidence.replay or evidence.reference_signals) | early_signals(samples, samples, evidence.steps)


def list_uncharted_metrics(evidence: Evidence) -> list[str]:
    first = evidence.comparison.first
    rest = _list_metrics(evidence.comparison, reference_signals(evidence))[_MAX_METRICS:]
    return [signal.in_words for signal in rest if not first or signal != first.signal]


def _list_metrics(comparison: Comparison, reference: Signals) -> list[Signal]:
    """List the metrics and the losses of additional optimizers, with those that leave their bands first."""
    signals = [x for x in comparison.signals | reference if x.family in (LOSS, METRIC) and x != LOSS]
    departures = {x.signal: x.step for x in comparison.departures}
    return sorted(signals, key=lambda signal: departures.get(signal, math.inf))


def _explain_loss(loss: Chart, case: CaseResult, comparison: Comparison) -> Chart:
    """If no signal left its band, add the failing step and an explanatory caption to the loss chart."""
    if comparison.first:
        return loss
    if case.failures and (step := case.failures[0].step) and 1 <= step <= len(loss.values):
        loss = replace(loss, cursor=(step, text.title(case.failures[0])))
    if LOSS not in comparison.bands and case.loss_gap is not None:
        return replace(loss, caption=f"The loss gap is {text.loss_gap(case)}. {loss.caption}")
    if LOSS in comparison.bands and case.cause == "precision-loss":
        remark = "The band includes the format's rounding, so a loss of precision can stay inside it."
        return replace(loss, caption=f"{loss.caption} {remark}")
    return loss


def _mark_events(chart: Chart, evidence: Evidence) -> Chart:
    """Mark skipped steps, inf and NaN, and the end of a run that stopped early."""
    records = evidence.trace.steps
    if (last := max((x.step for x in records), default=0)) < evidence.steps:
        chart = replace(chart, stopped_after=last)
    if chart.kind == "scale" or (chart.signal and chart.signal.family in (GRADIENT, UPDATE)):
        chart = replace(chart, skipped=[x.step for x in records if x.skipped])
    if chart.signal and (not_finite := _find_non_finite(chart.signal, evidence)):
        caption = f"First inf or NaN at step {min(not_finite)}." + (f" {chart.caption}" if chart.departure else "")
        chart = replace(chart, not_finite=not_finite, caption=caption)
    return chart


def _find_non_finite(signal: Signal, evidence: Evidence) -> list[float]:
    records = evidence.trace.steps
    if signal == LOSS:
        return [x.step for x in records if x.loss is not None and not math.isfinite(x.loss)]
    if signal in (GRADIENT, UPDATE):
        norms = {x.step: x.gradients if signal == GRADIENT else x.updates for x in records if not x.skipped}
        return [step for step, by_tensor in norms.items() if not all(map(math.isfinite, by_tensor.values()))]
    logged = evidence.trace.metrics.get(str(signal.subject), {}) if signal.family == METRIC else {}
    return [step for step, value in logged.items() if not math.isfinite(value)]


def _chart_scale(evidence: Evidence) -> Chart | None:
    scales = np.full(evidence.steps, np.nan)
    for record in evidence.trace.steps:
        if 1 <= record.step <= len(scales) and record.scale and 0 < record.scale < math.inf:
            scales[record.step - 1] = record.scale
    probed = sorted({x.step for x in evidence.probed(Headroom)})
    safe = [found for step in probed if (found := _find_safe_scales(evidence, step))]
    skipped = [x.step for x in evidence.trace.steps if x.skipped]
    is_unscaled = bool(np.isnan(scales).all())
    if is_unscaled and not safe and not skipped:
        return None
    ranges = [
        f"{'up' if x.is_open else f'from {scale_text(x.lowest)}'} to {scale_text(x.highest)} at step {x.step}"
        for x in safe
    ]
    caption = ["No loss scaling was observed."] if is_unscaled else []
    caption.append(f"Skipped steps: {some(skipped)}." if skipped else "No step was skipped.")
    if safe:
        caption.append(f"Safe scales, where measured: {some(ranges, _MAX_SAFE_RANGES)}.")
    else:
        caption.append("The safe range was not measured.")
    return Chart.without_band("Loss scale", " ".join(caption), scales, kind="scale", safe=safe)


def _find_safe_scales(evidence: Evidence, step: int) -> SafeScales | None:
    """Intersect the ranks' safe ranges, since each rank measures its own batch."""
    probes = [x for x in evidence.probed(Headroom) if x.step == step]
    ranges = [found for x in probes if (found := safe_scales(evidence, x))]
    if len(ranges) < len(probes) or not 1 <= step <= evidence.steps:
        return None
    highest = min(top for _, top in ranges)
    lowest = max((bottom for bottom, _ in ranges if bottom), default=highest)
    # The probe looks for a lower limit only if gradients underflow. Otherwise it stops at the scale in use.
    is_open = all(x.lowest is None for x in probes)
    return SafeScales(step, min(lowest, highest), highest, is_open) if is_open or lowest <= highest else None


def _chart_band_used(comparison: Comparison) -> Chart | None:
    if not (peaks := find_peaks(comparison)):
        return None
    top, first = peaks[0], comparison.first
    caption = (
        f"At each step, the most that any of {len(peaks):,} signals uses of its band. The peak is "
        f"{text.format_band_share(top.share)}, in {top.signal.in_words} at step {top.step}."
    )
    if first:
        caption += f" The first to leave its band is {first.signal.in_words}, at step {first.step}."
    used = np.fmax.reduce(list(band_shares(comparison).values()))
    return Chart.of_band_used(caption, used, departure=first.step if first else None)


# One signal against its band


def chart_signal(signal: Signal, comparison: Comparison, reference: Signals, steps: int) -> Chart:
    blank = np.full(steps, np.nan)
    values, expected = comparison.signals.get(signal, blank), reference.get(signal, blank)
    chart = Chart(title(signal), "", values, expected, blank, blank, blank, signal=signal)
    band = comparison.bands.get(signal)
    if np.isnan(values).all() and band is None:
        return replace(chart, caption="This signal was not recorded.")
    departure = next((x for x in comparison.departures if x.signal == signal), None)
    if band is None:
        caption = "This curve has no band to be compared with."
    else:
        low = band.at(-ALARM)
        if not (band.at(0) < 0).any() and not (expected < 0).any() and not (values < 0).any():
            low = np.maximum(low, 0)
        chart = replace(chart, low=low, high=band.at(ALARM), used=comparison.z[signal] / ALARM)
        caption = _describe_band_use(chart, _band_share(comparison, signal), departure)
    if signal.family in (LOSS, METRIC) and (both := np.flatnonzero(~np.isnan(values + expected))).size:
        last = both[-1]
        caption += f" At step {last + 1} it is {values[last]:.4g}, and the reference is {expected[last]:.4g}."
    chart = replace(chart, caption=caption, departure=departure.step if departure else None)
    # Only the signal that leaves its band first gets a cursor, so that no other signal seems to leave at that step.
    if (first := comparison.first) and first.signal == signal:
        chart = replace(chart, cursor=(first.step, f"first out of band, step {first.step}"))
    return chart


def _describe_band_use(chart: Chart, shares: Series, departure: Departure | None) -> str:
    if np.isnan(chart.used).all():
        return "No step could be compared with the band."
    if departure is None and np.nanmax(shares) > 1:
        step = np.flatnonzero(shares > 1)[0] + 1
        return f"Leaves its band at step {step}, but further runs did not confirm that as a fault."
    if departure is None:
        return f"Stays in its band, and uses {text.format_band_share(np.nanmax(shares))} of it."
    if departure.drift:
        side = "above" if departure.z > 0 else "below"
        return f"Drifts {side} the centre of its band over the {DRIFT_STEPS} steps up to step {departure.step}."
    edges = f"{chart.low[departure.step - 1]:.4g} to {departure.high:.4g}"
    return f"Leaves its band at step {departure.step}: it is {departure.value:.4g}, and the band is {edges}."


def title(signal: Signal) -> str:
    if signal.family == METRIC:
        return signal.in_words  # the user's own name for it
    words = signal.in_words.removeprefix("the ")
    return words[0].upper() + words[1:]


def band_shares(comparison: Comparison) -> Signals:
    """Return the share of its band that each signal uses at each step, by distance or by drift. 1 is the limit."""
    return {signal: _band_share(comparison, signal) for signal in comparison.z}


def _band_share(comparison: Comparison, signal: Signal) -> Series:
    drift = comparison.drifts.get(signal, np.nan)
    return np.asarray(np.fmax(np.abs(comparison.z[signal]) / ALARM, np.abs(drift) / DRIFT_ALARM))


def find_peaks(comparison: Comparison) -> list[Peak]:
    """Return each signal's peak, largest first. The largest is the case's `band_used`."""
    departures = {x.signal: x.step for x in comparison.departures}
    peaks = [
        Peak(signal, float(np.nanmax(shares)), int(np.nanargmax(shares)) + 1, departures.get(signal))
        for signal, shares in band_shares(comparison).items()
        if not np.isnan(shares).all()
    ]
    return sorted(peaks, key=lambda peak: -peak.share)


def select_peaks(peaks: list[Peak]) -> list[Peak]:
    """Choose the few signals that leave their bands first or come closest, and always the largest peak."""
    earliest = sorted(peaks, key=lambda peak: peak.departure or math.inf)[:_MAX_PEAKS]
    return list(dict.fromkeys([*earliest, *peaks[:1]]))


# A refresh


def chart_refresh(change: Change) -> ChartSet:
    """Chart the new reference over the old baseline's band, or over its own band if there is no old baseline."""
    old, new = change.old or change.new, change.new
    steps = max(old.steps, new.steps)

    def pad(series: Series) -> Series:
        return np.pad(series, (0, steps - len(series)), constant_values=np.nan)

    stored = bands_of(old.for_reference(), "fp32")
    bands = {signal: Band(*map(pad, (x.centre, x.sigma, x.threshold))) for signal, x in stored.items()}
    comparison = Comparison({signal: pad(series) for signal, series in new.signals.items()}, bands)
    reference = {signal: pad(series) for signal, series in old.signals.items()} if change.old else {}
    signals = [LOSS, *_list_metrics(comparison, reference)[:2], GRADIENT, UPDATE]
    signals += [comparison.first.signal] if comparison.first else []
    band = "band: the range that rounding explains"
    legend = (
        Legend(f"new {new.precision}", f"old {old.precision}", f"old {band}")
        if change.old
        else Legend(new.precision, "", band)
    )
    return ChartSet([chart_signal(signal, comparison, reference, steps) for signal in dict.fromkeys(signals)], legend)


# The log of a finished run


def chart_log(case: CaseResult, curves: list[PlotData]) -> ChartSet:
    """Chart each stored curve. Curves that count in the same unit get the same range of steps."""
    ranges = {}
    for unit in {curve.unit for curve in curves}:
        steps = [step for curve in curves if curve.unit == unit for step in curve.steps + curve.not_finite]
        first, last = min(steps), max(steps)
        ranges[unit] = first, last if last > first else first + max(abs(first), 1)
    legend = Legend("this run", "", "")
    if any(curve.band for curve in curves):
        legend = Legend("this run", "mean of the references", "band: the range expected of a healthy run")
    return ChartSet([_chart_curve(case, x, Span(np.array(x.steps), *ranges[x.unit])) for x in curves], legend)


def _chart_curve(case: CaseResult, curve: PlotData, span: Span) -> Chart:
    chart = Chart.without_band(curve.name, _describe_curve(curve), np.array(curve.values), span=span, unit=curve.unit)
    chart = replace(chart, signal=Signal(curve.name), not_finite=curve.not_finite, gaps=curve.gaps)
    own = [x for x in case.findings if x.where == curve.name and (x.cause == "curve") == bool(curve.band)]
    if own and own[0].step is not None and own[0].cause != "ended-early":
        chart = replace(chart, cursor=(own[0].step, text.title(own[0])))
    if curve.band:
        reference, low, high, used = np.transpose(curve.band)
        chart = replace(chart, reference=reference, low=low, high=high, used=used, departure=curve.departs)
        return replace(chart, title=f"{curve.name}, against the references")
    return replace(chart, kind="scale") if curve.is_scale else chart


def _describe_curve(curve: PlotData) -> str:
    caption = [f"Each point is the mean of {curve.each:,} values."] if curve.each > 1 else []
    if used := [abs(share) for *_, share in curve.band or [] if not np.isnan(share)]:
        caption.append(f"The farthest point uses {text.format_band_share(max(used))} of the band.")
    elif curve.values and curve.each == 1:
        lowest, highest, last = min(curve.values), max(curve.values), curve.values[-1]
        caption.append(f"Ranges from {lowest:.4g} to {highest:.4g}. The last finite value is {last:.4g}.")
    return " ".join(caption)
