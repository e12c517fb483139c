"""Checks for runs that break down: inf or NaN values, too many skipped steps, and a loss that diverges.

Overflows that a loss scaler absorbs by skipping a step are normal. For anything else, two reruns explain the failure:
one watches every operator to find the `Origin` of the first inf or NaN, and one repeats the case in fp32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Literal

import numpy as np

from convcheck.baseline.learning import is_resumed, jitter
from convcheck.core.findings import Finding, Verdicts, found, scale_text, some
from convcheck.core.formats import HALF_DTYPES, MIN_TRAINING_SHARE, name_of
from convcheck.judge.checks.clipping import find_clipping_difference
from convcheck.judge.checks.cuda_autocast import describe_cuda_autocast
from convcheck.judge.checks.optimizer import find_setting_differences
from convcheck.judge.checks.places import describe_place
from convcheck.judge.checks.rounding import LARGE_ERROR
from convcheck.judge.checks.scaling import advise_loss_scale, safe_scales
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import FORCED_AMP, Headroom, Origin, Step
from convcheck.trace.held_out import held_out
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Deviation, Place
from convcheck.trace.signals import BUFFER

_PHASES = ("forward", "backward", "optimizer", "evaluation")
_MAX_ABSORBED = 2
"""Up to this many forward overflows on skipped steps are only a warning, since unusual batches explain them."""
_COLLAPSE_SKIPS = 8
"""This many skips in a row mean that the scale has collapsed. No healthy batch needs such a sudden drop in scale."""
_SPARE_SKIPS, _SPARE_SHARE = 4, 1 / 5
"""The later skips allowed for unusual batches: this many, or this share of the steps if that is more."""
_BLOW_UP_FACTOR = 10.0
"""A loss this many times its first value has blown up. A spike early in training reaches only a few times it."""
_CANCELLED_LOSS = 1e-3
"""A loss below this share of its gradient's norm is a sum whose terms cancel, as GRPO's is at its first step."""
_RECOVERED_FACTOR = 2.0
"""A run whose last loss is within this many times its first has recovered."""
_SCATTER_SIGMAS = 3
"""So has a noisy one that comes back to its first loss, and ends within this many standard deviations of it."""
_UNSEEN_BY_SCALER = (
    "The loss scale is already dynamic, but a scaler checks and unscales only `.grad`, and not values that a hook "
    "takes from the backward pass. Use bf16, which needs no loss scale."
)
"""The forced scaler skips any step whose `.grad` overflows in backward, so an applied overflow came another way."""


@dataclass(frozen=True)
class NonFinite:
    """An inf or NaN among the values that a run recorded."""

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
        return f"The {self.kind} of {self.name}" if self.in_training else f"The {self.kind} {self.name}"


def find_non_finite(ranks: list[Trace]) -> list[NonFinite]:
    """List a run's infs and NaNs, in the order in which they happened."""
    values = [x for trace in ranks for record in trace.records for x in _find_in_step(record)]
    for trace in ranks:
        for name, logged in trace.metrics.items():
            values += [NonFinite(step, "metric", name, False) for step, x in logged.items() if not math.isfinite(x)]
    return sorted(values, key=lambda x: x.step)


def _find_in_step(record: Step) -> Iterator[NonFinite]:
    def names(table: dict[str, float]) -> list[str]:
        return [name for name, value in table.items() if not math.isfinite(value)]

    if record.loss is not None and not math.isfinite(record.loss):
        yield NonFinite(record.step, "loss", None, record.skipped)
    if not record.skipped:
        # Backward runs from the last layer to the first, so the last such gradient is the nearest to the cause.
        yield from (NonFinite(record.step, "gradient", name, False) for name in names(record.gradients)[-1:])
        yield from (NonFinite(record.step, "update", name, False) for name in names(record.updates)[:1])
    yield from (NonFinite(record.step, "buffer", name, record.skipped) for name in names(record.buffers)[:1])


def check_non_finite(evidence: Evidence) -> Verdicts:
    if values := find_unexpected_non_finite(evidence):
        yield from evidence.unprobed("origin", check="origin of the inf or NaN")
        yield _non_finite_finding(values, evidence)


