"""Bands for what only the first steps give: how far each gradient and update is turned, and how far weights travel."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from convcheck.baseline.bands import ALARM, Band
from convcheck.baseline.model import Baseline, Sampled
from convcheck.core.formats import FORMATS, band_format
from convcheck.trace.early import Samples, samples_of, turn
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT_TURN, TRAVEL, TURNS, UPDATE_TURN, Series, Signal, Signals

TURN_ALARM = 5.0
"""Times the twins' distance from the reference. A distance over many projections scatters far less than one number."""
LEAST_TURN = {GRADIENT_TURN: 0.01, UPDATE_TURN: 0.05}
"""Twins round only matmuls. Adam gives full weight to the smallest elements, in which other roundings show most."""
_FLIPS = 3
"""Elements that Adam may move the other way, since their gradient is near zero. That is too rare for twins to show."""
_REPLAY_MARGIN = math.sqrt(2)
"""A replay's first updates are on other batches than the twins' were."""


def sampled(reference: Trace, twins: dict[str, list[Trace]]) -> dict[Signal, Sampled]:
    """The reference's samples, with the root mean square of each format's twins' distances from them."""
    own = samples_of(reference)
    distances = {kind: [_distances(twin, reference, own) for twin in runs] for kind, runs in twins.items()}
    found = {}
    for name, by_step in own.items():
        spreads = {
            kind: [_root_mean_square([run[name, step] for run in runs]) for step in by_step]
            for kind, runs in distances.items()
        }
        values = [[_stored(name, x) for x in sample] for sample in by_step.values()]
        found[name] = Sampled(list(by_step), values, spreads)
    return found


def _distances(twin: Trace, reference: Trace, own: Samples) -> dict[tuple[Signal, int], float]:
    """As shares. A twin that has no sample where the reference has one is wholly elsewhere."""
    samples, sizes, own_sizes = samples_of(twin), _sizes(twin), _sizes(reference)
    found = {}
    for name, by_step in own.items():
        for step, expected in by_step.items():
            seen = samples.get(name, {}).get(step)
            if seen is None:
                found[name, step] = 1.0
            elif name.family == TRAVEL:
                found[name, step] = float(abs(seen[0] / expected[0] - 1)) if expected[0] else float(seen[0] > 0)
            else:
                # Noise hardly turns a tensor of one or two elements, until it flips it. The size shows that noise.
                resized = sizes[name, step] / own_sizes[name, step] - 1
                found[name, step] = math.hypot(turn(seen - expected), resized)
    return found


def _sizes(trace: Trace) -> dict[tuple[Signal, int], float]:
    return {
        (family.of(name), record.step): size
        for record in reversed(trace.records)
        if record.gradient_directions
        for family, norms in ((GRADIENT_TURN, record.gradients), (UPDATE_TURN, record.updates))
        for name, size in norms.items()
    }


def _root_mean_square(values: list[float]) -> float:
    return float(f"{math.hypot(*values) / math.sqrt(len(values)):.2g}")


def _stored(name: Signal, value: float) -> float:
    """Rounded ten times more finely than the narrowest band."""
    return float(f"{value:.5g}") if name.family == TRAVEL else round(float(value), 3)


def stored_samples(baseline: Baseline) -> Samples:
    return {name: dict(zip(x.steps, map(np.array, x.values), strict=True)) for name, x in baseline.early.items()}


def gaps(samples: Samples, centre: Samples) -> Samples:
    """Each direction less the centre's."""
    return {
        name: {step: x - centre[name][step] for step, x in by_step.items() if step in centre[name]}
        for name, by_step in samples.items()
        if name.family in TURNS and name in centre
    }


def early_signals(samples: Samples, centre: Samples, steps: int, along: Samples | None = None) -> Signals:
    """With another run's gaps as `along`, a turn counts only as far as it goes the same way as that run's."""
    found: Signals = defaultdict(lambda: np.full(steps, np.nan))
    for name, by_step in gaps(samples, centre).items():
        for step, gap in by_step.items():
            way = (along or {}).get(name, {}).get(step, gap)
            if 1 <= step <= steps:
                found[name][step - 1] = np.mean(gap * way) / turn(way) if way.any() else 0.0
    for name, by_step in samples.items():
        for step, travelled in by_step.items():
            if name.family == TRAVEL and 1 <= step <= steps:
                found[name][step - 1] = travelled[0]
    return dict(found)


def early_bands(baseline: Baseline, precision: str, replay: Samples | None = None) -> dict[Signal, Band]:
    """With a replay, its first applied steps have the spread of the reference's."""
    kind = band_format(precision)
    spreads = {name: x.spreads[kind] for name, x in baseline.early.items() if kind in x.spreads}
    typical = _typical(spreads)
    sizes = {name: max(math.prod(tensor.shape), 1) for name, (_, tensor) in baseline.reference.tensors.items()}
    found = {}
    for name, by_step in (stored_samples(baseline) if replay is None else replay).items():
        centre, room = np.full((2, baseline.steps), np.nan)
        for at, (step, spread) in enumerate(zip(by_step, spreads.get(name, []), strict=False)):
            if not 1 <= step <= baseline.steps:
                continue
            # Among a thousand tensors, some have twins that agree by luck.
            spread = max(spread, typical[name.family, at] / 2) * (1 if replay is None else _REPLAY_MARGIN)
            if name.family == TRAVEL:
                centre[step - 1] = by_step[step][0]
                room[step - 1] = ALARM * max(spread, FORMATS[kind].roundoff) * centre[step - 1]
            else:
                flips = 2 * math.sqrt(_FLIPS / sizes.get(str(name.subject), 1)) if name.family == UPDATE_TURN else 0.0
                centre[step - 1], room[step - 1] = 0.0, max(TURN_ALARM * spread, LEAST_TURN[name.family], flips)
        if name in spreads:
            found[name] = linear_band(centre, room)
    return found


def _typical(spreads: dict[Signal, list[float]]) -> dict[tuple[Signal, int], float]:
    alike = defaultdict(list)
    for name, values in spreads.items():
        for at, value in enumerate(values):
            alike[name.family, at].append(value)
    return {key: float(np.median(values)) for key, values in alike.items()}


def linear_band(centre: Series, room: Series) -> Band:
    """One that reaches `room` to either side. Its knee lies so far out that no value meets the logarithm."""
    room = np.maximum(room, 1e-20)
    knee = 1e3 * (centre + room)
    return Band(np.arcsinh(centre / knee), room / knee / ALARM, knee)
