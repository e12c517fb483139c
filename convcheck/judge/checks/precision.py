"""Checks that the declared precision really ran, and that nothing coarser did.

The observer counts the multiply-adds of matmuls, convolutions and attention by dtype. This file calls them "work".
"""

from __future__ import annotations

import sys
from collections import defaultdict

from convcheck.core.findings import Finding, NotChecked, Verdicts, found, percent, some
from convcheck.core.formats import FORMATS, PRECISIONS, coarser_than, name_of
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import FP32_MODULES, KeptPlaces, Measurement, Opaque, Step
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace

MIN_SHARE = 0.1
"""Programs keep some work in fp32 on purpose. With less than this share, the declared precision was not tested."""
_USUAL_SHARE = 0.5
"""Warn below this share. Autocast covers nearly all work, but attention that torch runs in fp32 can take a third."""
_MIN_OBSERVED_SHARE = 0.5
"""A model does about the same work in any precision, so below this share of the reference's, some was not observed."""
_RNN_IN_FP16 = "Autocast runs cuDNN's RNNs in fp16 even when it is set to bf16, and fp16 gradients need loss scaling."
_RNN_REMEDY = (
    "Call the RNN outside autocast, with its weights and inputs cast to bf16. Or train in fp16 with a GradScaler. "
    "The case must then declare `precision: fp16`."
)


def check_precision(evidence: Evidence) -> Verdicts:
    declared, ranks = evidence.precision, traces_with_work(evidence)
    unobserved, cannot_observe = describe_unobserved_work(evidence), evidence.trace.notes.get("kernels_unseen")
    if cannot_observe or not ranks or not work_shares(ranks[0].records):
        reason = str(cannot_observe or unobserved or "convcheck observed no floating-point operator")
        yield NotChecked("precision", reason, due=declared != "fp32" or bool(cannot_observe))
        return

    share = work_shares(ranks[0].records).get(declared, 0)
    # fp8 is meant for some layers only, so any share of it counts.
    is_partial_format = bool(FORMATS[declared].within)
    min_share = sys.float_info.min if is_partial_format else MIN_SHARE
    if unobserved:
        yield NotChecked("precision of some kernels", unobserved, due=declared != "fp32" and share < min_share)

    is_kept_out = declared in replaced_formats(evidence.trace)  # any share of the work may be kept in fp32
    must_show = declared != "fp32" and not is_kept_out and not _may_be_unobserved(evidence)
    rnn_in_fp16 = declared == "bf16" and any(trace.notes.get("rnn_in_fp16") for trace in ranks)
    if finding := _find_wrong_step(ranks, declared, min_share if must_show else 0, rnn_in_fp16):
        yield finding
    elif rnn_in_fp16:
        seen = f"The case declares bf16, but it ran as {describe_work(ranks[0].records)}. {_RNN_IN_FP16}"
        yield found("precision-not-applied", None, None, seen, _RNN_REMEDY, severity="warning")
    elif is_kept_out and share < min_share:
        seen = f"With the places that are kept in fp32, the case ran as {describe_work(ranks[0].records)}."
        remedy = f"So it says little about {declared}. Keep less in fp32, or train in fp32."
        yield found("precision-not-applied", None, None, seen, remedy, severity="warning")
    elif must_show and not is_partial_format and share < _USUAL_SHARE:
        seen = f"Only {percent(share)} of the arithmetic ran in {declared}, so the rest was not tested in {declared}."
        remedy = "Look for code that runs outside autocast, or in operators that it does not cast (grouped matmuls)."
        yield found("precision-not-applied", None, None, seen, remedy, severity="warning")


def _find_wrong_step(ranks: list[Trace], declared: str, min_share: float, rnn_in_fp16: bool) -> Finding | None:
    """Report the first step with too little work in the declared precision, or with any work in a coarser one."""
    for trace in ranks:
        multiplies = has_matmuls(trace.records)
        subject = "its matmuls and convolutions" if multiplies else "its operators (it has no matmul)"
        rank = f" on rank {trace.rank}" if trace.world > 1 else ""
        judged = [x for x in trace.records if x.step >= trace.first_step_in_format]
        for step, records in _group_by_step(judged).items():
            shares = work_shares(records) if has_matmuls(records) == multiplies else {}
            seen = f"The case declares {declared}, but {subject} ran as {describe_work(records)}{rank}."
            if shares and shares.get(declared, 0) < min_share:
                remedy = _advise_on_missing_precision(declared, multiplies)
                if rnn_in_fp16:
                    seen, remedy = f"{seen} {_RNN_IN_FP16}", _RNN_REMEDY
                return found("precision-not-applied", step, None, seen, remedy, expected=declared)
            if coarser := next((name for name in coarser_than(declared) if name in shares), None):
                declare = f" If it is deliberate, declare `precision: {coarser}`." if coarser in PRECISIONS else ""
                remedy = f"Find the code that computes in {coarser} and switch it to {declared}.{declare}"
                return found("kernel-mismatch", step, None, seen, remedy, expected=declared)
    return None