def find_unexpected_non_finite(evidence: Evidence) -> list[NonFinite]:
    """Add the held-out losses to a case's infs and NaNs, and leave out those that are normal for the program."""
    values = [x for x in find_non_finite(evidence.ranks) if x.kind != "buffer" or _should_be_finite(x, evidence)]
    expected = held_out([evidence.reference]) if evidence.baseline else {}
    for (name, step), loss in held_out(evidence.ranks).items():
        is_shared = (name, step) in expected and not math.isfinite(expected[name, step].total)
        if not math.isfinite(loss.total) and not is_shared:
            values.append(NonFinite(step, "metric", name, False))
    return sorted(values, key=lambda x: x.step)


def _non_finite_finding(values: list[NonFinite], evidence: Evidence) -> Finding:
    origin, traced = find_origin(evidence), describe_origin(evidence)
    module, source = (origin.module, origin.source) if origin else (None, None)
    applied = [x for x in values if x.in_training and not x.skipped]
    absorbed = sorted({x.step for x in values if x.kind == "loss" and x.skipped})
    is_domain_error = origin is not None and origin.from_finite and not origin.overflow

    if applied and _is_scale_too_high(applied[0], origin, evidence):
        first = applied[0]
        scale = scale_text(evidence.scale_at(first.step) or 1)
        seen = f"{first} overflows at loss scale {scale}, and the optimizer step was not skipped.{traced}"
        remedy = _UNSEEN_BY_SCALER if FORCED_AMP in evidence.trace.notes else advise_loss_scale(evidence)
        return found("scale-overflow", first.step, first.name, seen, remedy, source=source)
    if applied or len(absorbed) > _MAX_ABSORBED or (absorbed and is_domain_error):
        first = min([*applied, *(x for x in values if x.kind == "loss")], key=lambda x: x.step)
        seen = f"{first} is inf or NaN.{traced}"
        remedy = advise_on_origin(evidence)
        finding = found("non-finite", first.step, module or first.name, seen, remedy, source=source)
        return _with_fp32_rerun(finding, evidence)
    if buffer := next((x for x in values if x.kind == "buffer"), None):
        seen = f"{buffer} is inf or NaN, which ruins evaluation."
        remedy = advise_on_origin(evidence)
        if buffer.skipped:
            seen += " The optimizer step was skipped, but the forward pass had already updated the buffer."
            remedy += " Or restore the running statistics whenever a step is skipped."
        return found("buffers", buffer.step, buffer.name, seen + traced, remedy, source=source)
    if metric := next((x for x in values if x.kind == "metric"), None):
        seen = f"{metric} is inf or NaN, although the training loss and the gradients of applied steps are finite."
        if origin and origin.phase == "evaluation":
            remedy = advise_on_origin(evidence)
            return found("non-finite", metric.step or None, module or metric.name, seen + traced, remedy, source=source)
        remedy = "It could not be traced to an operator. Look at the code that computes it."
        return found("non-finite", metric.step or None, metric.name, seen, remedy)
    steps = f"step {absorbed[0]}" if len(absorbed) == 1 else f"steps {some(absorbed)}"
    seen = f"The loss is inf or NaN at {steps}, where the optimizer step was skipped.{traced}"
    remedy = "Loss scaling cannot prevent an overflow in the forward pass. Compute the value that overflows in fp32."
    return found("non-finite", absorbed[0], module, seen, remedy, source=source, severity="warning")


def _should_be_finite(buffer: NonFinite, evidence: Evidence) -> bool:
    """False for a mask, or a running minimum that starts at inf. Without a reference, the first step shows those."""
    if evidence.baseline is None:
        return math.isfinite(evidence.trace.records[0].buffers.get(str(buffer.name), 0.0))
    series = evidence.reference_signals.get(BUFFER.of(str(buffer.name)))
    return series is not None and math.isfinite(series[min(max(buffer.step, 1), len(series)) - 1])


def _is_scale_too_high(first: NonFinite, origin: Origin | None, evidence: Evidence) -> bool:
    if first.kind != "gradient" or (evidence.scale_at(first.step) or 1) <= 1:
        return False
    if probe := next((x for x in evidence.probed(Headroom) if x.step == first.step and x.overflows), None):
        return probe.highest is not None
    return origin is not None and origin.overflow and origin.phase == "backward"


def _is_finite_in_fp32(evidence: Evidence) -> bool | None:
    """Whether the case's fp32 rerun stays finite, or None if there is no such rerun."""
    if (in_fp32 := evidence.rerun(Purpose.FP32)) is None or evidence.precision == "fp32":
        return None
    return not find_non_finite(in_fp32.ranks)


