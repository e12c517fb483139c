"""Nothing is inf or NaN, apart from overflows that a scaler absorbs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Verdicts, scale_text, some
from convcheck.checks.underflow import safe_range
from convcheck.trace.events import Headroom, Origin, Step, Unprobed
from convcheck.trace.reader import Trace

_MOST_ABSORBED = 2


@dataclass(frozen=True)
class Spoilt:
    step: int
    kind: str
    name: str | None
    skipped: bool

    def __str__(self) -> str:
        return f"The {self.kind}" + (f" of {self.name}" if self.name else "")


def _in_record(record: Step) -> Iterator[Spoilt]:
    if record.loss is not None and not math.isfinite(record.loss):
        yield Spoilt(record.step, "loss", None, record.skipped)
    tables = {} if record.skipped else {"gradient": record.gradients, "update": record.updates}
    for kind, table in (tables | {"buffer": record.buffers}).items():
        # Backward runs from the last layer to the first, so the last spoilt gradient is the nearest to the cause.
        names = [name for name, value in table.items() if not math.isfinite(value)]
        if names:
            yield Spoilt(record.step, kind, names[-1] if kind == "gradient" else names[0], record.skipped)


def spoilt(ranks: list[Trace]) -> list[Spoilt]:
    """In the order in which they happened."""
    found = [x for trace in ranks for record in trace.records for x in _in_record(record)]
    for trace in ranks:
        for name, values in trace.metrics.items():
            found += [Spoilt(step, f"metric {name}", None, False) for step, x in values.items() if not math.isfinite(x)]
    return sorted(found, key=lambda x: x.step)


def origin_of(evidence: Evidence) -> tuple[Origin | None, str]:
    """What the close watch found, and a sentence about it."""
    found = [(origin, trace) for trace in evidence.probe_reruns for origin in trace.probed(Origin)]
    if not found:
        return None, ""
    # Other ranks inherit the value through the all-reduce.
    origin, trace = min(found, key=lambda pair: (not pair[0].from_finite, pair[0].phase != "forward"))
    place = f" in {origin.module}" if origin.module else " outside any module" if origin.phase != "optimizer" else ""
    rank = f" on rank {trace.rank}" if trace.world > 1 else ""
    if origin.module and origin.phase == "optimizer":
        place = f" on {origin.module}"
    value = f"{origin.value} ({origin.dtype})"
    did = f"first made {value} from finite inputs" if origin.from_finite else f"passed on {value} that it was given"
    made = f"{origin.operator}{place} {did}"
    return origin, f" {made}, in the {origin.phase} of step {origin.step}{rank}."


def check(evidence: Evidence) -> Verdicts:
    # A buffer that the reference cannot measure either is a mask, or a running minimum that starts at inf.
    found = [x for x in spoilt(evidence.ranks) if x.kind != "buffer" or _is_finite_in_reference(x, evidence)]
    if not found:
        return
    for unprobed in evidence.probed(Unprobed):
        if unprobed.probe == "origin":
            yield NotChecked("origin of the inf or NaN", unprobed.reason, due=True)
    origin, account = origin_of(evidence)
    where = origin.module if origin else None
    absorbed = sorted({x.step for x in found if x.kind == "loss" and x.skipped})
    lasting = [x for x in found if not x.skipped and x.kind in ("loss", "gradient", "update")]
    no_overflow = origin is not None and origin.from_finite and not origin.overflow
    if lasting and _scale_is_to_blame(lasting[0], origin, evidence):
        yield _scale_overflow(lasting[0], account, evidence)
    elif lasting or len(absorbed) > _MOST_ABSORBED or (absorbed and no_overflow):
        first = min([*lasting, *(x for x in found if x.kind == "loss")], key=lambda x: x.step)
        message = f"{first} is not finite.{account}{_in_fp32(evidence)}\n{_remedy(origin)}"
        yield Finding("non-finite", first.step, where or first.name, message)
    elif poisoned := next((x for x in found if x.kind == "buffer"), None):
        why = " The scaler skipped that step, but its forward had already written there." if poisoned.skipped else ""
        remedy = "Find the forward overflow, or restore the running statistics whenever a step is skipped."
        message = f"{poisoned.name} is not finite, which ruins evaluation.{why}{account}\n{remedy}"
        yield Finding("buffers", poisoned.step, poisoned.name, message)
    elif metric := next((x for x in found if x.kind.startswith("metric")), None):
        message = f"{metric} is not finite, though training is.\nLook for an overflow in evaluation."
        yield Finding("non-finite", max(metric.step, 1), metric.kind.removeprefix("metric "), message)
    else:
        message = f"The loss is not finite at step {some(absorbed)}, and the scaler skipped there.{account}"
        yield Finding(
            "non-finite", absorbed[0], where, f"{message}\nNo loss scale cures a forward overflow.", "warning"
        )


def _is_finite_in_reference(value: Spoilt, evidence: Evidence) -> bool:
    series = evidence.baseline.signals.get(f"buffer:{value.name}")
    return series is not None and math.isfinite(series[min(max(value.step, 1), len(series)) - 1])


def _scale_is_to_blame(first: Spoilt, origin: Origin | None, evidence: Evidence) -> bool:
    if first.kind != "gradient" or (evidence.scale_at(first.step) or 1) <= 1:
        return False
    probe = next((x for x in evidence.probed(Headroom) if x.step == first.step and x.overflows), None)
    return probe.highest is not None if probe else origin is not None and origin.overflow and origin.phase == "backward"


def _scale_overflow(first: Spoilt, account: str, evidence: Evidence) -> Finding:
    scale = scale_text(evidence.scale_at(first.step) or 1)
    message = f"{first} overflows at loss scale {scale}, and the step was taken all the same.{account}"
    return Finding("scale-overflow", first.step, first.name, f"{message}\n{safe_range(evidence)}")


def _in_fp32(evidence: Evidence) -> str:
    if evidence.in_fp32 is None:
        return ""
    return " It fails in fp32 too." if spoilt(evidence.in_fp32) else " In fp32 the same case stays finite."


def _remedy(origin: Origin | None) -> str:
    if origin is None or not origin.from_finite:
        state = origin is not None and origin.phase == "optimizer"
        return (
            "Check the optimizer's state; try its unfused form." if state else "Check the inputs and constants there."
        )
    if origin.phase == "optimizer":
        return "Keep weights and optimizer state in fp32 (master weights): Adam's epsilon rounds to 0 in fp16."
    if origin.overflow:
        return "The result is beyond the format's range. Compute it in fp32, or use a constant that fits."
    return (
        "Its input is outside its domain, perhaps rounded to 0. Clamp it, or compute it in fp32. No loss scale helps."
    )
