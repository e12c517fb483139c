"""A baseline: the fp32 reference, and the spread that rounding alone gives each of its signals."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from convcheck.core.formats import TWIN_FORMATS, band_format
from convcheck.trace.reader import Trace
from convcheck.trace.signals import Series, Signal, Signals


@dataclass(frozen=True)
class Spread:
    """Over the reference and its twins, on the band's own axis: their mean less the reference, and their deviation."""

    offset: Series
    deviation: Series


@dataclass(frozen=True)
class Sampled:
    """A signal that only a few early steps have."""

    steps: list[int]
    values: list[list[float]]
    spreads: dict[str, list[float]]
    """By twin format, how far the twins are from the reference at each of these steps, as a share."""


@dataclass(frozen=True)
class Baseline:
    suite: str
    definition: dict[str, object]
    provenance: dict[str, str]
    reference: Trace
    """Without its per-tensor norms, which are among the signals."""
    signals: Signals
    spreads: dict[str, dict[Signal, Spread]]
    """By twin format, then by signal."""
    twins: int
    """Of each format. A baseline that was recorded for one quick check has none."""
    early: dict[Signal, Sampled] = field(default_factory=dict)
    derived: dict[object, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """What has been computed from it, since every case needs the same bands."""

    @property
    def steps(self) -> int:
        return len(self.reference.steps)

    def has_bands(self, precision: str) -> bool:
        return band_format(precision) in self.spreads

    def for_reference(self) -> Baseline:
        """With bands for fp32: those of the finest twins that it has, if its cases needed only coarser ones."""
        finest = next((kind for kind in TWIN_FORMATS if kind in self.spreads), None)
        if finest is None or self.has_bands("fp32"):
            return self
        own = band_format("fp32")
        early = {
            name: replace(x, spreads=x.spreads | {own: x.spreads[finest]}) if finest in x.spreads else x
            for name, x in self.early.items()
        }
        return replace(self, spreads=self.spreads | {own: self.spreads[finest]}, early=early)
