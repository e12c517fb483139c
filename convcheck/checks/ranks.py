"""Ranks hold the same weights, scale and skip decisions, and see different data."""

from __future__ import annotations

import math

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Verdicts, more, scale_text
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace


def check(evidence: Evidence) -> Verdicts:
    lead, *others = evidence.ranks
    divergences = [found for other in others if (found := _divergence(lead, other))]
    if divergences:
        yield min(divergences, key=lambda finding: finding.step or 0)
    for at, trace in enumerate(evidence.ranks):
        if twin := next((other for other in evidence.ranks[:at] if _same_data(trace, other)), None):
            yield Finding(
                "duplicate-data",
                1,
                f"rank {trace.rank}",
                f"Ranks {twin.rank} and {trace.rank} train on the same samples at every step.\n"
                "Use a DistributedSampler, or give each rank its own part of the global batch.",
            )
            return


def _same_data(a: Trace, b: Trace) -> bool:
    pairs = list(zip(a.steps, b.steps, strict=False))
    if len(pairs) < 2:
        return False
    # An input that never changes, such as positions, says nothing about the samples.
    varies = any(x.data != pairs[0][0].data for x, _ in pairs)
    return all(x.loss == y.loss is not None for x, y in pairs) or (varies and all(x.data == y.data for x, y in pairs))


def _divergence(lead: Trace, other: Trace) -> Finding | None:
    for ours, theirs in zip(lead.records, other.records, strict=False):
        if found := _difference(ours, theirs, f"rank {other.rank}"):
            where, message = found
            return Finding("rank-divergence", max(ours.step, 1), where or f"rank {other.rank}", message)
    return None


def _difference(ours: Step, theirs: Step, rank: str) -> tuple[str | None, str] | None:
    def differing(table: str) -> list[str]:
        a, b = getattr(ours, table), getattr(theirs, table)
        finite = (name for name in a if name in b and math.isfinite(a[name]) and math.isfinite(b[name]))
        return [name for name in finite if not math.isclose(a[name], b[name], rel_tol=1e-6)]

    if ours.skipped != theirs.skipped:
        skips, takes = ("rank 0", rank) if ours.skipped else (rank, "rank 0")
        return None, f"This step is skipped on {skips} and taken on {takes}.\nCheck for overflow after the all-reduce."
    if ours.scale != theirs.scale:
        scales = f"{scale_text(ours.scale or 1)} on rank 0 and {scale_text(theirs.scale or 1)} on {rank}"
        return None, f"The loss scale is {scales}.\nEvery rank must update its scaler alike."
    if [(x.kind, x.limit) for x in ours.clips] != [(x.kind, x.limit) for x in theirs.clips]:
        return None, f"Rank 0 and {rank} do not clip alike.\nClip on every rank."
    causes = {
        "weights": (
            "values",
            "Make master weights only after DDP has broadcast the model, and change weights on all ranks.",
        ),
        "gradients": (
            "gradients",
            "Gradients are not averaged. Call the DDP wrapper, and cast the model before wrapping it.",
        ),
        "updates": ("updates", "The optimizer's settings, state or master weights differ between ranks."),
    }
    for table, (noun, remedy) in causes.items():
        if not ours.skipped and (names := differing(table)):
            sizes = f"{getattr(ours, table)[names[0]]:.7g} against {getattr(theirs, table)[names[0]]:.7g}"
            what = f"{names[0]} has different {noun} on rank 0 and {rank} (norm {sizes})."
            return names[0], f"{what}{more(len(names) - 1, 'tensor')}\n{remedy}"
    if ours.digests.get("weights") != theirs.digests.get("weights"):
        return None, f"Rank 0 and {rank} end with different weights.\n{causes['weights'][1]}"
    return None
