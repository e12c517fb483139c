"""Ranks hold the same weights, scale and skip decisions, and see different data."""

from __future__ import annotations

import math

from convcheck.facts.evidence import Evidence
from convcheck.findings import Finding, Verdicts, found, more, scale_text
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

_SAME_NORM = 1e-6
"""Equal tensors may lie otherwise in memory, and then their norms are summed in another order."""
_LEAST_STEPS = 2
"""At a single step, equal losses say little: an untrained model may give the same loss for any samples."""
_OTHER_WEIGHTS = "Make master weights only after DDP has broadcast the model, and change weights on all ranks."
_OTHER_GRADIENTS = "Gradients are not averaged. Call the DDP wrapper, and cast the model before wrapping it."
_OTHER_UPDATES = "The optimizer's settings, state or master weights differ between ranks."


def check(evidence: Evidence) -> Verdicts:
    lead, *others = evidence.ranks
    divergences = [finding for other in others if (finding := _divergence(lead, other))]
    if divergences:
        yield min(divergences, key=lambda finding: finding.step or 0)
    for at, trace in enumerate(evidence.ranks):
        of_other_groups = (other for other in evidence.ranks[:at] if other.data_group != trace.data_group)
        if same := next((other for other in of_other_groups if _same_data(trace, other)), None):
            seen = f"Ranks {same.rank} and {trace.rank} train on the same samples at every step."
            remedy = "Use a DistributedSampler, or give each rank its own part of the global batch."
            yield found("duplicate-data", trace.steps[0].step, f"rank {trace.rank}", seen, remedy)
            return


def _same_data(a: Trace, b: Trace) -> bool:
    pairs = list(zip(a.steps, b.steps, strict=False))
    if len(pairs) < _LEAST_STEPS:
        return False
    # An input that never changes, such as positions, says nothing about the samples.
    varies = any(x.data != pairs[0][0].data for x, _ in pairs)
    return all(x.loss == y.loss is not None for x, y in pairs) or (varies and all(x.data == y.data for x, y in pairs))


def _divergence(lead: Trace, other: Trace) -> Finding | None:
    sharded = lead.sharded
    pairs = zip(lead.records, other.records, strict=False)
    return next(
        filter(None, (_difference(ours, theirs, f"rank {other.rank}", sharded) for ours, theirs in pairs)), None
    )


def _difference(ours: Step, theirs: Step, rank: str, sharded: set[str]) -> Finding | None:
    def diverged(seen: str, remedy: str, where: str = rank, expected: str | None = None) -> Finding:
        return found("rank-divergence", ours.step, where, seen, remedy, expected=expected)

    if ours.skipped != theirs.skipped:
        skips, takes = ("rank 0", rank) if ours.skipped else (rank, "rank 0")
        seen = f"This step is skipped on {skips} and taken on {takes}."
        return diverged(seen, "Check for overflow after the all-reduce.")
    if ours.scale != theirs.scale:
        scale = scale_text(ours.scale or 1)
        seen = f"The loss scale is {scale} on rank 0 and {scale_text(theirs.scale or 1)} on {rank}."
        return diverged(seen, "Every rank must update its scaler alike.", expected=scale)
    if [(x.kind, x.limit) for x in ours.clips] != [(x.kind, x.limit) for x in theirs.clips]:
        return diverged(f"Rank 0 and {rank} do not clip alike.", "Clip on every rank.")
    for noun, a, b, remedy in (
        ("values", ours.weights, theirs.weights, _OTHER_WEIGHTS),
        ("gradients", ours.gradients, theirs.gradients, _OTHER_GRADIENTS),
        ("updates", ours.updates, theirs.updates, _OTHER_UPDATES),
    ):
        shared = (x for x in a if x in b and x not in sharded and math.isfinite(a[x]) and math.isfinite(b[x]))
        if not ours.skipped and (names := [x for x in shared if not math.isclose(a[x], b[x], rel_tol=_SAME_NORM)]):
            norm = f"{a[names[0]]:.7g}"
            seen = f"{names[0]} has different {noun} on rank 0 and {rank} (norm {norm} against {b[names[0]]:.7g})."
            return diverged(seen + more(len(names) - 1, "tensor"), remedy, names[0], norm)
    if not sharded and ours.digests.get("weights") != theirs.digests.get("weights"):
        return diverged(f"Rank 0 and {rank} end with different weights.", _OTHER_WEIGHTS)
    return None
