"""The precisions that a run was seen to compute in, and the work that could not be seen."""

from __future__ import annotations

from convcheck.core.findings import percent, some
from convcheck.core.formats import PRECISIONS, coarser_than, name_of
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import Opaque, Step
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace

_LEAST_SEEN = 0.5
"""The same model takes about the same work in any precision. With less of the reference's, some was unseen."""


def has_matmuls(records: list[Step]) -> bool:
    return any(record.compute for record in records)


def shares(records: list[Step]) -> dict[str, float]:
    """Of the multiply-adds in matmuls, convolutions and attention, by precision; the largest first.

    For a program that has none, of the elements of the tensors that it computed.
    """
    totals: dict[str, float] = {}
    multiplies = has_matmuls(records)
    for record in records:
        for dtype, work in (record.compute if multiplies else record.elements).items():
            totals[name_of(dtype)] = totals.get(name_of(dtype), 0.0) + work
    whole = sum(totals.values())
    return {name: work / whole for name, work in sorted(totals.items(), key=lambda item: -item[1]) if work}


def what_ran(records: list[Step]) -> str:
    return ", ".join(f"{percent(share)} {name}" for name, share in shares(records).items())


def declarable(ranks: list[Trace]) -> str:
    """The precision that a case with this run would declare."""
    used = _used(merged(ranks))
    return next((name for name in reversed(PRECISIONS) if name in used), "fp32")


def is_really_fp32(ranks: list[Trace]) -> bool:
    """Whether nothing coarser was seen to run."""
    return not _used(merged(ranks)) & set(coarser_than("fp32"))


def _used(trace: Trace) -> set[str]:
    """Of a kernel that cannot be seen into, only its tensors tell."""
    return shares(trace.records).keys() | {name_of(dtype) for x in trace.probed(Opaque) for dtype in x.dtypes}


def what_was_seen(trace: Trace) -> str:
    """`what_ran`, with the kernels that it leaves out."""
    ran, unseen = what_ran(trace.records) or "nothing that could be seen", _unseen_kernels(trace.probed(Opaque))
    return f"{ran}, and {unseen}" if unseen else ran


def _unseen_kernels(kernels: list[Opaque]) -> str | None:
    named = {x.name: f"{x.name} on {' and '.join(map(name_of, x.dtypes))} tensors" for x in kernels}
    return f"convcheck cannot see inside {some(list(named.values()), 3)}" if named else None


def _work(records: list[Step]) -> float:
    return sum(work for record in records for work in record.compute.values())


def _seen_share(evidence: Evidence) -> float:
    """At the step where least was seen, as a share of the reference's multiply-adds."""
    if evidence.intended & {"parameters", "data"}:
        return 1.0
    ours, theirs = [by_step(trace.records) for trace in evidence.ranks], by_step(evidence.reference.records)
    expected = {step: _work(records) * evidence.reference.world for step, records in theirs.items() if step in ours[0]}
    return min((sum(_work(x.get(step, [])) for x in ours) / work for step, work in expected.items() if work), default=1)


def by_step(records: list[Step]) -> dict[int, list[Step]]:
    grouped: dict[int, list[Step]] = {}
    for record in records:
        grouped.setdefault(record.step, []).append(record)
    return grouped


def unseen_work(evidence: Evidence) -> str | None:
    """What shows that matmuls ran outside torch's kernels, if anything does."""
    if kernels := _unseen_kernels(evidence.probed(Opaque)):
        return kernels
    if (share := _seen_share(evidence)) < _LEAST_SEEN:
        return f"torch's kernels did only {percent(share)} of the reference's multiply-adds"
    return None


def may_be_unseen(evidence: Evidence) -> bool:
    """Whether the declared precision may have run where it could not be seen."""
    kernels = evidence.probed(Opaque)
    return _seen_share(evidence) < _LEAST_SEEN or any(
        x.reshapes or evidence.precision in map(name_of, x.dtypes) for x in kernels
    )


def shown_by(evidence: Evidence) -> list[Trace]:
    """The runs that show what ran. A compiled graph with no matmul shows nothing, and its eager rerun does.

    So does emulated fp8, which only the shadow step's rerun can tell from the dtype that it is widened to.
    """
    for rerun in evidence.reruns if "fp8" not in shares(evidence.trace.records) else ():
        if rerun.purpose is Purpose.PROBES and rerun.ranks and "fp8" in shares(rerun.ranks[0].records):
            return rerun.ranks
    return evidence.ranks if shares(evidence.trace.records) else evidence.probe_reruns[: len(evidence.ranks)]
