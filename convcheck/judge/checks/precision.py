"""Checks that the declared precision really ran, and that nothing coarser did."""

from __future__ import annotations

import sys

from convcheck.core.findings import NotChecked, Verdicts, found, percent, some
from convcheck.core.formats import FORMATS, PRECISIONS, coarser_than, name_of
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import Opaque, Step
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace

MIN_SHARE = 0.1
"""Programs keep some work in fp32 on purpose. With less than this in the declared precision, it was not tested."""
_USUAL_SHARE = 0.5
"""Autocast puts nearly all of the work in its precision. Attention that torch computes in fp32 can take a third."""
_RNN_IN_FP16 = "Autocast runs cuDNN's RNNs in fp16 whatever its dtype, and there gradients need a loss scale."
_RNN_REMEDY = (
    "Call the RNN outside autocast, with its weights and inputs cast to bf16. Or train in fp16 with a GradScaler, "
    "and declare `precision: fp16`."
)


_LEAST_SEEN = 0.5
"""The same model takes about the same work in any precision. With less of the reference's, some was unseen."""


def check_precision(evidence: Evidence) -> Verdicts:
    declared, unseen, ranks = evidence.precision, describe_unobserved_work(evidence), traces_with_work(evidence)
    blind = evidence.trace.notes.get("kernels_unseen")
    if blind or not ranks or not work_shares(ranks[0].records):
        yield NotChecked(
            "precision", str(blind or unseen or "no arithmetic was seen"), due=declared != "fp32" or bool(blind)
        )
        return
    overall = work_shares(ranks[0].records).get(declared, 0)
    # fp8 is meant for some layers only, and the twins round just those.
    is_partial = bool(FORMATS[declared].within)
    least = sys.float_info.min if is_partial else MIN_SHARE
    if unseen:
        yield NotChecked("precision of some kernels", unseen, due=declared != "fp32" and overall < least)
    must_show = declared != "fp32" and not _may_be_unobserved(evidence)
    coarser = coarser_than(declared)
    rnn_in_fp16 = declared == "bf16" and any(trace.notes.get("rnn_in_fp16") for trace in ranks)
    for trace in ranks:
        multiplies = has_matmuls(trace.records)
        subject = "the matmuls and convolutions" if multiplies else "it has no matmul, and its other operators"
        for step, records in _group_by_step(trace.records).items():
            ran = work_shares(records) if has_matmuls(records) == multiplies else {}
            seen = f"{declared} was declared, but {subject} ran as {describe_work(records)}"
            seen += f" on rank {trace.rank}." if trace.world > 1 else "."
            if ran and must_show and ran.get(declared, 0) < least:
                remedy = _remedy(declared, multiplies)
                if rnn_in_fp16:
                    seen, remedy = f"{seen} {_RNN_IN_FP16}", _RNN_REMEDY
                yield found("precision-not-applied", step, None, seen, remedy, expected=declared)
                return
            if coarse := next((name for name in coarser if name in ran), None):
                declare = f", or declare `precision: {coarse}`" if coarse in PRECISIONS else ""
                yield found("kernel-mismatch", step, None, seen, f"Switch {coarse} off{declare}.", expected=declared)
                return
    if rnn_in_fp16:
        seen = f"bf16 was declared, but its work ran as {describe_work(ranks[0].records)}. {_RNN_IN_FP16}"
        yield found("precision-not-applied", None, None, seen, _RNN_REMEDY, severity="warning")
    elif must_show and not is_partial and overall < _USUAL_SHARE:
        seen = f"Only {percent(overall)} of its work ran in {declared}, so the rest was not tested in it."
        remedy = "Look for parts that run outside autocast, or in operators that it leaves alone, such as grouped ones."
        yield found("precision-not-applied", None, None, seen, remedy, severity="warning")


def _remedy(declared: str, multiplies: bool) -> str:
    if not multiplies:
        return "Autocast and TF32 change little but matmuls. Cast the model, or declare `precision: fp32`."
    if declared == "fp8":
        return "Check that the conversion to fp8 found its layers, and came before the model was wrapped or copied."
    if declared == "tf32":
        return "Look for what switches TF32 off: the program's own flags, or NVIDIA_TF32_OVERRIDE=0."
    return "Autocast and GradScaler only warn when they switch themselves off: check their device type."


def has_matmuls(records: list[Step]) -> bool:
    return any(record.compute for record in records)


def work_shares(records: list[Step]) -> dict[str, float]:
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


def describe_work(records: list[Step]) -> str:
    return ", ".join(f"{percent(share)} {name}" for name, share in work_shares(records).items())


def infer_precision(ranks: list[Trace]) -> str:
    """The precision that a case with this run would declare."""
    used = _used(merged(ranks))
    return next((name for name in reversed(PRECISIONS) if name in used), "fp32")


def is_really_fp32(ranks: list[Trace]) -> bool:
    """Whether nothing coarser was seen to run."""
    return not _used(merged(ranks)) & set(coarser_than("fp32"))


def _used(trace: Trace) -> set[str]:
    """Of a kernel that cannot be seen into, only its tensors tell."""
    return work_shares(trace.records).keys() | {name_of(dtype) for x in trace.probed(Opaque) for dtype in x.dtypes}


def describe_observed_work(trace: Trace) -> str:
    """`what_ran`, with the kernels that it leaves out."""
    ran, unseen = describe_work(trace.records) or "nothing that could be seen", _unseen_kernels(trace.probed(Opaque))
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
    ours, theirs = (
        [_group_by_step(trace.records) for trace in evidence.ranks],
        _group_by_step(evidence.reference.records),
    )
    expected = {step: _work(records) * evidence.reference.world for step, records in theirs.items() if step in ours[0]}
    return min((sum(_work(x.get(step, [])) for x in ours) / work for step, work in expected.items() if work), default=1)


def _group_by_step(records: list[Step]) -> dict[int, list[Step]]:
    grouped: dict[int, list[Step]] = {}
    for record in records:
        grouped.setdefault(record.step, []).append(record)
    return grouped


def describe_unobserved_work(evidence: Evidence) -> str | None:
    """What shows that matmuls ran outside torch's kernels, if anything does."""
    if kernels := _unseen_kernels(evidence.probed(Opaque)):
        return kernels
    if (share := _seen_share(evidence)) < _LEAST_SEEN:
        return f"torch's kernels did only {percent(share)} of the reference's multiply-adds"
    return None


def _may_be_unobserved(evidence: Evidence) -> bool:
    """Whether the declared precision may have run where it could not be seen."""
    kernels = evidence.probed(Opaque)
    return _seen_share(evidence) < _LEAST_SEEN or any(
        x.reshapes or evidence.precision in map(name_of, x.dtypes) for x in kernels
    )


def traces_with_work(evidence: Evidence) -> list[Trace]:
    """The runs that show what ran. A compiled graph with no matmul shows nothing, and its eager rerun does.

    So does emulated fp8, which only the shadow step's rerun can tell from the dtype that it is widened to.
    """
    for rerun in evidence.reruns if "fp8" not in work_shares(evidence.trace.records) else ():
        if rerun.purpose is Purpose.PROBES and rerun.ranks and "fp8" in work_shares(rerun.ranks[0].records):
            return rerun.ranks
    return evidence.ranks if work_shares(evidence.trace.records) else evidence.probe_reruns[: len(evidence.ranks)]
