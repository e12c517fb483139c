"""The case starts from the reference's weights."""

from __future__ import annotations

from convcheck.facts.evidence import Evidence
from convcheck.facts.sketches import same_values
from convcheck.findings import Verdicts, found, more


def check(evidence: Evidence) -> Verdicts:
    ours, theirs = evidence.trace.tensors, evidence.reference.tensors
    differing = [name for name in theirs if name in ours and not same_values(ours[name][1], theirs[name][1])]
    if differing:
        seen = f"{differing[0]} starts from other values than in the reference.{more(len(differing) - 1, 'tensor')}"
        remedy = "Use the same seed and initialisation, draw nothing extra before building it, and load no checkpoint."
        # A tensor is sketched before its first update, so these are its values at step 1 too.
        yield found("starting-weights", 1, differing[0], seen, remedy)
