"""The input of every check: a case's traces, its baseline and its reruns, and what is commonly derived from them.

Nothing here reveals how the case was configured, or whether a fault was planted in it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from convcheck.baseline.bands import Band, bands_of, measure_widening
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.early import Samples, direction_errors, early_bands, early_signals, samples_of, stored_samples
from convcheck.baseline.half_weights import widen_for_half_weights
from convcheck.baseline.learning import Fall, falls
from convcheck.baseline.model import Baseline, Noise
from convcheck.core.causes import traits
from convcheck.core.findings import NotChecked, module_text, some
from convcheck.core.formats import MAX_LOSS_GAP, band_format
from convcheck.trace.events import BY_HAND, Measurement, Step, Unprobed
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import (
    BUFFER,
    DIRECTIONS,
    GRADIENT_DIRECTION,
    METRIC,
    UPDATE_DIRECTION,
    WEIGHT_CHANGE,
    Signal,
    Signals,
    signals_of,
)

Kind = TypeVar("Kind")
_EXCUSED_SIGNALS = {
    "buffers": (BUFFER,),
    "gradient-direction": DIRECTIONS,
    "update-direction": (UPDATE_DIRECTION,),
    "precision-loss": DIRECTIONS,
    "lost-updates": (*DIRECTIONS, WEIGHT_CHANGE),
}
"""For each intended cause that a replay cannot reproduce, the signals to ignore because that cause changes them."""


class Purpose(Enum):
    """Why a rerun was made. The value is the name of its folder."""

    REPLAY = "replay"
    PROBES = "probe"
    UNINTERRUPTED = "unbroken"
    REPEAT = "repeat"
    NOISE = "noise"
    PARTNER = "partner"
    FP32 = "fp32"
    REFERENCE = "reference"
    REFERENCE_IN_FP32 = "reference-in-fp32"
    EAGER = "eager"
    CONFIRMING = "confirming"
    TWIN = "twin"
    FP32_TWIN = "fp32-twin"
    FLOW = "flow"


@dataclass(frozen=True)
class Rerun:
    """A further run that the verdict needed."""

    purpose: Purpose
    ranks: list[Trace]
    replay: Rerun | None = None
    """The replay on which this rerun's bands are centred, if it needs one."""
    case: str | None = None
    """The name of the case that was run, if it is a different case."""
    folder: Path | None = None
    problem: str | None = None
    """Why the rerun did not finish, or None if it did."""
    due: bool = False
    """Whether a pass is incomplete without this rerun."""