def _advise_on_missing_precision(declared: str, multiplies: bool) -> str:
    if not multiplies:
        return "Autocast and TF32 affect little besides matmuls. Cast the model itself. Or declare `precision: fp32`."
    if declared == "fp8":
        return "Check that the fp8 conversion matches some layers, and runs before the model is wrapped or copied."
    if declared == "tf32":
        return "Look for what switches TF32 off: the program's `torch.backends` flags, or NVIDIA_TF32_OVERRIDE=0."
    return (
        "Check that the forward pass runs under torch.autocast, with the `device_type` that the model is on. With "
        "another device type, autocast does nothing."
    )


def explain_idle_autocast(trace: Trace, forced: str, error: str | None = None) -> str:
    """Explain why the autocast that convcheck put around the model reached too little work to judge the format.

    `error` is how the program ended when that autocast also covered the loss, if it did not finish.
    """
    shares, dtype = work_shares(trace.records), f"torch.{FORMATS[forced].dtype}"
    seen = (
        f"Autocast around the model changes {'almost ' * (forced in shares)}nothing, so convcheck cannot judge "
        f"{forced} for this program. It still ran as {describe_observed_work(trace)}."
    )
    if error:
        return (
            f"{seen}\nconvcheck also tried autocast from the model's call up to `backward()`, and that run did not "
            f"finish. Keep the program in fp32 unless you can fix this. {error}"
        )
    if next(iter(shares), None) == name_of("float64"):
        reason = "Autocast leaves float64 tensors alone."
        edit = "make the model and its data float32"
    elif shares and not has_matmuls(trace.records):
        return (
            f"{seen}\nconvcheck saw no matmul or convolution in training, and autocast casts little else. If the "
            f"program uses a solver or a factorisation, such as Cholesky, keep it in fp32: those have no {forced} "
            f"kernels. Otherwise cast the model and its data with `.to({dtype})`, and check the edited program."
        )
    else:
        reason = (
            "Its matmuls run where that autocast does not reach. That can be before any module is called, in a "
            "compiled function, or in a block that switches autocast off."
        )
        device = trace.environment.get("device", "cuda")
        edit = f'put the lines that compute the loss under `with torch.autocast("{device}", dtype={dtype}):`'
        if FORMATS[forced].needs_scale:
            return f"{seen}\n{reason} To test {forced}, {edit}. {_advise_scaler(trace, device)} Then check it again."
    return f"{seen}\n{reason} To test {forced}, {edit}, and check the edited program."


def _advise_scaler(trace: Trace, device: str) -> str:
    if trace.has_manual_updates:  # nothing would lower the default scale after an overflow
        settings, finish = ", init_scale=1024.0", "and then `p.grad /= scaler.get_scale()` for each weight `p`"
    else:
        settings, finish = "", "`scaler.step(optimizer)` and `scaler.update()`"
    return (
        f'Create `scaler = torch.amp.GradScaler("{device}"{settings})` once, and in each step run '
        f"`scaler.scale(loss).backward()`, {finish}."
    )


def has_matmuls(records: list[Step]) -> bool:
    return any(record.compute for record in records)


def work_shares(records: list[Step]) -> dict[str, float]:
    """Return each precision's share of the work, the largest first.

    For a program with no matmul, the shares are of the tensor elements that it computed.
    """
    totals: defaultdict[str, float] = defaultdict(float)
    multiplies = has_matmuls(records)
    for record in records:
        for dtype, work in (record.compute if multiplies else record.elements).items():
            totals[name_of(dtype)] += work
    whole = sum(totals.values())
    return {name: work / whole for name, work in sorted(totals.items(), key=lambda item: -item[1]) if work}


def describe_work(records: list[Step]) -> str:
    """Return a text such as "98% bf16, 2% fp32"."""
    return ", ".join(f"{percent(share)} {name}" for name, share in work_shares(records).items())


def describe_observed_work(trace: Trace) -> str:
    """Like `describe_work`, but also names the custom kernels whose work could not be counted."""
    observed = describe_work(trace.records) or "nothing that convcheck could observe"
    kernels = _describe_opaque_kernels(trace.probed(Opaque))
    return f"{observed}, and {kernels}" if kernels else observed


def describe_unobserved_work(evidence: Evidence) -> str | None:
    """Return the reason to believe that some matmuls ran outside torch's kernels, if there is one."""
    if kernels := _describe_opaque_kernels(evidence.probed(Opaque)):
        return kernels
    if (share := _observed_share(evidence)) < _MIN_OBSERVED_SHARE:
        return f"only {percent(share)} of the reference's multiply-adds ran in kernels that convcheck can observe"
    return None


