"""A baseline: the fp32 reference, and the spread that rounding alone gives each of its signals."""

from __future__ import annotations

from dataclasses import dataclass, field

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
    early: dict[Signal, Sampled] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return len(self.reference.steps)
