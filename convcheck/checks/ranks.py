"""Ranks hold the same weights, scale and skip decisions, and see different data."""

from __future__ import annotations

import math

from convcheck.facts.evidence import Evidence
from convcheck.findings import Finding, Verdicts, found, more, scale_text
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

_SAME_NORM = 1e-6
"""Equal tensors may lie otherwise in memory, and then their norms are summed in another order."""
_REMEDIES = {
    "values": "Make master weights only after DDP has broadcast the model, and change weights on all ranks.",
    "gradients": "Gradients are not averaged. Call the DDP wrapper, and cast the model before wrapping it.",
    "updates": "The optimizer's settings, state or master weights differ between ranks.",
}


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
            yield found("duplicate-data", 1, f"rank {trace.rank}", seen, remedy)
            return


def _same_data(a: Trace, b: Trace) -> bool:
    pairs = list(zip(a.steps, b.steps, strict=False))
    if len(pairs) < 2:
        return False
    # An input that never changes, such as positions, says nothing about the samples.
    varies = any(x.data != pairs[0][0].data for x, _ in pairs)
    return all(x.loss == y.loss is not None for x, y in pairs) or (varies and all(x.data == y.data for x, y in pairs))


def _divergence(lead: Trace, other: Trace) -> Finding | None:
    sharded = {name for name, (_, tensor) in lead.tensors.items() if tensor.placement == "sharded"}
    for ours, theirs in zip(lead.records, other.records, strict=False):
        if difference := _difference(ours, theirs, f"rank {other.rank}", sharded):
            where, seen, remedy = difference
            return found("rank-divergence", ours.step, where or f"rank {other.rank}", seen, remedy)
    return None


def _difference(ours: Step, theirs: Step, rank: str, sharded: set[str]) -> tuple[str | None, str, str] | None:
    """The tensor, what was seen, and the remedy."""
    if ours.skipped != theirs.skipped:
        skips, takes = ("rank 0", rank) if ours.skipped else (rank, "rank 0")
        return (
            None,
            f"This step is skipped on {skips} and taken on {takes}.",
            "Check for overflow after the all-reduce.",
        )
    if ours.scale != theirs.scale:
        scales = f"{scale_text(ours.scale or 1)} on rank 0 and {scale_text(theirs.scale or 1)} on {rank}"
        return None, f"The loss scale is {scales}.", "Every rank must update its scaler alike."
    if [(x.kind, x.limit) for x in ours.clips] != [(x.kind, x.limit) for x in theirs.clips]:
        return None, f"Rank 0 and {rank} do not clip alike.", "Clip on every rank."
    for noun, a, b in (
        ("values", ours.weights, theirs.weights),
        ("gradients", ours.gradients, theirs.gradients),
        ("updates", ours.updates, theirs.updates),
    ):
        shared = (x for x in a if x in b and x not in sharded and math.isfinite(a[x]) and math.isfinite(b[x]))
        if not ours.skipped and (names := [x for x in shared if not math.isclose(a[x], b[x], rel_tol=_SAME_NORM)]):
            sizes = f"{a[names[0]]:.7g} against {b[names[0]]:.7g}"
            seen = f"{names[0]} has different {noun} on rank 0 and {rank} (norm {sizes})."
            return names[0], seen + more(len(names) - 1, "tensor"), _REMEDIES[noun]
    if not sharded and ours.digests.get("weights") != theirs.digests.get("weights"):
        return None, f"Rank 0 and {rank} end with different weights.", _REMEDIES["values"]
    return None
