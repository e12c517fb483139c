"""The signals that are measured only at an optimizer's first steps, before rounding errors compound, and their bands.

A direction signal is the distance between this run's normalised gradient or update and the reference's, estimated from
a few fixed projections. It is 0 for equal directions, 1.41 for orthogonal ones, and 2 for opposite ones. The cumulative
weight change is the sum of the absolute changes of a tensor's elements so far.
"""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from convcheck.baseline.bands import ALARM, NEGLIGIBLE_GRADIENT, Band
from convcheck.baseline.model import Baseline, Sampled
from convcheck.core.formats import FORMATS, band_format
from convcheck.trace.events import DIRECTION_STEPS, WEIGHT_CHANGE_STEPS, Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import (
    DIRECTIONS,
    GRADIENT_DIRECTION,
    UPDATE_DIRECTION,
    WEIGHT_CHANGE,
    Series,
    Signal,
    Signals,
)

Samples = dict[Signal, dict[int, Series]]
"""By signal and then by step: the projections of a direction, or a weight change as a single number."""

_DIRECTION_ALARM = 5.0
"""A direction band is this many times the twins' distance. It is below ALARM because that distance varies little."""
_NARROWEST_BAND = {GRADIENT_DIRECTION: 0.01, UPDATE_DIRECTION: 0.05}
"""Twins round only matmuls. This allows for other rounding, which most affects tiny elements that Adam scales up."""
_SIGN_FLIPS = 3
"""Adam may reverse the update of this many elements with near-zero gradients. That is too rare for twins to show."""
_REPLAY_MARGIN = math.sqrt(2)
"""Bands on a replay are this much wider, because its first updates use different batches from the twins'."""


def samples_of(trace: Trace) -> Samples:
    samples: Samples = defaultdict(dict)
    for optimizer in dict.fromkeys(record.optimizer for record in trace.records):
        applied = [x for x in trace.records if x.optimizer == optimizer and not x.skipped]
        for record in applied[:DIRECTION_STEPS]:
            for signal, direction in _directions_of(record).items():
                samples[signal].setdefault(record.step, direction)
        totals: dict[str, float] = defaultdict(float)
        for count, record in enumerate(applied[:WEIGHT_CHANGE_STEPS], 1):
            for name, change in record.travel.items():
                totals[name] += change
                # A running sum changes slowly, so it is sampled only after 1, 2, 4, ... updates, and after the last.
                if (count.bit_count() == 1 or count == len(applied)) and math.isfinite(totals[name]):
                    samples[WEIGHT_CHANGE.of(name)][record.step] = np.array([totals[name]])
    return dict(samples)


def _directions_of(record: Step) -> dict[Signal, Series]:
    least = NEGLIGIBLE_GRADIENT * math.hypot(*record.gradients.values())
    tables = {GRADIENT_DIRECTION: record.gradient_directions, UPDATE_DIRECTION: record.update_directions}
    return {
        family.of(name): np.array(projections)
        for family, table in tables.items()
        for name, projections in table.items()
        if record.gradients.get(name, 0.0) > least and any(projections) and all(map(math.isfinite, projections))
    }


def stored_samples(baseline: Baseline) -> Samples:
    return {name: dict(zip(x.steps, map(np.array, x.values), strict=True)) for name, x in baseline.early.items()}


def _distance(difference: Series) -> float:
    """Estimate the distance between two directions from the difference of their projections."""
    return float(np.sqrt(np.mean(difference**2)))


def sample_early_signals(reference: Trace, twins: dict[str, list[Trace]]) -> dict[Signal, Sampled]:
    """Return what a baseline stores: the reference's samples, and the twins' root mean square distance from them."""
    samples = samples_of(reference)
    distances = {kind: [_measure_twin(twin, reference, samples) for twin in runs] for kind, runs in twins.items()}
    result = {}
    for name, by_step in samples.items():
        spreads = {
            kind: [_stored_spread([run[name, step] for run in runs]) for step in by_step]
            for kind, runs in distances.items()
        }
        values = [[_round_for_storage(name, x) for x in sample] for sample in by_step.values()]
        result[name] = Sampled(list(by_step), values, spreads)
    return result


def _measure_twin(twin: Trace, reference: Trace, expected_samples: Samples) -> dict[tuple[Signal, int], float]:
    """Return the twin's relative distance from each of the reference's samples, or 1 where it has no such sample."""
    samples, norms, expected_norms = samples_of(twin), _norms_of(twin), _norms_of(reference)
    distances = {}
    for name, by_step in expected_samples.items():
        for step, expected in by_step.items():
            sample = samples.get(name, {}).get(step)
            if sample is None:
                distances[name, step] = 1.0
            elif name.family == WEIGHT_CHANGE:
                distances[name, step] = float(abs(sample[0] / expected[0] - 1) if expected[0] else sample[0] > 0)
            else:
                # In a tensor of one or two elements, noise changes only the norm until it flips a sign. Count both.
                norm_error = norms[name, step] / expected_norms[name, step] - 1
                distances[name, step] = math.hypot(_distance(sample - expected), norm_error)
    return distances


