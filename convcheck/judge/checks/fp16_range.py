"""No value grows steadily towards fp16's largest number, where a longer run would overflow."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from convcheck.core.findings import Verdicts, found, percent
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.fp16_range import LARGEST, Sizes, activations, gradients, is_scaled
from convcheck.judge.facts.shadow import place_text
from convcheck.trace.shadow_events import Peaks, Place

_FEWEST_SAMPLES = 5
_STEADY = 0.9
"""The correlation of a value's logarithm with the step. Noise between batches rarely reaches it."""
_HORIZON = 25
"""Times the length of the run. A trend says little about anything later."""


@dataclass(frozen=True)
class _Growth:
    place: Place
    first: tuple[int, float]
    last: tuple[int, float]
    """Each is a step, and the size there."""
    overflows_at: float


def check(evidence: Evidence) -> Verdicts:
    sampled = sorted({x.step for x in evidence.probed(Peaks)})
    late = sampled[len(sampled) // 2 :]  # the first steps are a transient, in either direction
    # A dynamic scale keeps gradients near the limit on purpose, and the headroom probe judges a static one.
    candidates = activations(evidence) + ([] if is_scaled(evidence) else gradients(evidence))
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