def infer_precision(ranks: list[Trace]) -> str:
    """Return the precision that a case with this run should declare."""
    used = _precisions_used(merged(ranks)) | replaced_formats(ranks[0])
    return next((name for name in reversed(PRECISIONS) if name in used), "fp32")


def is_really_fp32(ranks: list[Trace]) -> bool:
    """Whether no precision coarser than fp32 was observed."""
    return not _precisions_used(merged(ranks)) & set(coarser_than("fp32"))


def replaced_formats(trace: Trace) -> set[str]:
    """Return the formats in which the places of `keep_fp32:` would have run."""
    return {name_of(dtype) for x in trace.probed(KeptPlaces) for dtype in x.replaced}


def explain_unkept_places(ranks: list[Trace], is_complete: bool) -> str | None:
    """Say which places of `keep_fp32:` the run did not keep. A part of a run need not reach them all."""
    has_finished = is_complete and not any(x.stop == "lost" for x in ranks)
    latest = [next(reversed(x.probed(KeptPlaces)), KeptPlaces()) for x in ranks]
    messages = _list_common_messages([x.not_kept for x in latest])
    if has_finished and not messages:
        messages = _list_common_messages([x.not_reached for x in latest])
    return f"{' '.join(messages)}\nCorrect that place in `keep_fp32:`, or remove it." if messages else None


def _list_common_messages(by_rank: list[dict[str, str]]) -> list[str]:
    """Keep the places that every rank complains of, since a pipeline's stage or an expert may be on one rank only."""
    return [message for x in by_rank[:1] for place, message in x.items() if all(place in y for y in by_rank)]


def list_fp32_modules(evidence: Evidence) -> list[str]:
    """Return the modules and lines in which neither a half-precision case nor its reference rounds. Twins must not."""
    if not FORMATS[evidence.precision].is_half or evidence.reference_precision != "fp32":
        return []
    return [name for x in evidence.ranks[0].probed(Measurement) if x.probe == FP32_MODULES for name in x.values]


def traces_with_work(evidence: Evidence) -> list[Trace]:
    """Return the ranks of the run that shows best which precisions ran. Usually that is the case's own run.

    A compiled graph with no matmul records no work, so its eager rerun is used. Emulated fp8 looks like the dtype that
    it is widened to, except to the shadow step, which a compiled program has only in that rerun.
    """
    shares = work_shares(evidence.trace.records)
    if "fp8" not in shares:
        for rerun in evidence.reruns:
            if rerun.purpose is Purpose.PROBES and rerun.ranks and "fp8" in work_shares(rerun.ranks[0].records):
                return rerun.ranks
    return evidence.ranks if shares else evidence.probe_reruns[: len(evidence.ranks)]


def _precisions_used(trace: Trace) -> set[str]:
    """Return the precisions that ran. For a custom kernel, use the dtypes of its tensors, as nothing else is known."""
    return work_shares(trace.records).keys() | {name_of(dtype) for x in trace.probed(Opaque) for dtype in x.dtypes}


def _describe_opaque_kernels(kernels: list[Opaque]) -> str | None:
    named = {x.name: f"{x.name} on {' and '.join(map(name_of, x.dtypes))} tensors" for x in kernels}
    return f"convcheck cannot see inside {some(list(named.values()), 3)}" if named else None


def _may_be_unobserved(evidence: Evidence) -> bool:
    """Whether the declared precision may have run in kernels that convcheck cannot observe."""
    if _observed_share(evidence) < _MIN_OBSERVED_SHARE:
        return True
    return any(x.reshapes or evidence.precision in map(name_of, x.dtypes) for x in evidence.probed(Opaque))


def _observed_share(evidence: Evidence) -> float:
    """Return the case's work as a share of the reference's, at the step where that share is lowest."""
    if evidence.baseline is None or evidence.intended & {"parameters", "data"}:
        return 1.0
    ranks = [_work_by_step(trace) for trace in evidence.ranks]
    shares = [
        sum(rank.get(step, 0) for rank in ranks) / (work * evidence.reference.world)
        for step, work in _work_by_step(evidence.reference).items()
        if work and step in ranks[0]
    ]
    return min(shares[1:] or shares, default=1.0)  # the reference's first step may include the work of its set-up


def _work_by_step(trace: Trace) -> dict[int, float]:
    by_step = _group_by_step(trace.records)
    return {step: sum(sum(x.compute.values()) for x in records) for step, records in by_step.items()}


def _group_by_step(records: list[Step]) -> dict[int, list[Step]]:
    grouped: dict[int, list[Step]] = {}
    for record in records:
        grouped.setdefault(record.step, []).append(record)
    return grouped
