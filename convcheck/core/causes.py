"""The stable names that findings carry, with their rank and traits."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    name: str
    intendable: bool = False
    """A difference from the reference that a suite can declare."""
    costs_bands: bool = False
    """The reference cannot be replayed with it, so where it is intended no band holds once it acts."""
    from_bands: bool = False
    """What a band shows is an effect. It waits for a more exact cause, and vouches for suspects."""
    vague: bool = False
    """It says too little to go before an ending."""
    ending: bool = False
    """It comes late in a chain of events, so a cause that acted at an earlier step goes before it."""
    may_be_chance: bool = False
    """A program that does not repeat would seem to have it."""
    other_start: bool = False
    """Another environment can give it all by itself."""
    by_experiment: bool = False
    """It leads where an eager rerun shows that the compiler is to blame."""
    settles: bool = False
    """Found at the first step, it is the cause whatever comes later, so the run need not go on."""
    unproven: bool = False
    """A warning that a pass rests on too little, which --strict makes an error."""


# Most likely root first: when a case has several findings, the earliest here leads and the rest fold under it.
_TABLE = (
    Cause("init-order"),
    Cause("nondeterministic", by_experiment=True),
    Cause("recipe-unstable"),
    Cause("stale-optimizer", settles=True),
    Cause("precision-not-applied", settles=True),
    Cause("compile-not-applied"),
    Cause("duplicate-data"),
    Cause("rank-divergence", settles=True),
    Cause("resume", may_be_chance=True),
    Cause("scale-overflow", ending=True),
    Cause("non-finite", ending=True),
    Cause("scale-collapse", ending=True),
    Cause("stale-weights"),
    Cause("missing-gradient", may_be_chance=True),
    Cause("parameters", intendable=True),
    Cause("starting-weights", intendable=True, costs_bands=True, may_be_chance=True, other_start=True),
    Cause("repeated-epochs", intendable=True),
    Cause("duplicate-noise", intendable=True),
    Cause("data", intendable=True, costs_bands=True, may_be_chance=True, other_start=True),
    Cause("mode", intendable=True, costs_bands=True),
    Cause("uncleared-gradients", intendable=True),
    Cause("double-softmax", intendable=True),
    Cause("clip-before-unscale"),
    Cause("stale-scheduler"),
    Cause("schedule", intendable=True, may_be_chance=True),
    Cause("settings", intendable=True),
    Cause("gradient-underflow"),
    Cause("lost-updates", intendable=True),
    Cause("precision-loss", intendable=True),
    Cause("kernel-mismatch", by_experiment=True),
    Cause("clipping", intendable=True),
    Cause("gradient-scale", from_bands=True, may_be_chance=True),
    Cause("buffers", intendable=True, vague=True),
    Cause("scale-rule"),
    Cause("skipped-steps"),
    Cause("update-scale", from_bands=True, may_be_chance=True),
    Cause("gradient-direction", intendable=True, from_bands=True, may_be_chance=True),
    Cause("update-direction", intendable=True, from_bands=True, may_be_chance=True),
    Cause("held-out", from_bands=True, may_be_chance=True, vague=True),
    Cause("curve", from_bands=True, may_be_chance=True, vague=True),
    Cause("no-progress", from_bands=True, may_be_chance=True),
    Cause("weights-differ", may_be_chance=True),
    Cause("unexpected-pass"),
    Cause("ended-early"),
    Cause("inconclusive", unproven=True),
    Cause("no-bands", unproven=True),
    Cause("not-checked", unproven=True),
    Cause("files"),
)
CAUSES = tuple(cause.name for cause in _TABLE)
INTENDABLE = tuple(cause.name for cause in _TABLE if cause.intendable)
FIRST_FROM_BANDS = next(cause.name for cause in _TABLE if cause.from_bands)


def traits(name: str) -> Cause:
    """A program that refuses its own set-up may name a cause of its own."""
    return _TABLE[CAUSES.index(name)] if name in CAUSES else Cause(name)


def rank(name: str) -> int:
    return CAUSES.index(name) if name in CAUSES else 0
