"""Twins for one case, which round as it does where the baseline's twins do not."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from convcheck.baseline.build import with_twins
from convcheck.causes import traits
from convcheck.errors import RunError
from convcheck.facts.half_weights import starts_on_grid
from convcheck.formats import band_format
from convcheck.judge import record
from convcheck.judge.follow_ups import Standing
from convcheck.judge.jobs import AS_IT_IS, UNPROBED
from convcheck.judge.reruns import Reruns
from convcheck.judge.run_errors import problem
from convcheck.trace.watch import TwinId


def grid_may_explain(standing: Standing) -> bool:
    """Whether it fails by the bands alone, and only once weights that started on a half-precision grid have moved."""
    evidence, diagnosis = standing.evidence, standing.diagnosis
    if diagnosis.fails_exactly or not evidence.comparison.first or not evidence.trace.applied:
        return False
    by_bands = any(traits(x.cause).from_bands for x in diagnosis.failures)
    is_late = evidence.comparison.first.step > evidence.trace.applied[0].step
    return by_bands and is_late and starts_on_grid(evidence.trace, evidence.precision)


def use_own_twins(reruns: Reruns, on_grid: bool) -> list[Path]:
    """From now on the case's bands are theirs. Returns the folder of today's reference, and then those of the twins."""
    kind, reference = band_format(reruns.case.precision), reruns.jobs.suite.reference
    twins = [replace(UNPROBED, twin=TwinId(kind, index, on_grid)) for index in range(record.TWINS)]
    runs = reruns.jobs.machine.map(
        lambda x: reruns.run("twin" if x.twin else "reference", x, reference), [AS_IT_IS, *twins]
    )
    if reason := next(filter(None, map(problem, runs)), None):
        raise RunError(f"It needs twins that round as it does, and a run of the reference did not finish. {reason}")
    reruns.baseline = with_twins(reruns.baseline, kind, runs[0].ranks, [run.ranks for run in runs[1:]])
    return [run.folder for run in runs]
