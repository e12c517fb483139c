"""All that checks may look at. Nothing here tells how the case was configured, or whether a fault was planted."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from convcheck.baseline.bands import Band, bands_of
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.model import Baseline
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import BUFFER, METRIC, Signals, signals_of, split

Kind = TypeVar("Kind")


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
    replay: Signals | None = None
    """The reference, with the case's skipped steps and learning rates."""
    probe_reruns: list[Trace] = field(default_factory=list)
    """Disposable reruns, for probes that could not run in place."""
    witnesses: list[Comparison] = field(default_factory=list)
    """The same case under other rounding, each against its own bands."""
    confirmed: list[tuple[str, int, bool]] | None = None
    """In place of witnesses, what they confirmed: each departure's signal and step, and whether it is a drift."""
    repeat: list[Trace] | None = None
    in_fp32: list[Trace] | None = None
    eager: list[Trace] | None = None
    eager_replay: Signals | None = None
    uninterrupted: list[Trace] | None = None
    same_as: tuple[str, list[Trace]] | None = None

    @property
    def trace(self) -> Trace:
        return self.ranks[0]

    @property
    def reference(self) -> Trace:
        return self.baseline.reference

    @cached_property
    def signals(self) -> Signals:
        return signals_of(self.ranks, self.baseline.steps)

    @cached_property
    def running_statistics(self) -> list[str]:
        """The reference's buffers that change as it trains. The others are constants, such as masks."""
        series = {name: self.baseline.signals.get(f"{BUFFER}:{name}") for name in self.reference.buffers}
        return [name for name, x in series.items() if x is not None and x.max() > x.min()]

    @property
    def other_layout(self) -> bool:
        """Whether it splits a batch over ranks and micro-batches otherwise than the reference."""
        return bool(self.trace.records) and _layout(self.trace) != _layout(self.reference)

    @property
    def meant_to_differ(self) -> str | None:
        """Why no band holds after `banded_steps`, if none does."""
        if other := self.intended & {"data", "starting-weights", "mode"}:
            return f"the case is meant to differ from the reference in its {min(other).replace('-', ' ')}"
        return None

    @property
    def statistics_differ(self) -> bool:
        """Running statistics depend on how a batch is split, and so do the metrics of an evaluation."""
        return bool(self.running_statistics) and self.other_layout

    def bands(self, centre: Signals | None) -> dict[str, Band]:
        """Those that hold for this case."""
        if self.meant_to_differ and not self.banded_steps:
            return {}
        left_out = {BUFFER, METRIC} if self.statistics_differ else {BUFFER} if "buffers" in self.intended else set()
        bands = bands_of(self.baseline, self.precision, centre)
        bands = {name: band for name, band in bands.items() if split(name)[0] not in left_out}
        return {name: band.until(self.banded_steps) for name, band in bands.items()} if self.meant_to_differ else bands

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.signals, self.bands(self.replay), self.witnesses, self.confirmed)

    @cached_property
    def paired(self) -> list[tuple[Step, Step]]:
        """Each record of the case with the reference's for the same optimizer and step."""
        expected = {(x.optimizer, x.step): x for x in reversed(self.reference.records)}
        return [(x, expected[x.optimizer, x.step]) for x in self.trace.records if (x.optimizer, x.step) in expected]

    def probed(self, kind: type[Kind]) -> list[Kind]:
        return [probe for trace in (self.trace, *self.probe_reruns) for probe in trace.probed(kind)]

    def scale_at(self, step: int) -> float | None:
        return next((record.scale for record in self.trace.steps if record.step == step), None)


def _layout(trace: Trace) -> tuple[int, int]:
    return trace.world, trace.records[0].backwards
