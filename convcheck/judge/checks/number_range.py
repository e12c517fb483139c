"""Checks that values fit the narrow ranges of fp8 and fp16."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent
from convcheck.core.formats import FP8_MANTISSA_BITS
from convcheck.judge.checks.rounding import GROSS_LOSS, place_text
from convcheck.judge.evidence import Evidence
from convcheck.trace.shadow_events import Fp8, Fp8Operand, Peaks, Place
from convcheck.trace.watch import Fp8Module

_ROUNDING = 0.43
"""Roundoffs, by which rounding moves a tensor that fits the range."""
_LASTING = 3
"""Steps in a row. A scale that is taken from earlier steps misses a sudden change, and has caught up by the next."""
Seen = tuple[int, Fp8Operand]


_FEWEST_SAMPLES = 5
_STEADY = 0.9
"""The correlation of a value's logarithm with the step. Noise between batches rarely reaches it."""
_HORIZON = 25
"""Times the length of the run. A trend says little about anything later."""


LARGEST = 65504.0
_LEAST_SCALE = 8
"""A larger factor on the loss is taken for a loss scale that the program does not report."""


def check_fp8_scales(evidence: Evidence) -> Verdicts:
    seen = [(x.step, operand) for x in evidence.probed(Fp8) for operand in x.operands]
    if evidence.precision == "fp8" and not any(operand.cast for _, operand in seen):
        yield NotChecked("scales of fp8 operands", "no cast to fp8 was seen among torch's operators")
    by_operand: dict[object, dict[int, Fp8Operand]] = defaultdict(dict)
    for step, operand in sorted(seen, key=lambda x: _lost(x[1])):  # the worst rank's stays
        if _lost(operand) > _rounding(operand):
            by_operand[operand.matmul.module, operand.matmul.phase, operand.dtype][step] = operand
    if lasting := [first for steps in by_operand.values() if (first := _first_lasting(steps))]:
        yield _finding(lasting, f" That lasts for at least {_LASTING} steps.")
    elif by_operand:
        worst = [max(steps.items(), key=lambda x: _lost(x[1])) for steps in by_operand.values()]
        gross = [x for x in worst if _lost(x[1]) > GROSS_LOSS]
        yield Suspect(_finding(gross or worst, ""), warn=bool(gross))


def _lost(operand: Fp8Operand) -> float:
    return max(operand.underflow, operand.saturation)


def _rounding(operand: Fp8Operand) -> float:
    return _ROUNDING * 2.0 ** -(FP8_MANTISSA_BITS[operand.dtype] + 1)


def _first_lasting(steps: dict[int, Fp8Operand]) -> Seen | None:
    gross = {step for step, operand in steps.items() if _lost(operand) > GROSS_LOSS}
    first = min((step for step in gross if gross >= set(range(step, step + _LASTING))), default=None)
    return None if first is None else (first, steps[first])


def _finding(hit: list[Seen], lasts: str) -> Finding:
    step, operand = min(hit, key=lambda x: (x[0], -_lost(x[1])))
    saturates, matmul = operand.saturation > operand.underflow, operand.matmul
    how, scale = ("saturation", "large") if saturates else ("underflow", "small")
    cast = replace(operand.cast or matmul, operator="It is cast", phase="forward", module=None)
    seen = (
        f"An operand of {place_text(replace(matmul, source=None, caller=None))} loses {percent(_lost(operand))} to "
        f"{how} in {operand.dtype}; rounding explains {percent(_rounding(operand))}.{lasts}"
    )
    seen += f" {place_text(cast).replace(', at', ' at', 1)}." if cast.source else ""
    remedy = f"Its scale is too {scale}. Take the scale from the tensor's largest value, and renew it at every step."
    cause = "gradient-underflow" if matmul.phase == "backward" and not saturates else "precision-loss"
    seen += more(len(hit) - 1, "operand")
    return found(cause, step, matmul.module, seen, remedy, expected=percent(_rounding(operand)), source=cast.source)


def fp8_modules(events: list[Fp8]) -> list[Fp8Module]:
    """Each module in whose own forward or backward that was, with the coarsest dtype of each."""
    dtypes: dict[tuple[str, bool], str] = {}
    operands = (operand for event in events for operand in event.operands)
    for operand in sorted(operands, key=lambda x: -FP8_MANTISSA_BITS[x.dtype]):
        if operand.matmul.module:
            dtypes[operand.matmul.module, operand.matmul.phase == "backward"] = operand.dtype
    names = sorted({name for name, _ in dtypes})
    return [Fp8Module(name, dtypes.get((name, False)), dtypes.get((name, True))) for name in names]


