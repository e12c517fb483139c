"""Ranks that hold the same elements agree on them. All agree on scale and skips, and groups see different data."""

from __future__ import annotations

import math
from collections.abc import Iterator

from convcheck.core.findings import Finding, Verdicts, found, more, scale_text
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

_READABLE = "convcheck can judge DDP, FSDP2, tensor parallelism on DTensors, and ZeRO."


def explain_unreadable_layout(ranks: list[Trace], reference: Trace | None = None) -> str | None:
    described = [trace for trace in ranks if trace.models and trace.records]
    why = _by_layers(described) or (reference and _by_hand(described, reference)) if len(described) > 1 else None
    return f"convcheck cannot judge it: {why}.\n{_READABLE}" if why else None


def _by_layers(ranks: list[Trace]) -> str | None:
    first = ranks[0]
    for other in ranks[1:]:
        if apart := sorted(first.models[0].tensors.keys() ^ other.models[0].tensors.keys()):
            return f"only one of ranks {first.rank} and {other.rank} has {apart[0]}, as under pipeline parallelism"
        if (first.records[0].loss is None) != (other.records[0].loss is None) and other.records[0].backwards:
            return f"only one of ranks {first.rank} and {other.rank} has a loss, as under pipeline parallelism"
    return None


def _by_hand(ranks: list[Trace], reference: Trace) -> str | None:
    """A model that is simply smaller has the same values on every rank."""
    theirs = reference.tensors
    for name, tensor in ranks[0].models[0].tensors.items():
        if name not in theirs or tensor.part or math.prod(tensor.shape) >= math.prod(theirs[name][1].shape):
            continue
        if any(trace.models[0].tensors[name].start != tensor.start for trace in ranks):
            shapes = f"of shape {tensor.shape} in place of {theirs[name][1].shape}"
            return f"its ranks hold different pieces of {name}, {shapes}, as plain tensors that do not say which"
    return None


_SAME_NORM = 1e-6
"""Equal tensors may lie otherwise in memory, and then their norms are summed in another order."""
_SAME_AFTER_CLIPPING = 1e-5
"""Clipping adds 1e-6 to the norm that it divides by."""
_SAME_TOTAL = 0.01
"""Ranks that have all summed a whole gradient's norm may have done so in half precision."""
_LEAST_STEPS = 2
"""At a single step, equal losses say little: an untrained model may give the same loss for any samples."""
_OTHER_WEIGHTS = "Make master weights only after DDP has broadcast the model, and change weights on all ranks."
_OTHER_GRADIENTS = "Gradients are not averaged. Call the DDP wrapper, and cast the model before wrapping it."
_OTHER_UPDATES = "The optimizer's settings, state or master weights differ between ranks."
_OF_ONE_MODEL = (
    "These ranks compute one model, and each has a copy of this tensor. Give them the same start, batch and dropout "
    "seed, and sum, clip and decay its gradient alike on all."
)
_WHOLE_NORM = "Clip by the norm over all shards: give clip_grad_norm_ the DTensor parameters, not their local parts."


def check_ranks(evidence: Evidence) -> Verdicts:
    divergences = [*_clipped_alone(evidence.ranks)]
    divergences += filter(None, (_divergence(lead, other) for lead, other in _pairs(evidence.ranks)))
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


def _pairs(ranks: list[Trace]) -> Iterator[tuple[Trace, Trace]]:
    """Each rank after the first, with the first and with the first to hold any of its parts."""
    first_with: dict[tuple[str, str], int] = {}
    for at, trace in enumerate(ranks):
        leads = {0, *(first_with.setdefault(part, at) for part in trace.parts.items())} - {at}
        yield from ((ranks[lead], trace) for lead in sorted(leads))


