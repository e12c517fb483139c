"""Checks the ranks of a distributed run against each other.

Ranks must agree on the loss scale, on skipped steps, and on every tensor or shard that they both hold. Data-parallel
groups must train on different samples.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from convcheck.core.findings import Finding, Verdicts, found, more, scale_text
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace

_NORM_TOLERANCE = 1e-6
"""Equal tensors may have different memory layouts, and then their norms are summed in a different order."""
_CLIPPED_NORM_TOLERANCE = 1e-5
"""clip_grad_norm_ adds 1e-6 to the norm that it divides by."""
_TOTAL_NORM_TOLERANCE = 0.01
"""Ranks may have reduced the total gradient norm in half precision."""
_LEAST_STEPS = 2
"""Equal values at a single step prove little: an untrained model may give the same loss for any samples."""

_WEIGHTS_REMEDY = "Create master weights only after DDP has broadcast the model, and change weights on all ranks alike."
_GRADIENTS_REMEDY = (
    "The gradients are not being all-reduced. Call the DDP wrapper and not the module inside it, and cast the model "
    "before wrapping it."
)
_UPDATES_REMEDY = "Check that the optimizer's settings, state and master weights are the same on every rank."
_MODEL_PARALLEL_REMEDY = (
    "These ranks compute one model together, and each holds a copy of this tensor. Give them the same initial weights, "
    "batch and dropout seed, and reduce, clip and decay its gradient in the same way on each."
)


def check_ranks(evidence: Evidence) -> Verdicts:
    faults = [_find_per_shard_clipping(evidence.ranks)]
    faults += [_find_rank_divergence(lead, other) for lead, other in _pair_ranks(evidence.ranks)]
    if earliest := min(filter(None, faults), key=lambda finding: finding.step or 0, default=None):
        yield earliest
    for index, trace in enumerate(evidence.ranks):
        in_other_groups = (other for other in evidence.ranks[:index] if other.data_group != trace.data_group)
        if duplicate := next((other for other in in_other_groups if _have_same_data(trace, other)), None):
            seen = f"Ranks {duplicate.rank} and {trace.rank} train on the same samples at every step."
            remedy = "Use a DistributedSampler, or give each rank its own part of the global batch."
            yield found("duplicate-data", trace.steps[0].step, f"rank {trace.rank}", seen, remedy)
            return


def _have_same_data(a: Trace, b: Trace) -> bool:
    pairs = list(zip(a.steps, b.steps, strict=False))
    if len(pairs) < _LEAST_STEPS:
        return False
    # A value that never changes, such as position ids or the loss of equal logits, says nothing about the samples.
    losses, inputs = [(x.loss, y.loss) for x, y in pairs], [(x.data, y.data) for x, y in pairs]
    return any(all(x == y for x, y in values) and any(x != values[0] for x in values) for values in (losses, inputs))


def _pair_ranks(ranks: list[Trace]) -> Iterator[tuple[Trace, Trace]]:
    """Pair each rank with rank 0, and with the first rank that holds each of its shards."""
    first_holder: dict[tuple[str, str], int] = {}
    for index, trace in enumerate(ranks):
        leads = {0, *(first_holder.setdefault(shard, index) for shard in trace.parts.items())} - {index}
        yield from ((ranks[lead], trace) for lead in sorted(leads))


def _find_per_shard_clipping(ranks: list[Trace]) -> Finding | None:
    """Detect ranks that each clip by the norm of their own shards.

    Either their clipping calls compute different norms, or their different shards have the same norm at several steps.
    """
    lead = ranks[0]
    other = next((x for x in ranks[1:] if x.parts != lead.parts), None)
    if other is None:
        return None
    remedy = "Clip by the norm over all shards: pass the DTensor parameters to clip_grad_norm_, not their local shards."
    equal_norms = []
    for a, b in zip(lead.records, other.records, strict=False):
        if a.skipped or b.skipped:
            continue
        for x, y in zip(a.clips, b.clips, strict=False):
            if x.norm is None or y.norm is None or not math.isfinite(x.norm + y.norm):
                continue
            if not math.isclose(x.norm, y.norm, rel_tol=_TOTAL_NORM_TOLERANCE):
                norms = f"{x.norm:.4g} on rank 0 and {y.norm:.4g} on rank {other.rank}"
                seen = f"Each rank clips by the norm of its own shards, which is {norms}."
                finding = found("clipping", a.step, None, seen, remedy, expected="one norm over all ranks")
                return finding.at_call("The clipping call is", x.call)
        norm, other_norm = math.hypot(*a.gradients.values()), math.hypot(*b.gradients.values())
        if norm and a.gradients != b.gradients and math.isclose(norm, other_norm, rel_tol=_CLIPPED_NORM_TOLERANCE):
            equal_norms.append((a.step, norm))
    if len(equal_norms) < _LEAST_STEPS:
        return None
    (step, norm), (_, next_norm) = equal_norms[:2]
    if not math.isclose(norm, next_norm, rel_tol=_CLIPPED_NORM_TOLERANCE):
        return None
    seen = (
        f"Each rank clips by the norm of its own shards: ranks 0 and {other.rank} hold different shards, yet at "
        f"{len(equal_norms)} steps their gradients have the same norm, {norm:.4g}."
    )
    return found("clipping", step, None, seen, remedy, expected="one norm over all ranks")


def _find_rank_divergence(lead: Trace, other: Trace) -> Finding | None:
    pair = _RankPair(lead, other)
    return next(filter(None, map(pair.compare_step, lead.records, other.records)), None)


class _RankPair:
    def __init__(self, lead: Trace, other: Trace) -> None:
        self._lead, self._other = f"rank {lead.rank}", f"rank {other.rank}"
        self._is_model_parallel = lead.data_group == other.data_group
        a, b = lead.parts, other.parts
        # The two ranks hold different shards of these tensors, so their norms cannot be compared.
        self._split = {name for name in a | b if a.get(name) != b.get(name)}
        # Under ZeRO only the optimizer is sharded, so the weights can still be compared.
        self._split_weights = self._split & lead.sharded

    def compare_step(self, a: Step, b: Step) -> Finding | None:
        lead, other = self._lead, self._other

        def diverged(seen: str, remedy: str, where: str = other, expected: str | None = None) -> Finding:
            return found("rank-divergence", a.step, where, seen, remedy, expected=expected)

        if a.skipped != b.skipped:
            skips, applies = (lead, other) if a.skipped else (other, lead)
            seen = f"This step is skipped on {skips}, but applied on {applies}."
            return diverged(seen, "Check the gradients for overflow after the all-reduce, so that all ranks agree.")
        if a.scale != b.scale:
            scale = scale_text(a.scale or 1)
            seen = f"The loss scale is {scale} on {lead}, but {scale_text(b.scale or 1)} on {other}."
            return diverged(seen, "Update the loss scaler in the same way on every rank.", expected=scale)
        if [(x.kind, x.limit) for x in a.clips] != [(x.kind, x.limit) for x in b.clips]:
            seen = f"Gradients are clipped differently on {lead} and {other}."
            return diverged(seen, "Clip on every rank, with the same limit.")
        for noun, norms, other_norms, left_out, remedy in (
            ("values", a.weights, b.weights, self._split_weights, _WEIGHTS_REMEDY),
            ("gradients", a.gradients, b.gradients, self._split | a.addends.keys(), _GRADIENTS_REMEDY),
            ("updates", a.updates, b.updates, self._split, _UPDATES_REMEDY),
        ):
            if not a.skipped and (names := _find_unequal_norms(norms, other_norms, left_out)):
                name, norm = names[0], f"{norms[names[0]]:.7g}"
                seen = (
                    f"{name} has different {noun} on {lead} (norm {norm}) and {other} (norm {other_norms[name]:.7g})."
                )
                remedy = _MODEL_PARALLEL_REMEDY if self._is_model_parallel else remedy
                return diverged(seen + more(len(names) - 1, "tensor"), remedy, name, norm)
        if not self._split and a.digests.get("weights") != b.digests.get("weights"):
            return diverged(f"The final weights differ between {lead} and {other}.", _WEIGHTS_REMEDY)
        return None


def _find_unequal_norms(a: dict[str, float], b: dict[str, float], left_out: set[str]) -> list[str]:
    comparable = (x for x in a if x in b and x not in left_out and math.isfinite(a[x]) and math.isfinite(b[x]))
    return [name for name in comparable if not math.isclose(a[name], b[name], rel_tol=_NORM_TOLERANCE)]


def explain_unreadable_layout(ranks: list[Trace], reference: Trace | None = None) -> str | None:
    """Return an error message if the model is split over ranks in a way that convcheck cannot reassemble."""
    ranks = [trace for trace in ranks if trace.models and trace.records]
    if len(ranks) < 2:
        return None
    reason = _detect_pipeline(ranks) or (reference and _detect_manual_sharding(ranks, reference))
    supported = "convcheck can judge DDP, FSDP2, tensor parallelism on DTensors, and ZeRO."
    return f"convcheck cannot judge it: {reason}.\n{supported}" if reason else None


def _detect_pipeline(ranks: list[Trace]) -> str | None:
    first = ranks[0]
    for other in ranks[1:]:
        if unshared := sorted(first.models[0].tensors.keys() ^ other.models[0].tensors.keys()):
            return f"only one of ranks {first.rank} and {other.rank} has {unshared[0]}, as under pipeline parallelism"
        if (first.records[0].loss is None) != (other.records[0].loss is None) and other.records[0].backwards:
            return f"only one of ranks {first.rank} and {other.rank} has a loss, as under pipeline parallelism"
    return None


def _detect_manual_sharding(ranks: list[Trace], reference: Trace) -> str | None:
    expected = reference.tensors
    for name, tensor in ranks[0].models[0].tensors.items():
        if name not in expected or tensor.part or math.prod(tensor.shape) >= math.prod(expected[name][1].shape):
            continue
        # A model that is simply smaller than the reference has the same values on every rank.
        if any(trace.models[0].tensors[name].start != tensor.start for trace in ranks):
            return (
                f"its ranks hold different pieces of {name} (shape {tensor.shape} of {expected[name][1].shape}) as "
                "plain tensors, which do not record where each piece belongs"
            )
    return None