@dataclass(frozen=True)
class _Growth:
    place: Place
    first: tuple[int, float]
    last: tuple[int, float]
    """Each is a step, and the size there."""
    overflows_at: float


def check_fp16_growth(evidence: Evidence) -> Verdicts:
    sampled = sorted({x.step for x in evidence.probed(Peaks)})
    late = sampled[len(sampled) // 2 :]  # the first steps are a transient, in either direction
    # A dynamic scale keeps gradients near the limit on purpose, and the headroom probe judges a static one.
    candidates = activation_peaks(evidence) + ([] if uses_loss_scale(evidence) else gradient_peaks(evidence))
    growing = [growth for sizes in candidates if (growth := _growth(sizes, late))]
    if not growing:
        return
    worst = min(growing, key=lambda x: x.overflows_at)
    (first_step, first), (last_step, last) = worst.first, worst.last
    near = float(f"{worst.overflows_at:.2g}")
    seen = (
        f"A value grows towards fp16's largest number, {LARGEST:,.0f}. The result of {place_text(worst.place)}, goes "
        f"from {first:,.0f} at step {first_step} to {last:,.0f} at step {last_step}, or {percent(last / LARGEST)} of "
        f"that limit. At this rate it overflows near step {near:,.0f}."
    )
    if worst.place.phase == "backward":
        remedy = "Compute that line in fp32 or bf16, or scale the loss down."
    else:
        remedy = "Compute that line in fp32 or bf16, or rescale the value. No loss scale reaches the forward pass."
    yield found("non-finite", None, worst.place.module, seen, remedy, source=worst.place.source, severity="warning")


def _growth(sizes: Sizes, late: list[int]) -> _Growth | None:
    steps = [step for step in late if step in sizes.by_step]
    values = [sizes.by_step[step] for step in steps]
    if len(steps) < _FEWEST_SAMPLES or values[-1] <= values[0]:
        return None
    if statistics.correlation(steps, list(map(math.log, values))) < _STEADY:
        return None
    slope = statistics.linear_regression(steps, values).slope
    if slope * _HORIZON * steps[-1] <= LARGEST - values[-1]:
        return None
    overflows_at = steps[-1] + (LARGEST - values[-1]) / slope
    return _Growth(sizes.place, (steps[0], values[0]), (steps[-1], values[-1]), overflows_at)


@dataclass(frozen=True)
class Sizes:
    """The largest value that one operator produced in each sampled step, on any rank."""

    place: Place
    by_step: dict[int, float]

    @property
    def largest(self) -> float:
        return max(self.by_step.values())


def activation_peaks(evidence: Evidence) -> list[Sizes]:
    """The largest first. They include derivatives that the forward pass takes, which no loss scale multiplies."""
    return _by_place((x.place, peaks.step, x.size) for peaks in evidence.probed(Peaks) for x in peaks.activations)


def gradient_peaks(evidence: Evidence) -> list[Sizes]:
    """The largest first, as backward computes them: multiplied by the loss scale."""
    skipped = {x.step for trace in evidence.probe_reruns for x in trace.records if x.skipped}
    applied = (peaks for peaks in evidence.probed(Peaks) if peaks.step not in skipped)
    return _by_place((x.place, peaks.step, x.size) for peaks in applied for x in peaks.gradients)


def uses_loss_scale(evidence: Evidence) -> bool:
    return any(x.scaler or (x.scale or 1) > 1 or (x.loss_factor or 1) > _LEAST_SCALE for x in evidence.trace.records)


def largest_peak(sizes: list[Sizes]) -> float | None:
    return sizes[0].largest if sizes else None


def _by_place(peaks: Iterator[tuple[Place, int, float]]) -> list[Sizes]:
    found: defaultdict[Place, dict[int, float]] = defaultdict(dict)
    for place, step, size in peaks:
        found[place][step] = max(size, found[place].get(step, 0.0))
    return sorted((Sizes(*entry) for entry in found.items()), key=lambda x: -x.largest)
