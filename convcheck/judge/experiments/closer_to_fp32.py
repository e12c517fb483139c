"""Finds out whether a case or its low-precision reference is closer to fp32.

Such a reference is not the truth, so a case can leave its bands by being more exact. The reference, forced into fp32,
decides between the two.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from convcheck.baseline.early import direction_errors, samples_of
from convcheck.core.findings import percent
from convcheck.core.results import Note, NoteKind
from convcheck.judge.checks.kernels import describe_different_dropout_kernels
from convcheck.judge.checks.precision import is_really_fp32
from convcheck.judge.checks.reproducibility import final_weights
from convcheck.judge.evidence import Purpose, Rerun
from convcheck.judge.experiments.reruns import in_fp32, rerun_in_fp32
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import UNCHANGED, UNPROBED
from convcheck.judge.replay_plan import replay_plan
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import ReplayedStep
from convcheck.trace.signals import GRADIENT_DIRECTION

_CLEARLY_CLOSER = 1.5
"""An error must be this many times smaller than the other, because each is estimated from a few projections."""


class CloserToFp32(Experiment):
    """Says which of the two is closer to fp32, and excuses a case that leaves its bands by being closer."""

    def is_needed(self, investigation: Investigation) -> bool:
        evidence = investigation.evidence
        if evidence.reference_precision == "fp32" or not evidence.has_twins or not evidence.trace.applied:
            return False
        if investigation.diagnosis.fails_without_bands or evidence.why_no_bands:
            return False
        is_judged_by_fp32 = evidence.reference_skips and evidence.replay is not None
        has_other_batches = evidence.noise is not None and evidence.noise.batches
        weights = final_weights(evidence.ranks)
        is_identical = bool(weights) and weights == final_weights([evidence.reference])
        return not (is_judged_by_fp32 or has_other_batches or is_identical)

    def run(self, investigation: Investigation) -> None:
        evidence = investigation.evidence
        exact = _run_reference_in_fp32(investigation, replay_plan(evidence, investigation.replays_overflows))
        reference = evidence.rerun(Purpose.REPLAY) or investigation.rerun(
            Purpose.REFERENCE, UNCHANGED, investigation.jobs.suite.reference
        )
        if exact is None or reference.problem:
            _set_note(investigation, "closer", "The reference could not be run in fp32 to tell which is closer to it.")
            return
        investigation.add(exact)
        conclusion, errors = compare_errors(evidence.trace, merged(reference.ranks), merged(exact.ranks))
        if evidence.comparison.departures and self._is_more_exact(investigation, reference, exact):
            investigation.evidence = replace(investigation.evidence, confirmed=[])
            investigation.add()
            why = "This case differs from the reference by more than rounding explains, and is closer to fp32"
            _set_note(investigation, "excused", f"{why}{errors}")
        elif conclusion and evidence.precision != "fp32":
            _set_note(investigation, "closer", f"{conclusion}{errors}")

    def _is_more_exact(self, investigation: Investigation, reference: Rerun, exact: Rerun) -> bool:
        score = investigation.evidence.comparison_of
        own = score(Rerun(Purpose.REPEAT, investigation.evidence.ranks, replay=exact))
        if own.band_used >= score(replace(reference, replay=exact)).band_used:
            return False
        if not own.departures:
            return True
        # The case may have removed only one of the reference's errors. But a bug could hide behind a larger error too,
        # and would remain in fp32.
        forced, unskipped = rerun_in_fp32(investigation), _run_reference_in_fp32(investigation, [])
        return bool(forced and unskipped and not score(replace(forced, replay=unskipped)).departures)


def _run_reference_in_fp32(investigation: Investigation, plan: list[ReplayedStep]) -> Rerun | None:
    stored = [investigation.evidence.reference]
    reference, variation = in_fp32(investigation.jobs.suite.reference, stored, replace(UNPROBED, replay=plan))
    rerun = investigation.rerun(Purpose.REFERENCE_IN_FP32, variation, reference)
    if rerun.problem or not is_really_fp32(rerun.ranks):
        return None
    return None if describe_different_dropout_kernels(investigation.evidence.trace, merged(rerun.ranks)) else rerun


def _set_note(investigation: Investigation, kind: NoteKind, text: str) -> None:
    """Replace any earlier note, since the experiments start again whenever the bands change."""
    others = [x for x in investigation.notes if x.kind not in ("closer", "excused")]
    investigation.notes[:] = [*others, Note(kind, text)]


def compare_errors(case: Trace, reference: Trace, exact: Trace) -> tuple[str | None, str]:
    """Say which run is closer to `exact`, and give the rest of that sentence. The first gradient is free of chaos."""
    measures = {"first gradient": _measure_gradient_error, "loss": _measure_loss_error}
    errors = {name: (measure(case, exact), measure(reference, exact)) for name, measure in measures.items()}
    errors = {name: pair for name, pair in errors.items() if math.isfinite(sum(pair))}
    if not errors:
        return None, "."
    deciding, (own, other) = next(iter(errors.items()))
    if _CLEARLY_CLOSER * own < other:
        conclusion = "This case is closer to fp32 than the reference"
    elif _CLEARLY_CLOSER * other < own:
        conclusion = "The reference is closer to its own fp32 run than this case is"
    else:
        conclusion = "This case is about as close to fp32 as the reference"
    sizes = (f"{percent(x)} in the {name} (the reference's is {percent(y)})" for name, (x, y) in errors.items())
    return f"{conclusion}, judged by the {deciding}", f". The case's error is {' and '.join(sizes)}."


def _measure_gradient_error(trace: Trace, exact: Trace) -> float:
    """Return the relative error of the first applied gradient, over the tensors that both runs have."""
    first, expected = trace.applied[0], exact.applied[0]
    directions = direction_errors(samples_of(trace), samples_of(exact))
    error = size = 0.0
    for name, exact_norm in expected.gradients.items():
        if (turn := directions.get(GRADIENT_DIRECTION.of(name), {}).get(expected.step)) is not None:
            norm = first.gradients[name]
            error += (norm - exact_norm) ** 2 + norm * exact_norm * float(np.mean(turn**2))
            size += exact_norm**2
    return math.sqrt(error / size) if size else math.nan


def _measure_loss_error(trace: Trace, exact: Trace) -> float:
    """Return the relative error of the loss curve, as a root mean square over the steps."""
    pairs = zip(trace.steps, exact.steps, strict=False)
    losses = [(x.loss, y.loss) for x, y in pairs if x.loss is not None and y.loss is not None and not x.skipped]
    size = math.hypot(*(y for _, y in losses))
    return math.hypot(*(x - y for x, y in losses)) / size if size else math.nan
