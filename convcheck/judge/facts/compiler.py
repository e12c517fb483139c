"""Whether a compiled run goes wrong where the same case in eager mode does not."""

from __future__ import annotations

from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.facts.divergence import failing_step
from convcheck.judge.facts.skips import hopeless_skips
from convcheck.trace.merge import merged


def miscompiled_step(evidence: Evidence) -> int | None:
    eager = evidence.rerun(Purpose.EAGER)
    if eager is None or failing_step(eager.ranks) or hopeless_skips(merged(eager.ranks)):
        return None
    if evidence.comparison_of(eager).departures:
        return None
    signs = [failing_step(evidence.ranks), *(x.step for x in evidence.comparison.departures[:1])]
    return min(filter(None, [*signs, *(x.step for x in hopeless_skips(evidence.trace))]), default=None)
