"""What is measured only at an optimizer's first steps, before chaos sets in: directions, and how far weights travel."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from convcheck.trace.events import DIRECTION_STEPS, TRAVEL_STEPS, Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT_TURN, TRAVEL, UPDATE_TURN, Series, Signal

Samples = dict[Signal, dict[int, Series]]
"""By signal, then by step: the projections of a direction, or a single number."""

_NEGLIGIBLE = 1e-4
"""Of the whole gradient. Less is what is left of a cancellation, as in a bias before BatchNorm, and points anywhere."""


def samples_of(trace: Trace) -> Samples:
    found: Samples = defaultdict(dict)
    for optimizer in dict.fromkeys(record.optimizer for record in trace.records):
        applied = [x for x in trace.records if x.optimizer == optimizer and not x.skipped]
        for record in applied[:DIRECTION_STEPS]:
            for signal, direction in _directions(record).items():
                found[signal].setdefault(record.step, direction)
        travelled: dict[str, float] = defaultdict(float)
        for count, record in enumerate(applied[:TRAVEL_STEPS], 1):
            for name, distance in record.travel.items():
                travelled[name] += distance
                # A sum changes slowly, so it is kept only each time that the count doubles.
                if (count.bit_count() == 1 or count == len(applied)) and math.isfinite(travelled[name]):
                    found[TRAVEL.of(name)][record.step] = np.array([travelled[name]])
    return dict(found)


def _directions(record: Step) -> dict[Signal, Series]:
    least = _NEGLIGIBLE * math.hypot(*record.gradients.values())
    return {
        family.of(name): np.array(projections)
        for family, table in ((GRADIENT_TURN, record.gradient_directions), (UPDATE_TURN, record.update_directions))
        for name, projections in table.items()
        if record.gradients.get(name, 0.0) > least and any(projections) and all(map(math.isfinite, projections))
    }


def turn(gap: Series) -> float:
    """From the difference of two directions' projections, the distance between them: 0 to 2, and 1.41 if unrelated."""
    return float(np.sqrt(np.mean(gap**2)))
