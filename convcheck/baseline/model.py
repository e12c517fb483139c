"""A baseline: the reference, and the spread that rounding alone gives each of its signals."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from convcheck.core.findings import NotChecked, percent
from convcheck.core.formats import TWIN_FORMATS, band_format
from convcheck.trace.reader import Trace
from convcheck.trace.signals import Series, Signal, Signals

_NOISE_MARGIN = 6
"""A multiple of the noise. It is large because one pair of runs gives only a rough estimate."""
_FLIPPED_ROUNDING = 1e-3
"""Noise can flip a rounding in half precision and change a loss by this share, even if it did not in one pair."""

Adaptation = Literal["continuous", "switched"]
"""How an optimizer setting follows training: smoothly, as a Polyak step size does, or by fixed factors."""


@dataclass(frozen=True)
class Spread:
    """The mean of the reference and its twins minus the reference, and their standard deviation, in asinh units."""

    offset: Series
    deviation: Series


@dataclass(frozen=True)
class Sampled:
    """A signal that is measured only at a few early steps."""

    steps: list[int]
    values: list[list[float]]
    spreads: dict[str, list[float]]
    """For each twin format, the twins' relative distance from the reference at each of these steps."""


@dataclass(frozen=True)
class NoBaseline:
    """Takes the place of a baseline where there is no reference. Cases get the checks that need none."""

    reason: str
    due: bool = False
    """Whether a pass is incomplete without the reference."""


@dataclass(frozen=True)
class ReferenceGap:
    """The mean loss gap and floor of one optimizer, in a reference that trains in low precision."""

    optimizer: int
    gap: float
    floor: float


@dataclass(frozen=True)
class Noise:
    """How two identical runs of a program differ."""

    step: int
    what: str
    """What differs first, in words."""
    loss: float
    """The relative difference between their losses, as a root mean square over the steps."""
    gradient: float
    """The same for the norm of the whole gradient."""
    batches: bool
    """Whether the runs train on different inputs or targets."""

    @property
    def loss_margin(self) -> float:
        """A relative difference in the loss that this noise is unlikely to exceed at any step."""
        return _NOISE_MARGIN * self.loss

    @property
    def gradient_margin(self) -> float:
        return _NOISE_MARGIN * self.gradient

    def explains(self, other: Noise) -> bool:
        """Whether another pair of runs differs in the same way as this pair, and by about as much."""
        return (self.batches or not other.batches) and other.loss <= self.loss_margin + _FLIPPED_ROUNDING

    def __str__(self) -> str:
        """Continue the sentence "Two identical runs differ ..."."""
        loss, gradient = (percent(x) if x >= 1e-4 else "less than 0.01%" for x in (self.loss, self.gradient))
        return (
            f"from step {self.step}, first in {self.what}, and typically by {loss} in the loss and {gradient} in the "
            "gradient norm"
        )


@dataclass(frozen=True)
class Baseline:
    suite: str
    definition: dict[str, object]
    """The suite's settings for the reference. The baseline is stale if they change."""
    provenance: dict[str, str]
    reference: Trace
    """The reference's trace, without the per-tensor norms, which are in `signals`."""
    signals: Signals
    spreads: dict[str, dict[Signal, Spread]]
    """By twin format, then by signal."""
    twins: int
    """The number of twins that were recorded for each format."""
    early: dict[Signal, Sampled] = field(default_factory=dict)
    noise: Noise | None = None
    """None if a second run of the reference was identical, or none was made."""
    precision: str = "fp32"
    """The precision in which the reference was observed to train."""
    faults: list[str] = field(default_factory=list)
    """The causes with which a reference in low precision fails the checks that need no reference."""
    loss_gaps: list[ReferenceGap] = field(default_factory=list)
    not_checked: tuple[NotChecked, ...] = ()
    """The checks that cannot run because an older release recorded this baseline. Set on load."""
    unknown_lints: frozenset[str] = frozenset()
    """The lints for which an older release did not record whether the reference has them. Set on load."""
    adaptive_settings: dict[str, Adaptation] = field(default_factory=dict)
    """The keys of `param_groups` that follow the loss or the gradients. An experiment sets this for one case."""
    cached_bands: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """A cache by twin format, since most cases of a suite need the same bands."""

    @property
    def steps(self) -> int:
        return len(self.reference.steps)

    @property
    def is_on_demand(self) -> bool:
        """Whether twins, and a second run of the reference, are made only if a case needs them, as under `check`."""
        return not self.twins

    def without_bands(self) -> Baseline:
        return replace(self, spreads={}, early={})

    def has_bands(self, precision: str) -> bool:
        return band_format(precision, self.precision) in self.spreads

    def for_reference(self) -> Baseline:
        """Return a baseline with bands for fp32 runs, using its most precise twins if it lacks the usual ones."""
        finest = next((kind for kind in TWIN_FORMATS if kind in self.spreads), None)
        if finest is None or self.has_bands("fp32"):
            return self
        own = band_format("fp32")
        early = {
            name: replace(x, spreads=x.spreads | {own: x.spreads[finest]}) if finest in x.spreads else x
            for name, x in self.early.items()
        }
        return replace(self, spreads=self.spreads | {own: self.spreads[finest]}, early=early)
