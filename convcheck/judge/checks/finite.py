"""Nothing is inf or NaN, apart from overflows that a scaler absorbs."""

from __future__ import annotations

import math

from convcheck.core.findings import Verdicts, found, scale_text, some
from convcheck.core.formats import HALF_DTYPES
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.facts.headroom import safe_range
from convcheck.judge.facts.non_finite import NonFinite, non_finite, origin_of
from convcheck.trace.events import Headroom, Origin
from convcheck.trace.signals import BUFFER

_MOST_ABSORBED = 2
"""Up to this many forward overflows on skipped steps are only a warning, since odd batches explain them."""


def check(evidence: Evidence) -> Verdicts:
    # A buffer that the reference cannot measure either is a mask, or a running minimum that starts at inf.
    values = [x for x in non_finite(evidence.ranks) if x.kind != "buffer" or _is_finite_in_reference(x, evidence)]
    if not values:
        return
    yield from evidence.unprobed("origin", check="origin of the inf or NaN")
    origin, account = origin_of(evidence)
    where, source = (origin.module, origin.source) if origin else (None, None)
    absorbed = sorted({x.step for x in values if x.kind == "loss" and x.skipped})
    lasting = [x for x in values if not x.skipped and x.in_training]
    no_overflow = origin is not None and origin.from_finite and not origin.overflow
    if lasting and _scale_is_to_blame(lasting[0], origin, evidence):
        scale = scale_text(evidence.scale_at(lasting[0].step) or 1)
        seen = f"{lasting[0]} overflows at loss scale {scale}, and the step was taken all the same.{account}"
        yield found("scale-overflow", lasting[0].step, lasting[0].name, seen, safe_range(evidence))
    elif lasting or len(absorbed) > _MOST_ABSORBED or (absorbed and no_overflow):
        first = min([*lasting, *(x for x in values if x.kind == "loss")], key=lambda x: x.step)
        seen = f"{first} is not finite.{account}{_in_fp32(evidence)}"
        yield found("non-finite", first.step, where or first.name, seen, _remedy(origin), source=source)
    elif poisoned := next((x for x in values if x.kind == "buffer"), None):
        why = " The scaler skipped that step, but its forward had already written there." if poisoned.skipped else ""
        seen = f"{poisoned.name} is not finite, which ruins evaluation.{why}{account}"
        remedy = "Find the forward overflow, or restore the running statistics whenever a step is skipped."
        yield found("buffers", poisoned.step, poisoned.name, seen, remedy, source=source)
    elif metric := next((x for x in values if x.kind == "metric"), None):
        seen = f"{metric} is not finite, though training is."
        yield found("non-finite", metric.step or None, metric.name, seen, "Look for an overflow in evaluation.")
    else:
        seen = f"The loss is not finite at step {some(absorbed)}, and the scaler skipped there.{account}"
        remedy = "No loss scale cures a forward overflow."
        yield found("non-finite", absorbed[0], where, seen, remedy, source=source, severity="warning")


def _is_finite_in_reference(value: NonFinite, evidence: Evidence) -> bool:
    series = evidence.baseline.signals.get(BUFFER.of(str(value.name)))
    return series is not None and math.isfinite(series[min(max(value.step, 1), len(series)) - 1])


def _scale_is_to_blame(first: NonFinite, origin: Origin | None, evidence: Evidence) -> bool:
    if first.kind != "gradient" or (evidence.scale_at(first.step) or 1) <= 1:
        return False
    probe = next((x for x in evidence.probed(Headroom) if x.step == first.step and x.overflows), None)
    return probe.highest is not None if probe else origin is not None and origin.overflow and origin.phase == "backward"


def _in_fp32(evidence: Evidence) -> str:
    if (in_fp32 := evidence.rerun(Purpose.FP32)) is None:
        return ""
    return " It fails in fp32 too." if non_finite(in_fp32.ranks) else " In fp32 the same case stays finite."


def _remedy(origin: Origin | None) -> str:
    if origin and origin.phase == "optimizer":
        if origin.from_finite and origin.dtype in HALF_DTYPES:
            return "Keep weights and optimizer state in fp32 (master weights): a small epsilon rounds to 0 in fp16."
        return "Check the optimizer's state and settings; try its unfused form."
    if origin is None or not origin.from_finite:
        return "Check the inputs and constants there."
    if origin.overflow:
        return "The result is beyond the format's range. Compute it in fp32, or use a constant that fits."
    return (
        "Its input is outside its domain, perhaps rounded to 0. Clamp it, or compute it in fp32. No loss scale helps."
    )
