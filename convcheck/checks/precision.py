"""The declared precision really ran, and nothing coarser."""

from __future__ import annotations

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Verdicts, percent
from convcheck.trace.events import Modules, Step

NAMES = {"float32": "fp32", "tf32": "tf32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
_COARSER = {"fp32": ("tf32", "fp16", "bf16"), "tf32": ("fp16", "bf16"), "fp16": ("bf16",), "bf16": ()}
# Programs keep some work in fp32 on purpose. With less than this in the declared precision, it was not tested.
_LEAST_SHARE = 0.1


def shares(records: list[Step]) -> dict[str, float]:
    """Of the multiply-adds in matmuls, convolutions and attention, by precision; the largest first."""
    totals: dict[str, float] = {}
    for record in records:
        for dtype, work in record.compute.items():
            totals[NAMES.get(dtype, dtype)] = totals.get(NAMES.get(dtype, dtype), 0.0) + work
    whole = sum(totals.values())
    return {name: work / whole for name, work in sorted(totals.items(), key=lambda item: -item[1]) if work}


def what_ran(records: list[Step]) -> str:
    return ", ".join(f"{percent(share)} {name}" for name, share in shares(records).items())


def declarable(records: list[Step]) -> str:
    """The precision that a case with these records would declare."""
    ran = shares(records)
    return next((name for name in ("bf16", "fp16", "tf32") if name in ran), "fp32")


def check(evidence: Evidence) -> Verdicts:
    declared = evidence.precision
    if not shares(evidence.trace.records):
        yield NotChecked("precision", "no matmul, convolution or attention kernel was seen to run")
        return
    for trace in evidence.ranks:
        by_step: dict[int, list[Step]] = {}
        for record in trace.records:
            by_step.setdefault(record.step, []).append(record)
        for step, records in by_step.items():
            ran = shares(records)
            seen = f"{declared} was declared, but the matmuls and convolutions ran as {what_ran(records)}"
            seen += f" on rank {trace.rank}." if trace.world > 1 else "."
            if ran and declared != "fp32" and ran.get(declared, 0) < _LEAST_SHARE:
                remedy = "Autocast and GradScaler only warn when they switch themselves off: check their device type."
                yield Finding("precision-not-applied", max(step, 1), None, f"{seen}\n{remedy}")
                return
            if coarse := [name for name in _COARSER[declared] if name in ran]:
                remedy = f"Switch {coarse[0]} off, or declare `precision: {coarse[0]}`."
                yield Finding("kernel-mismatch", max(step, 1), None, f"{seen}\n{remedy}")
                return
    yield from _rounded_operands(evidence)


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
