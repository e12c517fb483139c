"""Checks that values fit the narrow ranges of fp8 and fp16.

An fp8 operand needs a scale that moves it into the format's range. An fp16 value that keeps growing will overflow in a
longer run. The shadow step measures both. scaling.py checks for underflow of fp16 gradients.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, describe_line, found, more, percent
from convcheck.core.formats import FP8_MANTISSA_BITS, FP16_MAX, MIN_LOSS_SCALE
from convcheck.judge.checks.places import describe_place, group_by_fault
from convcheck.judge.checks.rounding import LARGE_ERROR
from convcheck.judge.evidence import Evidence
from convcheck.trace.run_plan import Fp8Module
from convcheck.trace.shadow_events import Fp8, Fp8Operand, Peaks, Place

_TYPICAL_ROUNDOFFS = 0.43
"""The relative error of rounding a tensor that fits the format's range, in unit roundoffs."""
_PERSISTENT_STEPS = 3
"""Delayed scaling misses a sudden change in a tensor, but catches up within this many steps."""

_MIN_SAMPLES = 5
_STEADY_CORRELATION = 0.9
"""A value grows steadily if its logarithm has this correlation with the step. Noise rarely reaches it."""
_HORIZON = 25
"""A trend is extrapolated to at most this many times the length of the run."""

_OperandAtStep = tuple[int, Fp8Operand]


def check_fp8_scales(evidence: Evidence) -> Verdicts:
    """Find the casts to fp8 whose scale makes an operand underflow or saturate. Each line gives one finding."""
    operands = [(x.step, operand) for x in evidence.probed(Fp8) for operand in x.operands]
    if evidence.precision == "fp8" and not any(operand.cast for _, operand in operands):
        yield NotChecked("scales of fp8 operands", "no torch operator cast a tensor to fp8; a custom kernel may do so")

    out_of_range: defaultdict[object, dict[int, Fp8Operand]] = defaultdict(dict)
    for step, operand in sorted(operands, key=lambda x: _lost_share(x[1])):  # the worst rank overwrites the others
        if _lost_share(operand) > _rounding_error(operand):
            out_of_range[operand.matmul.module, operand.matmul.phase, operand.dtype][step] = operand

    if persistent := [start for steps in out_of_range.values() if (start := _find_persistent_loss(steps))]:
        for fault in _group_by_cast(persistent):
            yield _fp8_finding(fault, evidence, is_persistent=True)
    elif out_of_range:
        worst = [max(steps.items(), key=lambda x: _lost_share(x[1])) for steps in out_of_range.values()]
        large = [x for x in worst if _lost_share(x[1]) > LARGE_ERROR]
        for fault in _group_by_cast(large) or _group_by_cast(worst)[:1]:
            yield Suspect(_fp8_finding(fault, evidence, is_persistent=False), warn=bool(large))


def fp8_modules(events: list[Fp8]) -> list[Fp8Module]:
    """Return the modules that multiply in fp8, each with the coarsest dtype of its forward and its backward pass."""
    dtypes: dict[tuple[str, bool], str] = {}
    operands = (operand for event in events for operand in event.operands)
    for operand in sorted(operands, key=lambda x: -FP8_MANTISSA_BITS[x.dtype]):
        # The reference may call the layers whose weights this module multiplies by itself.
        for name in filter(None, [operand.matmul.module, *operand.bypassed]):
            dtypes[name, operand.matmul.phase == "backward"] = operand.dtype
    names = sorted({name for name, _ in dtypes})
    return [Fp8Module(name, dtypes.get((name, False)), dtypes.get((name, True))) for name in names]


def _lost_share(operand: Fp8Operand) -> float:
    return max(operand.underflow, operand.saturation)


def _rounding_error(operand: Fp8Operand) -> float:
    return _TYPICAL_ROUNDOFFS * 2.0 ** -(FP8_MANTISSA_BITS[operand.dtype] + 1)


def _find_persistent_loss(steps: dict[int, Fp8Operand]) -> _OperandAtStep | None:
    large = {step for step, operand in steps.items() if _lost_share(operand) > LARGE_ERROR}
    first = min((step for step in large if large >= set(range(step, step + _PERSISTENT_STEPS))), default=None)
    return None if first is None else (first, steps[first])


def _group_by_cast(operands: list[_OperandAtStep]) -> list[list[_OperandAtStep]]:
    earliest_first = sorted(operands, key=lambda x: (x[0], -_lost_share(x[1])))
    return group_by_fault(earliest_first, lambda x: {(x[1].cast or x[1].matmul).source})