def _clipped_alone(ranks: list[Trace]) -> Iterator[Finding]:
    """For ranks with different shards: their clipping met different norms, or has left them all with the same."""
    lead = ranks[0]
    other = next((x for x in ranks[1:] if x.parts != lead.parts), None)
    if other is None:
        return
    alike = []
    for ours, theirs in zip(lead.records, other.records, strict=False):
        if ours.skipped or theirs.skipped:
            continue
        for a, b, call in ((x.norm, y.norm, x.call) for x, y in zip(ours.clips, theirs.clips, strict=False)):
            if a is not None and b is not None and math.isfinite(a + b) and not math.isclose(a, b, rel_tol=_SAME_TOTAL):
                seen = (
                    f"Each rank clips by the norm of its own shards: {a:.4g} on rank 0, {b:.4g} on rank {other.rank}."
                )
                finding = found("clipping", ours.step, None, seen, _WHOLE_NORM, expected="one norm on all ranks")
                yield finding.at_call("The call is", call)
                return
        own = math.hypot(*ours.gradients.values())
        if own and ours.gradients != theirs.gradients and _as_clipped(own, math.hypot(*theirs.gradients.values())):
            alike.append((ours.step, own))
    if len(alike) >= _LEAST_STEPS and _as_clipped(alike[0][1], alike[1][1]):
        seen = (
            f"Ranks 0 and {other.rank} hold different shards, yet at {len(alike)} steps the gradients of each have "
            f"the same norm, {alike[0][1]:.4g}: each clips by its own."
        )
        yield found("clipping", alike[0][0], None, seen, _WHOLE_NORM, expected="one norm over all ranks")


def _as_clipped(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME_AFTER_CLIPPING)


def _divergence(lead: Trace, other: Trace) -> Finding | None:
    ours, theirs = lead.parts, other.parts
    apart = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    pair = _Pair(lead, other, apart)
    return next(filter(None, map(pair.difference, lead.records, other.records)), None)


class _Pair:
    def __init__(self, lead: Trace, other: Trace, apart: set[str]) -> None:
        """`apart` are the tensors of which the two have measured different elements."""
        self._lead, self._other = f"rank {lead.rank}", f"rank {other.rank}"
        self._apart, self._apart_in_model = apart, apart & lead.sharded
        self._is_one_model = lead.data_group == other.data_group

    def difference(self, ours: Step, theirs: Step) -> Finding | None:
        lead, rank = self._lead, self._other

        def diverged(seen: str, remedy: str, where: str = rank, expected: str | None = None) -> Finding:
            return found("rank-divergence", ours.step, where, seen, remedy, expected=expected)

        if ours.skipped != theirs.skipped:
            skips, takes = (lead, rank) if ours.skipped else (rank, lead)
            seen = f"This step is skipped on {skips} and taken on {takes}."
            return diverged(seen, "Check for overflow after the all-reduce.")
        if ours.scale != theirs.scale:
            scale = scale_text(ours.scale or 1)
            seen = f"The loss scale is {scale} on {lead} and {scale_text(theirs.scale or 1)} on {rank}."
            return diverged(seen, "Every rank must update its scaler alike.", expected=scale)
        if [(x.kind, x.limit) for x in ours.clips] != [(x.kind, x.limit) for x in theirs.clips]:
            return diverged(f"{lead.capitalize()} and {rank} do not clip alike.", "Clip on every rank.")
        for noun, a, b, apart, remedy in (
            ("values", ours.weights, theirs.weights, self._apart_in_model, _OTHER_WEIGHTS),
            ("gradients", ours.gradients, theirs.gradients, self._apart | ours.addends.keys(), _OTHER_GRADIENTS),
            ("updates", ours.updates, theirs.updates, self._apart, _OTHER_UPDATES),
        ):
            shared = (x for x in a if x in b and x not in apart and math.isfinite(a[x]) and math.isfinite(b[x]))
            if not ours.skipped and (names := [x for x in shared if not math.isclose(a[x], b[x], rel_tol=_SAME_NORM)]):
                norm = f"{a[names[0]]:.7g}"
                seen = f"{names[0]} has different {noun} on {lead} and {rank} (norm {norm} against {b[names[0]]:.7g})."
                advice = _OF_ONE_MODEL if self._is_one_model else remedy
                return diverged(seen + more(len(names) - 1, "tensor"), advice, names[0], norm)
        if not self._apart and ours.digests.get("weights") != theirs.digests.get("weights"):
            return diverged(f"{lead.capitalize()} and {rank} end with different weights.", _OTHER_WEIGHTS)
        return None
