"""All that checks may look at. Nothing here tells how the case was configured, or whether a fault was planted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from convcheck.baseline.bands import Band, bands_of
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.early import early_bands, early_signals, gaps, stored_samples
from convcheck.baseline.half_weights import on_its_grid
from convcheck.baseline.model import Baseline
from convcheck.core.causes import traits
from convcheck.core.findings import NotChecked
from convcheck.core.formats import MAX_LOSS_GAP
from convcheck.trace.early import Samples, samples_of
from convcheck.trace.events import Step, Unprobed
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import (
    BUFFER,
    GRADIENT_TURN,
    METRIC,
    TRAVEL,
    TURNS,
    UPDATE_TURN,
    Signal,
    Signals,
    signals_of,
)

Kind = TypeVar("Kind")
_EXCUSED = {
    "gradient-direction": TURNS,
    "update-direction": (UPDATE_TURN,),
    "precision-loss": TURNS,
    "lost-updates": (*TURNS, TRAVEL),
}
"""For a difference that is intended and that no replay can take over, the signals that would only show it again."""


class Purpose(Enum):
    """Why a further run was made. Its folder is named so."""

    REPLAY = "replay"
    PROBES = "probe"
    UNBROKEN = "unbroken"
    REPEAT = "repeat"
    PARTNER = "partner"
    FP32 = "fp32"
    EAGER = "eager"
    CONFIRMING = "confirming"
    TWIN = "twin"
    FP32_TWIN = "fp32-twin"


@dataclass(frozen=True)
class Rerun:
    purpose: Purpose
    ranks: list[Trace]
    replay: Rerun | None = None
    """Its own, where it has bands of its own."""
    case: str | None = None
    """Its name, where it is another case."""
    folder: Path | None = None
    problem: str | None = None
    """Why it did not finish."""
    due: bool = False
    """Whether a pass rests on it."""


@dataclass(frozen=True)
class Evidence:
    ranks: list[Trace]
    baseline: Baseline
    precision: str
    intended: frozenset[str] = frozenset()
    must_learn: bool = True
    deterministic: bool = True
    """Whether equal runs must agree in every bit."""
    banded_steps: int = 0
    """With other data, starting weights or modes intended: the steps before that first acts."""
    reruns: tuple[Rerun, ...] = ()
    confirmed: list[tuple[str, int, bool]] | None = None
    """In place of confirming reruns, what they confirmed: each departure's signal and step, and if it is a drift."""
    max_loss_gap: float = MAX_LOSS_GAP

    def with_reruns(self, reruns: list[Rerun]) -> Evidence:
        extended = replace(self, reruns=(*self.reruns, *reruns))
        kept = ["trace", "signals", "paired", "running_statistics"]
        if not any(x.purpose in (Purpose.REPLAY, Purpose.CONFIRMING) for x in reruns):
            kept += ["replay", "comparison"]
        vars(extended).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return extended

    @property
    def has_twins(self) -> bool:
        """Of its format. Without them it has no bands."""
        return self.baseline.has_bands(self.precision)

    def rerun(self, purpose: Purpose) -> Rerun | None:
        return next((rerun for rerun in self.reruns if rerun.purpose is purpose), None)

    @cached_property
    def trace(self) -> Trace:
        """All ranks as one."""
        return merged(self.ranks)

    @cached_property
    def replay(self) -> Signals | None:
        """Of the reference, with the case's skipped steps and intended differences."""
        replay = self.rerun(Purpose.REPLAY)
        return signals_of(replay.ranks, self.baseline.steps) if replay else None

    @property
    def probe_reruns(self) -> list[Trace]:
        return [trace for rerun in self.reruns if rerun.purpose is Purpose.PROBES for trace in rerun.ranks]

    @property
    def reference(self) -> Trace:
        return self.baseline.reference

    @cached_property
    def signals(self) -> Signals:
        return signals_of([self.trace], self.baseline.steps)

    @cached_property
    def running_statistics(self) -> list[str]:
        """The reference's buffers that change as it trains. The others are constants, such as masks."""
        series = {name: self.baseline.signals.get(BUFFER.of(name)) for name in self.reference.buffers}
        return [name for name, x in series.items() if x is not None and x.max() > x.min()]

    @property
    def other_layout(self) -> bool:
        """Whether it splits a batch over ranks and micro-batches otherwise than the reference."""
        return bool(self.trace.records) and _layout(self.trace) != _layout(self.reference)

    @property
    def meant_to_differ(self) -> str | None:
        """Why no band holds after `banded_steps`, if none does."""
        if other := [cause for cause in self.intended if traits(cause).costs_bands]:
            return f"the case is meant to differ from the reference in its {min(other).replace('-', ' ')}"
        return None

    @property
    def statistics_differ(self) -> bool:
        """Running statistics depend on how a batch is split, and so do the metrics of an evaluation."""
        return bool(self.running_statistics) and self.other_layout

    def bands(self, centre: Signals | None, early: dict[Signal, Band] | None = None) -> dict[Signal, Band]:
        """Those that hold for this case."""
        if self.meant_to_differ and not self.banded_steps:
            return {}
        left_out = {BUFFER, METRIC} if self.statistics_differ else {BUFFER} if "buffers" in self.intended else set()
        left_out |= {family for cause in self.intended for family in _EXCUSED.get(cause, ())}
        bands = bands_of(self.baseline, self.precision, centre) | (early or {})
        bands = on_its_grid(bands, self.trace, self.baseline.steps)
        if "update-direction" in self.intended and self.trace.applied:  # other weights give other gradients
            first = self.trace.applied[0].step
            bands |= {name: band.until(first) for name, band in bands.items() if name.family == GRADIENT_TURN}
        bands = {name: band for name, band in bands.items() if name.family not in left_out}
        return {name: band.until(self.banded_steps) for name, band in bands.items()} if self.meant_to_differ else bands

    @cached_property
    def comparison(self) -> Comparison:
        replay = self.rerun(Purpose.REPLAY)
        samples, centre = samples_of(self.trace), self._early_centre(replay)
        along = gaps(samples, centre)
        confirming = [self.comparison_of(x, along) for x in self.reruns if x.purpose is Purpose.CONFIRMING]
        bands = self.bands(self.replay, early_bands(self.baseline, self.precision, centre if replay else None))
        signals = self.signals | early_signals(samples, centre, self.baseline.steps)
        return Comparison(signals, bands, confirming, self.confirmed)

    def _early_centre(self, replay: Rerun | None) -> Samples:
        return samples_of(merged(replay.ranks)) if replay else stored_samples(self.baseline)

    def comparison_of(self, rerun: Rerun, along: Samples | None = None) -> Comparison:
        """A rerun of this case against the same bands, centred on its own replay."""
        if not rerun.ranks:
            return Comparison({}, {})
        steps = self.baseline.steps
        centre = signals_of(rerun.replay.ranks, steps) if rerun.replay else None
        trace, early = merged(rerun.ranks), self._early_centre(rerun.replay)
        bands = self.bands(centre, early_bands(self.baseline, self.precision, early if rerun.replay else None))
        return Comparison(signals_of([trace], steps) | early_signals(samples_of(trace), early, steps, along), bands)

    @cached_property
    def paired(self) -> list[tuple[Step, Step]]:
        """Each record of the case with the reference's for the same optimizer and step."""
        expected = {(x.optimizer, x.step): x for x in reversed(self.reference.records)}
        return [(x, expected[x.optimizer, x.step]) for x in self.trace.records if (x.optimizer, x.step) in expected]

    def probed(self, kind: type[Kind]) -> list[Kind]:
        return [probe for trace in (self.trace, *self.probe_reruns) for probe in trace.probed(kind)]

    def unprobed(self, *probes: str, check: str) -> list[NotChecked]:
        """For the first of these probes that broke. One that only moved to a rerun did not."""
        broken = (x for x in self.probed(Unprobed) if x.probe in probes and not x.rerun)
        return [NotChecked(check, x.reason, due=x.due) for x in broken][:1]

    def module_text(self, name: str) -> str:
        """Names a module in a message: `head`, `net.2 (GELU)` or `module 0 (Linear)`."""
        text = f"module {name}" if name[:1].isdigit() else name
        classes = (model.module_classes[name] for model in self.trace.models if name in model.module_classes)
        return f"{text} ({class_name})" if (class_name := next(classes, None)) else text

    def scale_at(self, step: int) -> float | None:
        return next((record.scale for record in self.trace.steps if record.step == step), None)


def _layout(trace: Trace) -> tuple[int, int]:
    return trace.world, trace.records[0].backwards