def _with_fp32_rerun(finding: Finding, evidence: Evidence) -> Finding:
    if (is_finite := _is_finite_in_fp32(evidence)) is None:
        return finding
    if is_finite:
        return finding.also_seen("In fp32 the same case stays finite.")
    return replace(finding, in_fp32_too=True).also_seen("The same case has an inf or NaN in fp32 too.")


def find_origin(evidence: Evidence) -> Origin | None:
    """Return the operator that produced the inf or NaN, if a run traced it. A rank's last report is its best."""
    origins = [origin for trace in (*evidence.ranks, *evidence.probe_reruns) for origin in trace.probed(Origin)[-1:]]
    # The other ranks only inherit the value, through the all-reduce.
    return min(origins, key=lambda x: (not x.from_finite, _PHASES.index(x.phase)), default=None)


def describe_origin(evidence: Evidence) -> str:
    if (origin := find_origin(evidence)) is None:
        return ""
    trace = next(x for x in (*evidence.ranks, *evidence.probe_reruns) if origin in x.probes)
    when = f"{'After' if origin.phase == 'evaluation' else 'At'} step {origin.step}" + (
        f" on rank {trace.rank}" if trace.world > 1 else ""
    )
    place = Place(**{field.name: getattr(origin, field.name) for field in fields(Place)})
    if origin.phase == "optimizer":  # there, `module` is the tensor that the operator changed
        when += ", in the optimizer's update" + (f" of {origin.module}" if origin.module else "")
        place = replace(place, module=None)
    operator, dtype = describe_place(place, evidence), name_of(origin.dtype)
    if origin.backward_of:  # the user wrote `sqrt`, and not the division in its derivative
        forward = replace(place, operator=origin.backward_of, phase="forward")
        if _is_found_by_derivative(origin, evidence):
            return f" {when}, {describe_place(forward, evidence)} has finite inputs, but no finite derivative."
        operator = f"the backward pass of {describe_place(forward, evidence)}"
    if origin.from_finite:
        on_cuda = describe_cuda_autocast(place, origin.dtype, evidence)
        return f" {when}, {operator} produces the first {origin.value}, in {dtype} and from finite inputs.{on_cuda}"
    return f" {when}, {operator} returns {origin.value} in {dtype}, but one of its inputs was already inf or NaN."


def _is_found_by_derivative(origin: Origin, evidence: Evidence) -> bool:
    """The backward pass cannot have spoiled its own step's loss, but it can point to the operator that did."""
    losses = (x.loss for trace in evidence.ranks for x in trace.records if x.step == origin.step)
    return origin.from_finite and not all(math.isfinite(loss or 0) for loss in losses)


def advise_on_origin(evidence: Evidence) -> str:
    if (origin := find_origin(evidence)) is None:
        return "It could not be traced to an operator. Check the batch of that step, and any custom kernel."
    is_half = origin.dtype in HALF_DTYPES
    if origin.phase == "optimizer":
        if origin.from_finite and is_half:
            eps = " In fp16, a small `eps` rounds to 0." if origin.dtype == "float16" else ""
            return f"Keep master weights and the optimizer's state in fp32.{eps}"
        unfused = " Try `fused=False`." if "fused" in origin.operator else ""
        return f"Check the optimizer's state and settings.{unfused}"
    if not origin.from_finite:
        return "Check the inputs and constants of that operator for inf or NaN."
    if origin.constant:
        return f"The constant {origin.constant:g} is too large for {name_of(origin.dtype)}. Use one that fits."
    if origin.overflow and origin.dtype.startswith("float8"):
        return f"The result is too large for {origin.dtype}. Scale it into that range, and clamp it before the cast."
    if origin.overflow:
        is_fp16 = origin.dtype == "float16"  # bf16 has the range of fp32
        fix = "Compute that line in fp32." if is_fp16 else "Find out why its inputs are so large."
        return f"The result is too large for {name_of(origin.dtype)}. {fix}"
    reason = "The operator's input is outside its domain, as in log(0) or a division by 0."
    if origin.backward_of and not _is_found_by_derivative(origin, evidence):
        reason = "The operator's derivative is not finite at its input, as that of sqrt is at 0."
    if _is_finite_in_fp32(evidence):  # the operator may be in fp32 itself, and get a rounded input
        return f"{reason} Compute that input in fp32, where it is not rounded to such a value."
    if is_half and _is_finite_in_fp32(evidence) is None:
        return f"{reason} Clamp the input or add an epsilon. If rounding made it 0, compute it in fp32."
    return f"{reason} Clamp the input or add an epsilon."


