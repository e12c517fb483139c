"""Checks for runs that break down: inf or NaN values, too many skipped steps, and a loss that diverges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from convcheck.core.findings import Finding, Verdicts, found, scale_text, some
from convcheck.core.formats import HALF_DTYPES
from convcheck.judge.checks.clipping import find_clipping_difference
from convcheck.judge.checks.optimizer import find_setting_differences
from convcheck.judge.checks.rounding import GROSS_LOSS, is_explained, sorted_deviations
from convcheck.judge.checks.scaling import advise_loss_scale
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import Headroom, Origin, Step
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import BUFFER

_MOST_ABSORBED = 2
"""Up to this many forward overflows on skipped steps are only a warning, since odd batches explain them."""


_COLLAPSE = 8
"""Skips in a row, once training was under way. No healthy batch needs a scale that much lower than the last one."""
_LEAST_TRAINING = 1 / 4
"""The share of the steps that must be left once a dynamic scale has settled."""
_SPARE_SKIPS, _SPARE_SHARE = 4, 1 / 5
"""Later skips that odd batches explain: this many, or this share of the steps."""


BLOW_UP = 10.0
"""Times the first loss. A spike early in training reaches a few times it."""
_RECOVERED = 2.0
"""A run whose last loss is within this many times its first has come back."""


@dataclass(frozen=True)
class NonFinite:
    step: int
    kind: Literal["loss", "gradient", "update", "buffer", "metric"]
    name: str | None
    skipped: bool

    @property
    def in_training(self) -> bool:
        return self.kind in ("loss", "gradient", "update")

    def __str__(self) -> str:
        if self.name is None:
            return f"The {self.kind}"
        return f"The metric {self.name}" if self.kind == "metric" else f"The {self.kind} of {self.name}"


def _in_record(record: Step) -> Iterator[NonFinite]:
    def names(table: dict[str, float]) -> list[str]:
        return [name for name, value in table.items() if not math.isfinite(value)]

    if record.loss is not None and not math.isfinite(record.loss):
        yield NonFinite(record.step, "loss", None, record.skipped)
    if not record.skipped:
        # Backward runs from the last layer to the first, so the last such gradient is the nearest to the cause.
        yield from (NonFinite(record.step, "gradient", name, False) for name in names(record.gradients)[-1:])
        yield from (NonFinite(record.step, "update", name, False) for name in names(record.updates)[:1])
    yield from (NonFinite(record.step, "buffer", name, record.skipped) for name in names(record.buffers)[:1])


def find_non_finite(ranks: list[Trace]) -> list[NonFinite]:
    """Lists a run's infs and NaNs, in the order in which they happened."""
    values = [x for trace in ranks for record in trace.records for x in _in_record(record)]
    for trace in ranks:
        for name, logged in trace.metrics.items():
            values += [NonFinite(step, "metric", name, False) for step, x in logged.items() if not math.isfinite(x)]
    return sorted(values, key=lambda x: x.step)


def find_origin(evidence: Evidence) -> tuple[Origin | None, str]:
    """Returns the operator that first made an inf or NaN, if a rerun traced it, and a sentence about it."""
    traced = [(origin, trace) for trace in evidence.probe_reruns for origin in trace.probed(Origin)]
    if not traced:
        return None, ""
    # Other ranks inherit the value through the all-reduce.
    origin, trace = min(traced, key=lambda pair: (not pair[0].from_finite, pair[0].phase != "forward"))
    if origin.phase == "optimizer":
        place = f" on {origin.module}" if origin.module else ""
    else:
        place = f" in {origin.module}" if origin.module else " outside any module"
    rank = f" on rank {trace.rank}" if trace.world > 1 else ""
    value = f"{origin.value} ({origin.dtype})"
    did = f"first made {value} from finite inputs" if origin.from_finite else f"passed on {value} that it was given"
    line = f", at {origin.source}" if origin.source else ""
    if origin.caller:
        line += f", called from {origin.caller}"
    return origin, f" {origin.operator}{place} {did}, in the {origin.phase} of step {origin.step}{rank}{line}."


def check_non_finite(evidence: Evidence) -> Verdicts:
    # A buffer that the reference cannot measure either is a mask, or a running minimum that starts at inf.
    values = [x for x in find_non_finite(evidence.ranks) if x.kind != "buffer" or _is_finite_in_reference(x, evidence)]
    if not values:
        return
    yield from evidence.unprobed("origin", check="origin of the inf or NaN")
    origin, account = find_origin(evidence)
    where, source = (origin.module, origin.source) if origin else (None, None)
    absorbed = sorted({x.step for x in values if x.kind == "loss" and x.skipped})
    lasting = [x for x in values if not x.skipped and x.in_training]
    no_overflow = origin is not None and origin.from_finite and not origin.overflow
    if lasting and _scale_is_to_blame(lasting[0], origin, evidence):
        scale = scale_text(evidence.scale_at(lasting[0].step) or 1)
        seen = f"{lasting[0]} overflows at loss scale {scale}, and the step was taken all the same.{account}"
        yield found("scale-overflow", lasting[0].step, lasting[0].name, seen, advise_loss_scale(evidence))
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
    return " It fails in fp32 too." if find_non_finite(in_fp32.ranks) else " In fp32 the same case stays finite."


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


