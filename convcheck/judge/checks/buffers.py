"""Running statistics are kept as precisely, and updated as often, as in the reference."""

from __future__ import annotations

from convcheck.core.findings import Verdicts, found, more
from convcheck.core.formats import HALF_DTYPES, name_of
from convcheck.judge.evidence import Evidence
from convcheck.trace.reader import Trace
from convcheck.trace.signals import BUFFER

_ONCE = (
    "Put the statistics back after the recomputation, set the momentum to 0 during it, or leave the module out of it."
)


def check(evidence: Evidence) -> Verdicts:
    yield from _precision(evidence)
    yield from _recomputation(evidence)


def _precision(evidence: Evidence) -> Verdicts:
    ours = evidence.trace.buffers
    # A buffer that never changes is a constant, and is as good in half precision as a weight is.
    coarse = [
        name
        for name, dtype in evidence.reference.buffers.items()
        if name_of(dtype) == "fp32" and ours.get(name) in HALF_DTYPES and name in evidence.running_statistics
    ]
    if coarse:
        kept = f"{coarse[0]} is kept in {name_of(ours[coarse[0]])}"
        seen = f"{kept}, where small corrections to a running statistic round away.{more(len(coarse) - 1, 'buffer')}"
        remedy = "Keep BatchNorm in fp32, or declare `intended: [buffers]`."
        step = next(model.step for model in evidence.trace.models if coarse[0] in model.buffers)
        yield found("buffers", step, coarse[0], seen, remedy, expected="fp32")


def _recomputed(trace: Trace) -> dict[str, int]:
    """The step at which each module was first seen to do so, the earliest first."""
    steps: dict[str, int] = {}
    for record in trace.records:
        steps |= {name: record.step for name in record.recomputed if name not in steps}
    return steps


def _recomputation(evidence: Evidence) -> Verdicts:
    ours, theirs = _recomputed(evidence.trace), _recomputed(evidence.reference)
    if len(ours) == len(theirs):  # counted, because a wrapper around the model changes the names
        return
    twice, once = (ours, theirs) if len(ours) > len(theirs) else (theirs, ours)
    name = next(x for x in twice if x not in once)
    second_update = "updates its running statistics a second time when activation checkpointing recomputes it"
    if twice is ours:
        seen, remedy = f"{name} {second_update} in backward.", _ONCE
    else:
        seen, remedy = f"In the reference {name} {second_update}, and here it does not.", f"Mend the reference. {_ONCE}"
    seen += more(len(twice) - len(once) - 1, "module")
    # An older baseline does not say whether its reference did the same. Its statistics do.
    comparison = evidence.comparison
    if any(x.family == BUFFER and x.step <= comparison.departures[0].step for x in comparison.departures):
        yield found("buffers", twice[name], name, seen, remedy)
    elif not any(signal.family == BUFFER for signal in comparison.bands):
        yield found("buffers", twice[name], name, seen, remedy, severity="warning")