def check_skipped_steps(evidence: Evidence) -> Verdicts:
    """Find a scaler that skips so many steps that the model hardly trains."""
    if not (skipped := excessive_skips(evidence.trace)):
        return
    first, last, steps = skipped[0], skipped[-1], evidence.trace.steps
    count = f"{sum(step.skipped for step in steps)} of {len(steps)} optimizer steps are skipped"
    probes = [x for x in evidence.probed(Headroom) if first.step <= x.step <= last.step and x.overflows]
    lower_scale_helps = _lower_scale_helps(skipped, probes, evidence)
    origin, traced = find_origin(evidence), describe_origin(evidence)
    module, source = (origin.module, origin.source) if origin else (None, None)

    if is_scale_settling(evidence.trace) and (lower_scale_helps or not probes or evidence.trace.applied):
        seen = f"{count} while the loss scale comes down from {scale_text(first.scale or 1)}."
        start = advise_loss_scale(evidence, is_dynamic=True) if lower_scale_helps else "Or start from a lower scale."
        yield found("skipped-steps", 1, None, seen, f"Raise `steps:` to let the scale settle. {start}")
    elif first.scale and last.scale and last.scale < first.scale and not lower_scale_helps:
        seen = (
            f"{count}. The loss scale falls from {scale_text(first.scale)} to {scale_text(last.scale)}, and step "
            f"{last.step} still has inf or NaN gradients.{traced}"
        )
        remedy = f"A lower loss scale does not help. {advise_on_origin(evidence)}"
        cause = "non-finite" if origin and origin.phase == "forward" else "scale-collapse"
        yield _with_fp32_rerun(found(cause, first.step, module, seen, remedy, source=source), evidence)
    elif first.scale and first.scale == last.scale and lower_scale_helps:
        seen = f"{count}: the gradients overflow at loss scale {scale_text(first.scale)}, and the scale never falls."
        yield found("scale-overflow", first.step, None, seen + traced, advise_loss_scale(evidence), source=source)
    else:
        seen = f"{count}, which leaves too little training.{traced}"
        remedy = advise_loss_scale(evidence, is_dynamic=True) if lower_scale_helps else advise_on_origin(evidence)
        yield found("skipped-steps", first.step, module, seen, remedy, source=source)


def _lower_scale_helps(skipped: list[Step], probes: list[Headroom], evidence: Evidence) -> bool:
    """A probe sees only the backward pass. If steps go on being skipped at its safe scales, the inf is elsewhere."""
    highest = [scales[1] if (scales := safe_scales(evidence, probe)) else 0 for probe in probes]
    safe = min(highest, default=0)
    return safe > 0 and sum(0 < (step.scale or 0) <= safe for step in skipped) < _COLLAPSE_SKIPS


def _steps_in_format(trace: Trace) -> list[Step]:
    """Leave out the first step of a run whose mixed precision was forced only after it."""
    return [x for x in trace.steps if x.step >= trace.first_step_in_format]


def is_scale_settling(trace: Trace) -> bool:
    """Whether a dynamic scale that started too high took most of the steps to come down, and is still above 1."""
    steps = _steps_in_format(trace)
    settling = list(itertools.takewhile(lambda step: step.skipped, steps))
    if len(settling) <= (1 - MIN_TRAINING_SHARE) * len(steps):
        return False
    has_finite_losses = all(math.isfinite(step.loss or 0) for step in settling)
    return has_finite_losses and (settling[0].scale or 0) > (settling[-1].scale or 0) > 1