def _norms_of(trace: Trace) -> dict[tuple[Signal, int], float]:
    return {
        (family.of(name), record.step): norm
        for record in reversed(trace.records)
        if record.gradient_directions
        for family, norms in ((GRADIENT_DIRECTION, record.gradients), (UPDATE_DIRECTION, record.updates))
        for name, norm in norms.items()
    }


def _stored_spread(distances: list[float]) -> float:
    return round_spread(math.hypot(*distances) / math.sqrt(len(distances)))


def round_spread(spread: float) -> float:
    """Round to the two digits that a baseline stores."""
    return float(f"{spread:.2g}")


def _round_for_storage(name: Signal, value: float) -> float:
    """Round to a tenth of the narrowest band."""
    return float(f"{value:.5g}") if name.family == WEIGHT_CHANGE else round(float(value), 3)


def direction_errors(samples: Samples, centre: Samples) -> Samples:
    """Subtract the centre's projections from those of each direction."""
    return {
        name: {step: x - centre[name][step] for step, x in by_step.items() if step in centre[name]}
        for name, by_step in samples.items()
        if name.family in DIRECTIONS and name in centre
    }


def early_signals(samples: Samples, centre: Samples, steps: int, along: Samples | None = None) -> Signals:
    """Turn samples into signals.

    A rerun confirms a wrong direction only if it errs in the same way. For such a rerun, `along` holds the errors of
    the case's own run, and the rerun's errors are projected onto them.
    """
    signals: Signals = defaultdict(lambda: np.full(steps, np.nan))
    for name, by_step in direction_errors(samples, centre).items():
        for step, error in by_step.items():
            axis = (along or {}).get(name, {}).get(step, error)
            if 1 <= step <= steps:
                signals[name][step - 1] = np.mean(error * axis) / _distance(axis) if axis.any() else 0.0
    for name, by_step in samples.items():
        for step, change in by_step.items():
            if name.family == WEIGHT_CHANGE and 1 <= step <= steps:
                signals[name][step - 1] = change[0]
    return dict(signals)


def early_bands(baseline: Baseline, precision: str, replay: Samples | None = None) -> dict[Signal, Band]:
    """Return the early signals' bands. A replay's nth applied step uses the spread of the reference's nth step."""
    kind = band_format(precision, baseline.precision)
    spreads = {name: x.spreads[kind] for name, x in baseline.early.items() if kind in x.spreads}
    medians = _median_spreads(spreads)
    sizes = baseline.reference.sizes
    bands = {}
    for name, by_step in (stored_samples(baseline) if replay is None else replay).items():
        if name not in spreads:
            continue
        centre, width = np.full((2, baseline.steps), np.nan)
        for index, (step, spread) in enumerate(zip(by_step, spreads[name], strict=False)):
            if not 1 <= step <= baseline.steps:
                continue
            # Among a thousand tensors, some have twins that agree by luck.
            spread = max(spread, medians[name.family, index] / 2) * (1 if replay is None else _REPLAY_MARGIN)
            if name.family == WEIGHT_CHANGE:
                centre[step - 1] = by_step[step][0]
                width[step - 1] = ALARM * max(spread, FORMATS[kind].roundoff) * centre[step - 1]
            else:
                flipped_share = _SIGN_FLIPS / sizes.get(str(name.subject), 1) if name.family == UPDATE_DIRECTION else 0
                least = max(_NARROWEST_BAND[name.family], 2 * math.sqrt(flipped_share))
                centre[step - 1], width[step - 1] = 0.0, max(_DIRECTION_ALARM * spread, least)
        bands[name] = linear_band(centre, width)
    return bands


def _median_spreads(spreads: dict[Signal, list[float]]) -> dict[tuple[Signal, int], float]:
    """Return the median over all tensors, for each family and sample index."""
    grouped = defaultdict(list)
    for name, values in spreads.items():
        for index, value in enumerate(values):
            grouped[name.family, index].append(value)
    return {key: float(np.median(values)) for key, values in grouped.items()}


def linear_band(centre: Series, width: Series) -> Band:
    """Return a band that reaches `width` to each side of `centre`.

    A `Band` is logarithmic above its threshold and linear below it, so the threshold is set far above these values.
    """
    width = np.maximum(width, 1e-20)
    threshold = 1e3 * (centre + width)
    return Band(np.arcsinh(centre / threshold), width / threshold / ALARM, threshold)
