"""The declared precision really ran, and nothing coarser."""

from __future__ import annotations

import sys

from convcheck.core.findings import NotChecked, Verdicts, found, percent
from convcheck.core.formats import FORMATS, PRECISIONS, coarser_than
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.precision import by_step, has_matmuls, may_be_unseen, shares, shown_by, unseen_work, what_ran

LEAST_SHARE = 0.1
"""Programs keep some work in fp32 on purpose. With less than this in the declared precision, it was not tested."""
_USUAL_SHARE = 0.5
"""Autocast puts nearly all of the work in its precision. Attention that torch computes in fp32 can take a third."""
_RNN_IN_FP16 = "Autocast runs cuDNN's RNNs in fp16 whatever its dtype, and there gradients need a loss scale."
_RNN_REMEDY = (
    "Call the RNN outside autocast, with its weights and inputs cast to bf16. Or train in fp16 with a GradScaler, "
    "and declare `precision: fp16`."
)


def check(evidence: Evidence) -> Verdicts:
    declared, unseen, ranks = evidence.precision, unseen_work(evidence), shown_by(evidence)
    blind = evidence.trace.notes.get("kernels_unseen")
    if blind or not ranks or not shares(ranks[0].records):
        yield NotChecked(
            "precision", str(blind or unseen or "no arithmetic was seen"), due=declared != "fp32" or bool(blind)
        )
        return
    overall = shares(ranks[0].records).get(declared, 0)
    # fp8 is meant for some layers only, and the twins round just those.
    is_partial = bool(FORMATS[declared].within)
    least = sys.float_info.min if is_partial else LEAST_SHARE
    if unseen:
        yield NotChecked("precision of some kernels", unseen, due=declared != "fp32" and overall < least)
    must_show = declared != "fp32" and not may_be_unseen(evidence)
    coarser = coarser_than(declared)
    rnn_in_fp16 = declared == "bf16" and any(trace.notes.get("rnn_in_fp16") for trace in ranks)
    for trace in ranks:
        multiplies = has_matmuls(trace.records)
        subject = "the matmuls and convolutions" if multiplies else "it has no matmul, and its other operators"
        for step, records in by_step(trace.records).items():
            ran = shares(records) if has_matmuls(records) == multiplies else {}
            seen = f"{declared} was declared, but {subject} ran as {what_ran(records)}"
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
        seen = f"bf16 was declared, but its work ran as {what_ran(ranks[0].records)}. {_RNN_IN_FP16}"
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
