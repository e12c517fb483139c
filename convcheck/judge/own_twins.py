"""Twins for one case, where the baseline has none that round as it does."""

from __future__ import annotations

from pathlib import Path

from convcheck.baseline.build import with_twins
from convcheck.baseline.half_weights import starts_on_grid
from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import some
from convcheck.core.formats import band_format
from convcheck.judge import record
from convcheck.judge.checks.number_range import fp8_modules
from convcheck.judge.checks.precision import describe_unobserved_work, infer_precision, work_shares
from convcheck.judge.evidence import Evidence
from convcheck.judge.follow_ups import ShadowRerun, Standing, followed_up, twin_variations
from convcheck.judge.jobs import AS_IT_IS, Variation
from convcheck.judge.reruns import Reruns
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.shadow_events import Fp8
from convcheck.trace.watch import Fp8Module, TwinId

_IN_NO_MODULE = "that is in no module"


def grid_may_explain(standing: Standing) -> bool:
    """Whether it fails by the bands alone, and only once weights that started on a half-precision grid have moved."""
    evidence, diagnosis = standing.evidence, standing.diagnosis
    if diagnosis.fails_exactly or not evidence.comparison.first or not evidence.trace.applied:
        return False
    by_bands = any(traits(x.cause).from_bands for x in diagnosis.failures)
    is_late = evidence.comparison.first.step > evidence.trace.applied[0].step
    return by_bands and is_late and starts_on_grid(evidence.trace, evidence.precision)


def modules_in_fp8(reruns: Reruns, evidence: Evidence) -> list[Fp8Module]:
    """Of a case that declares fp8. Its shadow step tells."""
    if evidence.precision != "fp8" or not evidence.trace.applied:
        return []
    shadowed = followed_up(reruns, evidence, [ShadowRerun()]).evidence
    if reason := next((x.problem for x in shadowed.reruns if x.problem), None):
        raise RunError(f"Its eager rerun, which shows where it multiplies in fp8, did not finish. {reason}")
    modules = fp8_modules(shadowed.probed(Fp8))
    if not modules and (
        hidden := describe_unobserved_work(shadowed) or ("fp8" in infer_precision(evidence.ranks) and _IN_NO_MODULE)
    ):
        raise RunError(f"convcheck cannot judge it: its twins must round where it multiplies in fp8, and {hidden}.")
    return modules


def use_own_twins(reruns: Reruns, fp8: list[Fp8Module], on_grid: bool) -> list[Path]:
    """From now on the case's bands are theirs. Returns the folder of today's reference, and then those of the twins."""
    kind, reference = band_format(reruns.case.precision), reruns.jobs.suite.reference
    reruns.twin = TwinId(kind, 0, on_grid, fp8)
    twins = twin_variations(reruns.twin, record.TWINS)
    progress, suite = reruns.jobs.progress, reruns.jobs.suite.name
    progress.making_twins(suite, "fp8" if fp8 else kind, len(twins))

    def run(variation: Variation) -> Run:
        made = reruns.run("twin" if variation.twin else "reference", variation, reference)
        if variation.twin:
            progress.recorded_one(suite)
        return made

    runs = reruns.jobs.machine.map(run, [AS_IT_IS, *twins])
    if reason := next(filter(None, map(find_run_error, runs)), None):
        raise RunError(f"It needs twins that round as it does, and a run of the reference did not finish. {reason}")
    if fp8 and "fp8" not in work_shares(runs[-1].ranks[0].records):
        raise RunError(
            f"convcheck cannot judge it: it multiplies in fp8 in {some([x.name for x in fp8], 3)}, and the reference "
            "has no matmul in a module of such a name for its twins to round."
        )
    reruns.baseline = with_twins(reruns.baseline, kind, runs[0].ranks, [x.ranks for x in runs[1:]])
    return [x.folder for x in runs]
