"""The declared precision really ran, and nothing coarser."""

from __future__ import annotations

import re

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Verdicts, percent, some
from convcheck.trace.events import Modules, Opaque, Step
from convcheck.trace.reader import Trace

NAMES = {"float32": "fp32", "tf32": "tf32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
_FINEST_FIRST = ("fp32", "tf32", "fp16", "bf16", "fp8", "fp4")
# Programs keep some work in fp32 on purpose. With less than this in the declared precision, it was not tested.
_LEAST_SHARE = 0.1
# Autocast puts nearly all of the work in its precision. Attention that torch computes in fp32 can take a third.
_USUAL_SHARE = 0.5
# The same model takes about the same work in any precision. With less than this of the reference's, some was unseen.
_LEAST_SEEN = 0.5


def _name(dtype: str) -> str:
    return NAMES.get(dtype) or re.sub(r"^float(\d)_.*", r"fp\1", dtype)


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
            totals[_name(dtype)] = totals.get(_name(dtype), 0.0) + work
    whole = sum(totals.values())
    return {name: work / whole for name, work in sorted(totals.items(), key=lambda item: -item[1]) if work}


def what_ran(records: list[Step]) -> str:
    return ", ".join(f"{percent(share)} {name}" for name, share in shares(records).items())


def declarable(records: list[Step]) -> str:
    """The precision that a case with these records would declare."""
    ran = shares(records)
    return next((name for name in ("bf16", "fp16", "tf32") if name in ran), "fp32")


def _work(records: list[Step]) -> float:
    return sum(work for record in records for work in record.compute.values())


def _seen_share(evidence: Evidence) -> float:
    """At the step where least was seen, as a share of the reference's multiply-adds."""
    if evidence.intended & {"parameters", "data"}:
        return 1.0
    ours, theirs = [_by_step(trace.records) for trace in evidence.ranks], _by_step(evidence.reference.records)
    expected = {step: _work(records) * evidence.reference.world for step, records in theirs.items() if step in ours[0]}
    return min((sum(_work(x.get(step, [])) for x in ours) / work for step, work in expected.items() if work), default=1)


def _by_step(records: list[Step]) -> dict[int, list[Step]]:
    by_step: dict[int, list[Step]] = {}
    for record in records:
        by_step.setdefault(record.step, []).append(record)
    return by_step


def unseen_work(evidence: Evidence) -> str | None:
    """What shows that matmuls ran outside torch's kernels, if anything does."""
    if kernels := {x.name: x for x in evidence.probed(Opaque)}:
        named = [f"{x.name} on {' and '.join(map(_name, x.dtypes))} tensors" for x in kernels.values()]
        return f"convcheck cannot see inside {some(named, 3)}"
    if (share := _seen_share(evidence)) < _LEAST_SEEN:
        return f"torch's kernels did only {percent(share)} of the reference's multiply-adds"
    return None


def _may_be_unseen(evidence: Evidence) -> bool:
    """Whether the declared precision may have run where it could not be seen."""
    kernels = evidence.probed(Opaque)
    return _seen_share(evidence) < _LEAST_SEEN or any(
        x.reshapes or evidence.precision in map(_name, x.dtypes) for x in kernels
    )


def shown_by(evidence: Evidence) -> list[Trace]:
    """The runs that show what ran. A compiled graph with no matmul shows nothing, and its eager rerun does."""
    return evidence.ranks if shares(evidence.trace.records) else evidence.probe_reruns[: len(evidence.ranks)]


def check(evidence: Evidence) -> Verdicts:
    declared, unseen, ranks = evidence.precision, unseen_work(evidence), shown_by(evidence)
    blind = evidence.trace.notes.get("kernels_unseen")
    if blind or not ranks or not shares(ranks[0].records):
        yield NotChecked(
            "precision", str(blind or unseen or "no arithmetic was seen"), due=declared != "fp32" or bool(blind)
        )
        return
    overall = shares(ranks[0].records).get(declared, 0)
    if unseen:
        yield NotChecked("precision of some kernels", unseen, due=declared != "fp32" and overall < _LEAST_SHARE)
    must_show = declared != "fp32" and not _may_be_unseen(evidence)
    coarser = _FINEST_FIRST[_FINEST_FIRST.index(declared) + 1 :]
    for trace in ranks:
        multiplies = has_matmuls(trace.records)
        subject = "the matmuls and convolutions" if multiplies else "it has no matmul, and its other operators"
        for step, records in _by_step(trace.records).items():
            ran = shares(records) if has_matmuls(records) == multiplies else {}
            seen = f"{declared} was declared, but {subject} ran as {what_ran(records)}"
            seen += f" on rank {trace.rank}." if trace.world > 1 else "."
            if ran and must_show and ran.get(declared, 0) < _LEAST_SHARE:
                yield Finding("precision-not-applied", max(step, 1), None, f"{seen}\n{_remedy(declared, multiplies)}")
                return
            if coarse := next((name for name in coarser if name in ran), None):
                declare = f", or declare `precision: {coarse}`" if coarse in NAMES.values() else ""
                yield Finding("kernel-mismatch", max(step, 1), None, f"{seen}\nSwitch {coarse} off{declare}.")
                return
    if must_show and overall < _USUAL_SHARE:
        message = (
            f"Only {percent(overall)} of its work ran in {declared}, so the rest was not tested in it.\n"
            "Look for parts that run outside autocast, or in operators that it leaves alone, such as grouped matmuls."
        )
        yield Finding("precision-not-applied", None, None, message, "warning")
    yield from _rounded_operands(evidence)


def _remedy(declared: str, multiplies: bool) -> str:
    if not multiplies:
        return "Autocast and TF32 change little but matmuls. Cast the model, or declare `precision: fp32`."
    if declared == "tf32":
        return "Look for what switches TF32 off: the program's own flags, or NVIDIA_TF32_OVERRIDE=0."
    return "Autocast and GradScaler only warn when they switch themselves off: check their device type."


def _rounded_operands(evidence: Evidence) -> Verdicts:
    usual = max((probe.coarse_share for probe in evidence.reference.probed(Modules)), default=None)
    probes = evidence.probed(Modules)
    if evidence.precision == "fp32" and usual is not None and probes:
        share = min(probe.coarse_share for probe in probes)
        if share > usual + 0.02:
            yield Finding(
                "kernel-mismatch",
                probes[0].step,
                None,
                f"fp32 was declared, but in {percent(share)} of the matmul work both operands hold only 10 bits of "
                "mantissa or fewer, as under TF32.\nLook for a cast or a kernel that rounds them.",
            )
