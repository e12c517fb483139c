"""The faults that a run shows all by itself."""

from __future__ import annotations

from collections.abc import Sequence

from convcheck.core.findings import Finding, found, more
from convcheck.judge.facts.duplicate_noise import duplicate_noise
from convcheck.judge.facts.repeated_epochs import repeated_shuffle
from convcheck.trace.flaw_events import DoubleSoftmax, Uncleared
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace


def flaws_of(ranks: list[Trace], reruns: Sequence[Trace] = ()) -> list[Finding]:
    """At most one failure for each cause. `reruns` are eager ones, which show what was compiled."""
    trace = merged(ranks)
    doubled = [x for each in (trace, *reruns) for x in each.probed(DoubleSoftmax)]
    findings = (
        repeated_shuffle(trace),
        duplicate_noise(ranks) or duplicate_noise(list(reruns)),
        _uncleared(trace.probed(Uncleared)),
        _double_softmax(doubled),
    )
    return [finding for finding in findings if finding]


def _uncleared(events: list[Uncleared]) -> Finding | None:
    if not events:
        return None
    first = min(events, key=lambda x: x.step)
    name = first.tensors[0]
    if first.left_by == "last step":
        seen = f"{name} still holds the gradient of its last step, and backward adds to it"
        remedy = "Call zero_grad() between steps, skipped ones too, on the model or the optimizer that has this tensor."
    else:
        seen = f"{name} still holds a gradient from before another optimizer's step, and backward adds to it"
        remedy = "Call its optimizer's zero_grad() after the other's backward, and before its own."
    seen += _place(first.source, first.caller) + more(len(first.tensors) - 1, "tensor")
    return found("uncleared-gradients", first.step, name, seen, remedy, source=first.source)


def _double_softmax(events: list[DoubleSoftmax]) -> Finding | None:
    if not events:
        return None
    first = min(events, key=lambda x: x.step)
    placed = next((x for x in events if x.source and x.function == first.function), first)
    seen = f"The loss applies a {first.function} to probabilities, which come from another {first.function}"
    seen += _place(placed.source, placed.caller)
    remedy = f"Give the loss the logits: remove the first {first.function}."
    return found("double-softmax", first.step, None, seen, remedy, source=placed.source)


def _place(source: str | None, caller: str | None) -> str:
    if source is None:
        return "."
    return f" at {source}, called from {caller}." if caller else f" at {source}."