def check_skipped_steps(evidence: Evidence) -> Verdicts:
    if skipped := excessive_skips(evidence.trace):
        yield _too_many(skipped, evidence)


def _too_many(skipped: list[Step], evidence: Evidence) -> Finding:
    first, last, steps = skipped[0], skipped[-1], evidence.trace.steps
    count = f"{sum(step.skipped for step in steps)} of {len(steps)} steps are skipped"
    probes = [x for x in evidence.probed(Headroom) if first.step <= x.step <= last.step and x.overflows]
    curable = bool(probes) and all(probe.highest is not None for probe in probes)
    if first.scale and last.scale and last.scale < first.scale and not curable:
        origin, account = find_origin(evidence)
        fell = f"the scale falls from {scale_text(first.scale)} to {scale_text(last.scale)} without curing it"
        remedy = "This is no overflow of scaled gradients. Find the value that is not finite, and compute it in fp32."
        where, source = (origin.module, origin.source) if origin else (None, None)
        cause = "non-finite" if origin and origin.phase == "forward" else "scale-collapse"
        return found(cause, first.step, where, f"{count}, and {fell}.{account}", remedy, source=source)
    if first.scale and first.scale == last.scale and curable:
        seen = f"{count}: gradients overflow at loss scale {scale_text(first.scale)}, which never falls."
        return found("scale-overflow", first.step, None, seen, advise_loss_scale(evidence))
    remedy = advise_loss_scale(evidence, or_dynamic=False) if curable else "Find out why they overflow."
    return found("skipped-steps", first.step, None, f"{count}, which leaves too little training.", remedy)


def excessive_skips(trace: Trace) -> list[Step]:
    """The skipped steps, if they are too many for the run to count as training."""
    steps = trace.steps
    settling = len(list(itertools.takewhile(lambda step: step.skipped, steps)))
    later = steps[settling:]
    streaks = [list(streak) for skipped, streak in itertools.groupby(later, lambda step: step.skipped) if skipped]
    skipped = [step for step in later if step.skipped]
    if len(later) < _LEAST_TRAINING * len(steps):
        return steps[:settling] + skipped
    if streak := next((streak for streak in streaks if len(streak) >= _COLLAPSE), None):
        return steps[:settling] + skipped if settling >= _COLLAPSE else streak
    # Each time the scale grows, it may overflow once.
    growths = sum((after.scale or 0) > (before.scale or 0) for before, after in itertools.pairwise(later))
    return skipped if len(skipped) > growths + max(_SPARE_SKIPS, _SPARE_SHARE * len(steps)) else []


def blow_up_step(ranks: list[Trace]) -> int | None:
    """The step at which the loss is far above where it began, if it does not come back."""
    losses = [(step.step, step.loss) for step in merged(ranks).steps if step.loss is not None]
    start = abs(losses[0][1]) if losses else 0.0
    high = [step for step, loss in losses if loss > BLOW_UP * start > 0]
    return high[0] if high and not losses[-1][1] <= _RECOVERED * start else None


def failing_step(ranks: list[Trace]) -> int | None:
    """The first step at which the run blows up, or applies a value that is not finite."""
    lasting = [x.step for x in find_non_finite(ranks) if not x.skipped and x.kind != "buffer"]
    return min(filter(None, [blow_up_step(ranks), *lasting[:1]]), default=None)


def check_fp32_stability(evidence: Evidence) -> Verdicts:
    in_fp32 = evidence.rerun(Purpose.FP32)
    if in_fp32 is None or (step := failing_step(in_fp32.ranks)) is None:
        return
    setting = next((x for x in find_setting_differences(evidence) if not x.only_ahead), None)
    changed = setting or find_clipping_difference(evidence)
    # Otherwise the fault is one operator's, and `non-finite` names it.
    if changed or (blow_up_step(in_fp32.ranks) and not _still_rounds(evidence, step)):
        seen = f"Training diverges in fp32 too, at step {step}, so precision is not to blame."
        remedy = "Check the learning rate, warm-up and clipping that this case launches with."
        yield found("recipe-unstable", step, None, f"{seen} {changed}" if changed else seen, remedy)


def _still_rounds(evidence: Evidence, step: int) -> bool:
    """Forced fp32 leaves an optimizer's own casts, and tensors that are made in half precision. They may be why."""
    return any(x.step <= step and x.error > GROSS_LOSS and not is_explained(x) for x in sorted_deviations(evidence))


def check_blow_up(evidence: Evidence) -> Verdicts:
    """Finds a loss that explodes, in a run that has no bands to leave."""
    if (step := blow_up_step(evidence.ranks)) and not blow_up_step([evidence.reference]):
        seen = f"The loss climbs to over {BLOW_UP:g} times its first value, and does not come back."
        yield found("curve", step, None, seen, "Lower the learning rate, warm up for longer, or clip.")