def excessive_skips(trace: Trace) -> list[Step]:
    """Return the skipped steps if they are too many for the run to count as training, and else an empty list."""
    steps = _steps_in_format(trace)
    settling = list(itertools.takewhile(lambda step: step.skipped, steps))
    later = steps[len(settling) :]
    skipped = [step for step in later if step.skipped]
    if len(later) < MIN_TRAINING_SHARE * len(steps):
        return settling + skipped
    streaks = [list(streak) for is_skip, streak in itertools.groupby(later, lambda step: step.skipped) if is_skip]
    if collapse := next((streak for streak in streaks if len(streak) >= _COLLAPSE_SKIPS), None):
        return settling + skipped if len(settling) >= _COLLAPSE_SKIPS else collapse
    # Each time the scale grows, the gradients may overflow once.
    growths = sum((after.scale or 0) > (before.scale or 0) for before, after in itertools.pairwise(later))
    return skipped if len(skipped) > growths + max(_SPARE_SKIPS, _SPARE_SHARE * len(steps)) else []


def check_fp32_stability(evidence: Evidence) -> Verdicts:
    """Blame the training settings, and not the precision, for a case that diverges in fp32 too."""
    in_fp32 = evidence.rerun(Purpose.FP32)
    if in_fp32 is None or (step := failing_step(in_fp32.ranks)) is None:
        return
    setting = next((x for x in find_setting_differences(evidence) if not x.only_ahead), None)
    difference = setting or find_clipping_difference(evidence)
    # An inf or NaN under the reference's settings is one operator's fault, which `check_non_finite` names.
    if difference or (blow_up_step(in_fp32.ranks) and not _loses_precision_by(step, evidence)):
        seen = f"Training diverges in fp32 too, at step {step}, so precision is not to blame."
        remedy = "Check this case's learning rate, warm-up and gradient clipping."
        yield found("recipe-unstable", step, None, f"{seen} {difference}" if difference else seen, remedy)


def _loses_precision_by(step: int, evidence: Evidence) -> bool:
    """Whether a line loses precision by that step. An optimizer's own casts still do so in the fp32 rerun."""
    return any(x.step <= step and x.error > LARGE_ERROR and not x.is_explained for x in evidence.probed(Deviation))


def check_blow_up(evidence: Evidence) -> Verdicts:
    """Find a loss that explodes, in a run that has no bands."""
    if (step := blow_up_step(evidence.ranks)) and not (evidence.baseline and blow_up_step([evidence.reference])):
        seen = f"The loss climbs to over {_BLOW_UP_FACTOR:g} times its first value, and does not recover."
        yield found("curve", step, None, seen, "Lower the learning rate, warm up for longer, or clip the gradients.")


def blow_up_step(ranks: list[Trace]) -> int | None:
    """Return the first step at which the loss is far above its first value, unless the run recovers."""
    trace = merged(ranks)
    losses = [(step.step, step.loss) for step in trace.steps if step.loss is not None]
    if not losses:
        return None
    values, quarter, has_trained = [loss for _, loss in losses], max(len(losses) // 4, 1), is_resumed(ranks[0])
    # A converged loss can differ tenfold between batches, so a resumed run's start and end are each several steps.
    start = max(map(abs, values[: quarter if has_trained else 1]))
    # The first value of a signed loss may be near zero. Its gradient then shows how large the loss is meant to be.
    gradient = next((math.hypot(*x.gradients.values()) for x in trace.applied), 0.0)
    if start < _CANCELLED_LOSS * gradient or any(loss < 0 for _, loss in losses):
        start = max(start, gradient)
    # A loss that jumps straight to inf has not climbed there. That is one operator's fault.
    high = [step for step, loss in losses if math.inf > loss > _BLOW_UP_FACTOR * start > 0]
    if not high:
        return None
    scatter = _measure_scatter(values)
    has_come_back = min(values[-quarter:]) <= max(_RECOVERED_FACTOR, scatter) * start
    ends_low = has_trained or values[-1] <= max(_RECOVERED_FACTOR, scatter**_SCATTER_SIGMAS) * start
    return None if has_come_back and ends_low else high[0]


def _measure_scatter(losses: list[float]) -> float:
    """Return the typical factor between the losses of two batches. For a saturated softmax it can be ten."""
    logarithms = np.log([loss for loss in losses if 0 < loss < math.inf])
    if len(logarithms) < 2 or min(losses) < 0:
        return 1.0
    return float(np.exp(math.sqrt(2) * jitter(logarithms)))


def failing_step(ranks: list[Trace]) -> int | None:
    """Return the first step at which the loss blows up, or at which a step with an inf or NaN is applied."""
    applied = [x.step for x in find_non_finite(ranks) if not x.skipped and x.kind != "buffer"]
    return min(filter(None, [blow_up_step(ranks), *applied[:1]]), default=None)
