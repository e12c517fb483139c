"""The table of causes: the stable name that each finding carries, and how diagnosis treats it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class Basis(IntEnum):
    """The kind of evidence behind a finding, strongest first. Findings are sorted by it."""

    WHOLE_RUN = 0
    """The fault affects the whole run and explains any other finding, as nondeterminism does."""
    MEASURED = 1
    """An invariant or a probe measured the fault itself, at a known step."""
    INFERRED = 2
    """The fault is deduced from the way in which the run leaves its bands."""
    FORMAT_COST = 3
    """The number format raises the loss. A bug that is also present is reported first."""
    SYMPTOM = 4
    """The run differs from the reference, and the finding does not say why."""


@dataclass(frozen=True)
class Cause:
    name: str
    basis: Basis = Basis.MEASURED
    """The strongest basis that a finding with this cause can have."""
    from_start: bool = False
    """The fault acts from the first step, even if it can only be detected at a later one."""
    from_bands: bool = False
    """A failure with this cause means that a signal left its band, which makes each `Suspect` a failure too."""
    intendable: bool = False
    """A suite can list this cause under `intended:`."""
    invalidates_bands: bool = False
    """The reference cannot be replayed with this difference. If it is intended, bands apply only before it begins."""
    may_be_noise: bool = False
    """Nondeterminism can also produce this finding, so the case is run again to rule that out."""
    may_be_environment: bool = False
    """Another library version or device can produce this finding, so the reference is run again to rule that out."""
    stops_early: bool = False
    """If this cause is found at the first step, no later step can change the verdict, and the run is stopped."""
    unproven: bool = False
    """The finding warns that a pass rests on too little evidence. --strict makes it an error."""


# The order is the rank. If two findings have the same basis and step, the earlier row is the likelier root cause.
_TABLE = (
    Cause("init-order", Basis.WHOLE_RUN),
    Cause("nondeterministic", Basis.WHOLE_RUN),
    Cause("recipe-unstable", Basis.WHOLE_RUN),
    Cause("stale-optimizer", stops_early=True),
    Cause("precision-not-applied", stops_early=True),
    Cause("compile-not-applied"),
    Cause("duplicate-data"),
    Cause("rank-divergence", stops_early=True),
    Cause("resume", may_be_noise=True),
    Cause("scale-overflow"),
    Cause("non-finite"),
    Cause("scale-collapse"),
    Cause("stale-weights", from_start=True),
    Cause("missing-gradient", may_be_noise=True),
    Cause("parameters", intendable=True),
    Cause("starting-weights", intendable=True, invalidates_bands=True, may_be_noise=True, may_be_environment=True),
    Cause("repeated-epochs", intendable=True),
    Cause("duplicate-noise", from_start=True, intendable=True),
    Cause("data", intendable=True, invalidates_bands=True, may_be_noise=True, may_be_environment=True),
    Cause("mode", intendable=True, invalidates_bands=True),
    Cause("uncleared-gradients", intendable=True),
    Cause("double-softmax", intendable=True),
    Cause("clip-before-unscale"),
    Cause("stale-scheduler"),
    Cause("schedule", intendable=True, may_be_noise=True),
    Cause("settings", intendable=True),
    Cause("gradient-underflow"),
    Cause("lost-updates", intendable=True),
    Cause("precision-loss", intendable=True),
    Cause("kernel-mismatch"),
    Cause("clipping", intendable=True),
    Cause("gradient-scale", from_bands=True, may_be_noise=True),
    Cause("buffers", Basis.INFERRED, intendable=True),
    Cause("scale-rule"),
    Cause("skipped-steps"),
    Cause("update-scale", from_bands=True, may_be_noise=True),
    Cause("gradient-direction", Basis.SYMPTOM, intendable=True, from_bands=True, may_be_noise=True),
    Cause("update-direction", Basis.SYMPTOM, intendable=True, from_bands=True, may_be_noise=True),
    Cause("held-out", Basis.SYMPTOM, from_bands=True, may_be_noise=True),
    Cause("curve", Basis.SYMPTOM, from_bands=True, may_be_noise=True),
    Cause("no-progress", Basis.SYMPTOM, from_bands=True, may_be_noise=True),
    Cause("weights-differ", Basis.SYMPTOM, may_be_noise=True),
    Cause("unexpected-pass"),
    Cause("ended-early"),
    Cause("inconclusive", unproven=True),
    Cause("no-bands", unproven=True),
    Cause("not-checked", unproven=True),
    Cause("files"),
    Cause("unused-acceptance"),
)
CAUSES = tuple(cause.name for cause in _TABLE)
INTENDABLE = tuple(cause.name for cause in _TABLE if cause.intendable)


def traits(name: str) -> Cause:
    """Look up a cause. A program that calls `trace.calls.refuse` may give a name that is not in the table."""
    return _TABLE[CAUSES.index(name)] if name in CAUSES else Cause(name)


def rank(name: str) -> int:
    return CAUSES.index(name) if name in CAUSES else 0
