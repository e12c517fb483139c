"""Each operand of an fp8 matmul has a scale that fits it into the format's range."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent
from convcheck.core.formats import FP8_MANTISSA_BITS
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.shadow import GROSS_LOSS, place_text
from convcheck.trace.shadow_events import Fp8, Fp8Operand

_ROUNDING = 0.43
"""Roundoffs, by which rounding moves a tensor that fits the range."""
_LASTING = 3
"""Steps in a row. A scale that is taken from earlier steps misses a sudden change, and has caught up by the next."""
Seen = tuple[int, Fp8Operand]


def check(evidence: Evidence) -> Verdicts:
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