@dataclass(frozen=True)
class Evidence:
    ranks: list[Trace]
    baseline: Baseline | None
    """None if the case has no reference. The checks and experiments that need one are then not run."""
    precision: str
    intended: frozenset[str] = frozenset()
    """The causes that the case declares as deliberate differences from the reference."""
    must_learn: bool = True
    deterministic: bool = True
    """Whether equal runs are compared bit for bit, unless the program turns out not to repeat."""
    banded_steps: int = 0
    """If different data, starting weights or modes are intended, the number of steps before they take effect."""
    reruns: tuple[Rerun, ...] = ()
    confirmed: list[tuple[str, int, bool]] | None = None
    """If set, the only departures that count, each as (signal, step, whether it is a drift)."""
    max_loss_gap: float = MAX_LOSS_GAP
    accepted: tuple[str, ...] = ()
    """The known findings, as CAUSE@PLACE. Only the diagnosis reads them, and no check does."""

    def with_reruns(self, reruns: list[Rerun]) -> Evidence:
        """Return a copy with more reruns, keeping the cached properties that those reruns cannot change."""
        extended = replace(self, reruns=(*self.reruns, *reruns))
        kept = ["trace", "signals", "paired", "running_statistics"]
        if not any(x.purpose in (Purpose.REPLAY, Purpose.CONFIRMING, Purpose.NOISE) for x in reruns):
            kept += ["replay", "comparison", "widening"]
        vars(extended).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return extended

    @property
    def has_twins(self) -> bool:
        """Whether the baseline has twins for this case's precision. Without them there are no bands."""
        return self.baseline is not None and self.baseline.has_bands(self.precision)

    @property
    def reference_precision(self) -> str:
        return self.baseline.precision if self.baseline else "fp32"

    @property
    def band_format(self) -> str:
        """The format of the twins that give this case's bands."""
        return band_format(self.precision, self.reference_precision)

    @property
    def reference_skips(self) -> bool:
        """Whether the reference skipped steps, as one in fp16 with a dynamic loss scale may."""
        return self.baseline is not None and any(x.skipped for x in self.reference.records)

    def rerun(self, purpose: Purpose) -> Rerun | None:
        return next((rerun for rerun in self.reruns if rerun.purpose is purpose), None)

    @cached_property
    def trace(self) -> Trace:
        """All ranks, merged into one trace."""
        return merged(self.ranks)

    @cached_property
    def replay(self) -> Signals | None:
        """The signals of the reference when it is rerun with the case's skipped steps and intended differences."""
        replay = self.rerun(Purpose.REPLAY)
        return signals_of(replay.ranks, self.steps) if replay else None

    @property
    def probe_reruns(self) -> list[Trace]:
        return [trace for rerun in self.reruns if rerun.purpose is Purpose.PROBES for trace in rerun.ranks]

    @property
    def required_baseline(self) -> Baseline:
        assert self.baseline is not None, "this code needs a reference, and the case has none"
        return self.baseline

    @property
    def reference(self) -> Trace:
        return self.required_baseline.reference

    @property
    def reference_signals(self) -> Signals:
        return self.required_baseline.signals

    @property
    def steps(self) -> int:
        """The length of every signal. A case that stopped early took fewer steps."""
        return self.baseline.steps if self.baseline else len(self.trace.steps)

    @cached_property
    def loss_falls(self) -> list[tuple[Signal, Fall]]:
        """How far each loss falls, in the case and then in the reference."""
        runs = [self.signals, self.baseline.signals] if self.baseline else [self.signals]
        return [x for signals in runs for x in falls(signals).items()]

    @property
    def noise(self) -> Noise | None:
        """How two identical runs of the reference differ, if they do."""
        return self.baseline.noise if self.baseline else None

    @property
    def loss_margin(self) -> float:
        """The relative difference in the loss that noise can explain."""
        return self.noise.loss_margin if self.noise else 0.0

    @cached_property
    def signals(self) -> Signals:
        return signals_of([self.trace], self.steps)

    @cached_property
    def running_statistics(self) -> list[str]:
        """The reference's buffers that change as it trains. The others are constants, such as masks."""
        if self.baseline is None:
            return []
        series = {name: self.baseline.signals.get(BUFFER.of(name)) for name in self.reference.buffers}
        return [name for name, x in series.items() if x is not None and x.max() > x.min()]

    @property
    def other_layout(self) -> bool:
        """Whether the case has a different number of ranks or micro-batches from the reference."""
        return bool(self.baseline and self.trace.records) and _layout(self.trace) != _layout(self.reference)

    @property
    def why_no_bands(self) -> str | None:
        """The reason why no band applies after `banded_steps`, or None if the bands apply throughout."""
        if other := [cause for cause in self.intended if traits(cause).invalidates_bands]:
            return f"this case declares `intended: [{min(other)}]`"
        return None

    @property
    def statistics_differ(self) -> bool:
        """Whether a different split of the batch changes the running statistics, and with them the held-out metrics."""
        return bool(self.running_statistics) and self.other_layout

    def bands(self, centre: Signals | None, early: dict[Signal, Band] | None = None) -> dict[Signal, Band]:
        """Return the bands that apply to this case, centred on `centre` or else on the baseline."""
        bands = self._bands_of_twins(centre, early)
        return bands | {name: bands[name].widened(x) for name, x in self.widening.items() if name in bands}

    @cached_property
    def widening(self) -> Signals:
        """The factors by which the noise between this case's own runs widens each band, for the bands that it does."""
        # Noise can decide an overflow, and a run that skips other steps differs by more than its noise.
        repeats = [merged(x.ranks) for x in self.reruns if x.purpose is Purpose.NOISE]
        repeats = [x for x in repeats if _skips_alike(x, self.trace)]
        if not repeats or self.baseline is None:
            return {}
        replay, samples = self.rerun(Purpose.REPLAY), samples_of(self.trace)
        early = early_bands(self.baseline, self.precision, self._early_centre(replay) if replay else None)
        own, *others = (
            signals_of([x], self.steps) | early_signals(samples_of(x), samples, self.steps)
            for x in (self.trace, *repeats)
        )
        factors = {
            name: measure_widening(band, own[name], values)
            for name, band in self._bands_of_twins(self.replay, early).items()
            if name in own and (values := [x[name] for x in others if name in x])
        }
        return {name: x for name, x in factors.items() if x.max() > 1}

    def _bands_of_twins(self, centre: Signals | None, early: dict[Signal, Band] | None) -> dict[Signal, Band]:
        if self.baseline is None or (self.why_no_bands and not self.banded_steps):
            return {}
        left_out = {family for cause in self.intended for family in _EXCUSED_SIGNALS.get(cause, ())}
        if self.statistics_differ:
            left_out |= {BUFFER, METRIC}
        bands = bands_of(self.baseline, self.precision, centre) | (early or {})
        bands = widen_for_half_weights(bands, self.trace, self.steps)
        if "update-direction" in self.intended and self.trace.applied:  # later gradients use different weights
            first = self.trace.applied[0].step
            bands |= {name: band.until(first) for name, band in bands.items() if name.family == GRADIENT_DIRECTION}
        bands = {name: band for name, band in bands.items() if name.family not in left_out}
        return {name: band.until(self.banded_steps) for name, band in bands.items()} if self.why_no_bands else bands

    @cached_property
    def comparison(self) -> Comparison:
        """The case's signals, scored against their bands."""
        if self.baseline is None:
            return Comparison(self.signals, {})
        replay = self.rerun(Purpose.REPLAY)
        samples, centre = samples_of(self.trace), self._early_centre(replay)
        confirming = [
            self.comparison_of(x, self.direction_errors) for x in self.reruns if x.purpose is Purpose.CONFIRMING
        ]
        bands = self.bands(self.replay, early_bands(self.baseline, self.precision, centre if replay else None))
        signals = self.signals | early_signals(samples, centre, self.steps)
        return Comparison(signals, bands, confirming, self.confirmed)

    @cached_property
    def direction_errors(self) -> Samples:
        """How the directions of the case's first gradients and updates differ from the centres of their bands."""
        return direction_errors(samples_of(self.trace), self._early_centre(self.rerun(Purpose.REPLAY)))

    def _early_centre(self, replay: Rerun | None) -> Samples:
        return samples_of(merged(replay.ranks)) if replay else stored_samples(self.required_baseline)

    def comparison_of(self, rerun: Rerun, along: Samples | None = None) -> Comparison:
        """Score a rerun of this case against the same bands, centred on the rerun's own replay."""
        if not rerun.ranks or self.baseline is None:
            return Comparison({}, {})
        steps = self.baseline.steps
        centre = signals_of(rerun.replay.ranks, steps) if rerun.replay else None
        trace, early = merged(rerun.ranks), self._early_centre(rerun.replay)
        bands = self.bands(centre, early_bands(self.baseline, self.precision, early if rerun.replay else None))
        return Comparison(signals_of([trace], steps) | early_signals(samples_of(trace), early, steps, along), bands)

    @cached_property
    def paired(self) -> list[tuple[Step, Step]]:
        """Each of the case's steps, paired with the reference's record for the same optimizer and step."""
        records = self.reference.records if self.baseline else []
        expected = {(x.optimizer, x.step): x for x in reversed(records)}
        return [(x, expected[x.optimizer, x.step]) for x in self.trace.records if (x.optimizer, x.step) in expected]

    def probed(self, kind: type[Kind]) -> list[Kind]:
        """Return the probe events of that type, from all ranks and from the probe reruns."""
        return [probe for trace in (self.trace, *self.probe_reruns) for probe in trace.probed(kind)]

    def measured(self, probe: str) -> list[Measurement]:
        """Return the numbers that the probe of that name wrote with `Probe.record`."""
        return [x for x in self.probed(Measurement) if x.probe == probe]

    def unprobed(self, *probes: str, check: str) -> list[NotChecked]:
        """Report `check` as not checked if one of these probes failed, unless the probe only asked for a rerun."""
        broken = (x for x in self.probed(Unprobed) if x.probe in probes and not x.rerun)
        return [NotChecked(check, x.reason, due=x.due) for x in broken][:1]

    def module_text(self, name: str) -> str:
        """Name a module in a message, with its class if its name ends in a number."""
        classes = (model.module_classes[name] for model in self.trace.models if name in model.module_classes)
        return module_text(name, next(classes, None))

    def modules_text(self, names: list[str]) -> str:
        return some([self.module_text(name) for name in names], 3)

    def describe_unnamed_weights(self, text: str) -> str:
        """Reword the names under which traces and baselines store the weights that are in no module or optimizer."""

        def describe(match: re.Match[str]) -> str:
            known = self.trace.tensors.get(match[0])
            return f"weight tensor {match[1]}" + (f" (shape {known[1].shape})" if known else "")

        return re.sub(rf"{BY_HAND}\.tensor(\d+)", describe, text)

    def scale_at(self, step: int) -> float | None:
        return next((record.scale for record in self.trace.steps if record.step == step), None)


def _skips_alike(trace: Trace, other: Trace) -> bool:
    return all(a.skipped == b.skipped for a, b in zip(trace.records, other.records, strict=False))


def _layout(trace: Trace) -> tuple[int, int]:
    return trace.world, trace.records[0].backwards
