"""Measures how far identical runs of a program differ, and says what that costs.

Such noise comes from kernels that add with atomics, or from a seed that convcheck cannot set, such as the time. If the
reference has it, the twins' spread already includes it, as each twin is a separate run. Noise that only a case has is
measured in repeats of that case, and widens its bands (`Evidence.widening`).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from convcheck.baseline.bands import ALARM, MOST_WIDENING, Band, linear_thresholds
from convcheck.baseline.calibration import calibrated, find_weight_dependent_inputs, start_differently
from convcheck.baseline.model import Baseline, Noise
from convcheck.core.findings import percent
from convcheck.core.results import Note
from convcheck.judge.checks.reproducibility import first_difference
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import NONDETERMINISTIC
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, LOSS, RATIO, UPDATE, Series, Signal, Signals, signals_of


def measure_noise(ranks: list[Trace], other_ranks: list[Trace]) -> Noise | None:
    """Compare two runs of one job. Return None if they agree in every bit."""
    if (difference := first_difference(ranks, other_ranks)) is None:
        return None
    trace, other = merged(ranks), merged(other_ranks)
    steps = min(len(trace.steps), len(other.steps))
    signals, other_signals = signals_of([trace], steps), signals_of([other], steps)
    weights = start_differently(trace, other)
    return Noise(
        step=max(difference[0], 1),
        what="the starting weights" if weights else difference[1],
        loss=_relative_difference(signals, other_signals, LOSS),
        gradient=_relative_difference(signals, other_signals, GRADIENT),
        batches=bool(find_weight_dependent_inputs(trace, [other])),
    )


def with_noise(baseline: Baseline, reference: list[Trace], repeat: list[Trace]) -> Baseline:
    """Record how a second run of the reference differs, and stop comparing exactly whatever it did not repeat."""
    if (noise := measure_noise(reference, repeat)) is None:
        return baseline
    return replace(baseline, noise=noise, reference=calibrated(baseline.reference, merged(reference), [merged(repeat)]))


def _relative_difference(signals: Signals, other: Signals, name: Signal) -> float:
    if name not in signals or name not in other:
        return 0.0
    threshold = linear_thresholds({name: signals[name]})[name]
    return float(
        f"{_root_mean_square(np.arcsinh(signals[name] / threshold) - np.arcsinh(other[name] / threshold)):.2g}"
    )


def _root_mean_square(values: Series) -> float:
    present = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(present**2))) if present.size else 0.0


def notes_on_noise(evidence: Evidence) -> Iterator[Note]:
    if operators := evidence.trace.notes.get(NONDETERMINISTIC):
        yield Note("noise", f"torch has no deterministic kernel for {operators}, so convcheck ran the usual one.")
    if noise := evidence.noise:
        runs = f"Two identical {evidence.reference_precision} runs"
        yield Note("noise", f"{runs} differ {noise}. The checks within one step lose nothing by that.")
        if cost := _describe_cost(noise, evidence.comparison.bands):
            yield Note("noise", f"The {evidence.precision} bands include this noise. {cost}")
    repeats = (measure_noise(evidence.ranks, x.ranks) for x in reversed(evidence.reruns) if x.purpose is Purpose.NOISE)
    if evidence.widening and (own := next(filter(None, repeats), None)):
        widest = min(max(x.max() for x in evidence.widening.values()), MOST_WIDENING)
        bands = evidence.comparison.bands
        widened = f"That widens {len(evidence.widening)} of its {len(bands)} bands, by up to {widest:.1f} times."
        yield Note("noise", f"Identical runs of this case differ {own}. {widened}{_describe_limits(bands)}")


def _describe_cost(noise: Noise, bands: dict[Signal, Band]) -> str | None:
    """Give the noise's share of the bands' width, and the smallest errors that the bands still show."""
    measured = {name: size for name, size in ((LOSS, noise.loss), (GRADIENT, noise.gradient)) if name in bands}
    if not measured:
        return None
    # The difference of two runs varies sqrt(2) times as much as one run does.
    share = max(size / np.sqrt(2) / _root_mean_square(bands[name].sigma) for name, size in measured.items())
    width = "less than 1%" if share < 0.01 else f"about {percent(min(share, 1.0))}"
    return f"By those two runs, it makes up {width} of their width.{_describe_limits(bands)}"


def _describe_limits(bands: dict[Signal, Band]) -> str:
    limits = []
    if LOSS in bands and (margins := _margins(bands[LOSS])).size:
        limits.append(f"a loss that is {_describe_excess(float(np.median(margins)))} at a typical step")
    if firsts := [x[0] for name in (UPDATE, RATIO) if name in bands and (x := _margins(bands[name])).size]:
        limits.append(f"a first update that is {_describe_excess(min(firsts))}")
    return f" To leave them takes {', or '.join(limits)}." if limits else ""


def _describe_excess(margin: float) -> str:
    if margin < 1:
        return f"{percent(margin)} too large"
    return f"{1 + margin:.1f} times too large" if margin < 9 else "more than 10 times too large"


def _margins(band: Band) -> Series:
    """Return the distance from the band's centre to its top as a share of the centre, at the steps that have a band."""
    centre = band.at(0)
    present = np.abs(centre) > 0
    margins: Series = (band.at(ALARM) - centre)[present] / np.abs(centre[present])
    return margins