def _fp8_finding(fault: list[_OperandAtStep], evidence: Evidence, is_persistent: bool) -> Finding:
    step, operand = fault[0]
    saturates, cast = operand.saturation > operand.underflow, operand.cast or operand.matmul
    matmul = describe_place(replace(operand.matmul, source=None), evidence)
    rounding = percent(_rounding_error(operand))
    seen = (
        f"{describe_line(cast) or 'The program'} casts an input of {matmul} to {operand.dtype}, and "
        f"{percent(_lost_share(operand))} of it is lost to {'saturation' if saturates else 'underflow'}; rounding "
        f"explains {rounding}."
    )
    if is_persistent:
        seen += f" This continues for at least {_PERSISTENT_STEPS} steps."
    seen += more(len(fault) - 1, "matmul input")
    remedy = (
        f"The tensor is multiplied by too {'large' if saturates else 'small'} a scale before the cast. Compute the "
        "scale from the tensor's largest absolute value (amax), and update it at every step."
    )
    cause = "gradient-underflow" if operand.matmul.phase == "backward" and not saturates else "precision-loss"
    return found(cause, step, operand.matmul.module, seen, remedy, expected=rounding, source=cast.source)


@dataclass(frozen=True)
class Sizes:
    """The largest fp16 value that one operator produced in each sampled step, on any rank."""

    place: Place
    by_step: dict[int, float]

    @property
    def largest(self) -> float:
        return max(self.by_step.values())


def check_fp16_growth(evidence: Evidence) -> Verdicts:
    """Warn of the value that will overflow fp16 first, if it keeps growing as it does in the run's second half."""
    sampled = sorted({x.step for x in evidence.probed(Peaks)})
    late = [x for x in sampled if 2 * x > sampled[-1]]  # the first steps are a transient, in either direction
    # A dynamic loss scale keeps gradients near the limit on purpose, and the headroom probe judges a static one.
    candidates = activation_peaks(evidence) + ([] if uses_loss_scale(evidence) else gradient_peaks(evidence))
    trends = [Sizes(x.place, {step: x.by_step[step] for step in late if step in x.by_step}) for x in candidates]
    growing = [(overflow, trend) for trend in trends if (overflow := _predict_overflow_step(trend.by_step))]
    if not growing:
        return
    overflow, trend = min(growing, key=lambda x: x[0])
    place = trend.place
    (first_step, first), *_, (last_step, last) = trend.by_step.items()
    seen = (
        f"The result of {describe_place(place, evidence)} grows from {first:,.0f} at step {first_step} to {last:,.0f} "
        f"at step {last_step}, which is {percent(last / FP16_MAX)} of the largest fp16 number ({FP16_MAX:,.0f}). At "
        f"this rate it overflows near step {float(f'{overflow:.2g}'):,.0f}."
    )
    if place.phase == "backward":
        remedy = "Compute that line in fp32 or bf16, or scale the loss down."
    else:
        remedy = "Compute that line in fp32 or bf16, or rescale the value. Loss scaling does not affect a forward pass."
    yield found("non-finite", None, place.module, seen, remedy, source=place.source, severity="warning")


def _predict_overflow_step(by_step: dict[int, float]) -> float | None:
    """Extrapolate steady growth along a straight line, or as an exponential if that fits better."""
    steps, values = list(by_step), list(by_step.values())
    if len(steps) < _MIN_SAMPLES or values[-1] <= values[0]:
        return None
    logarithms = list(map(math.log, values))
    if (steadiness := statistics.correlation(steps, logarithms)) < _STEADY_CORRELATION:
        return None
    slope = statistics.linear_regression(steps, values).slope
    if slope * _HORIZON * steps[-1] <= FP16_MAX - values[-1]:
        return None
    if steadiness > statistics.correlation(steps, values):
        return steps[-1] + math.log(FP16_MAX / values[-1]) / statistics.linear_regression(steps, logarithms).slope
    return steps[-1] + (FP16_MAX - values[-1]) / slope


def activation_peaks(evidence: Evidence) -> list[Sizes]:
    """Return the peaks of the forward pass, the largest first. They include derivatives taken within that pass."""
    return _group_peaks((x.place, peaks.step, x.size) for peaks in evidence.probed(Peaks) for x in peaks.activations)


def gradient_peaks(evidence: Evidence) -> list[Sizes]:
    """Return the gradients of the applied steps, the largest first. They still include the loss scale."""
    skipped = {x.step for trace in (evidence.trace, *evidence.probe_reruns) for x in trace.records if x.skipped}
    applied = (peaks for peaks in evidence.probed(Peaks) if peaks.step not in skipped)
    return _group_peaks((x.place, peaks.step, x.size) for peaks in applied for x in peaks.gradients)


def largest_peak(sizes: list[Sizes]) -> float | None:
    return sizes[0].largest if sizes else None


def uses_loss_scale(evidence: Evidence) -> bool:
    records = evidence.trace.records
    return any(x.scaler or (x.scale or 1) > 1 or (x.loss_factor or 1) > MIN_LOSS_SCALE for x in records)


def _group_peaks(peaks: Iterator[tuple[Place, int, float]]) -> list[Sizes]:
    by_place: defaultdict[Place, dict[int, float]] = defaultdict(dict)
    for place, step, size in peaks:
        by_place[place][step] = max(size, by_place[place].get(step, 0.0))
    return sorted((Sizes(*entry) for entry in by_place.items()), key=lambda x: -x.largest)
