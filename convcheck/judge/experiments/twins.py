"""Experiments that make twins: runs with a format's rounding error added, which show what rounding alone can do."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from convcheck.baseline.build import with_twins
from convcheck.baseline.comparison import Departure
from convcheck.baseline.few_twins import FewTwins
from convcheck.baseline.half_weights import starts_on_grid
from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.results import Note
from convcheck.judge import record
from convcheck.judge.checks.format_cost import (
    LossTail,
    higher_final_losses,
    rerun_losses,
    twins_end_worse,
    worse_final_losses,
)
from convcheck.judge.checks.number_range import fp8_modules
from convcheck.judge.checks.precision import describe_unobserved_work, infer_precision, work_shares
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import UNCHANGED, UNPROBED, Variation
from convcheck.judge.replay_plan import replay_plan
from convcheck.judge.twin_forks import TwinForks, may_fork_twins
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.run_plan import Fp8Module, TwinId
from convcheck.trace.shadow_events import Fp8

FIRST_TWINS = 2
"""`check` starts with this many twins. One would be too few to estimate the bands that the report draws."""
_RERUNS_AT_ONCE, _CONFIRMING_RERUNS = 3, 6
"""A ReLU whose input is almost zero flips in about half of the reruns, so three of them may all agree by chance."""
_FP32_TWINS = 4


class MissingTwins(Experiment):
    """Makes twins for a case whose format the baseline has none for. An fp8 case always needs its own."""

    def is_needed(self, investigation: Investigation) -> bool:
        evidence = investigation.evidence
        if evidence.has_twins:
            return _needs_fp8_twins(evidence) or _stored_twins_round_too_much(investigation)
        # Twins cost more than everything else, so they are made only if they can change the verdict.
        return not investigation.diagnosis.is_decided

    def run(self, investigation: Investigation) -> None:
        jobs, evidence, twin = investigation.jobs, investigation.evidence, investigation.twin
        baseline = evidence.required_baseline
        if not evidence.has_twins:
            hide = jobs.suite.secrets.hidden_in_prose
            so_far = [x.with_text(hide) for x in investigation.diagnosis.reportable_before_twins]
            jobs.progress.found(jobs.suite.name, investigation.case.name, so_far)
        elif _needs_fp8_twins(evidence) and diagnose(replace(evidence, baseline=baseline.without_bands())).is_decided:
            investigation.use_baseline(baseline.without_bands())  # its bands are too narrow for fp8
            return
        if fp8 := _find_fp8_modules(evidence):
            twin, difference = replace(twin, fp8=fp8), f"fp8 rounding in {evidence.modules_text([x.name for x in fp8])}"
        elif evidence.has_twins and twin.exact:
            difference = f"no rounding in {evidence.modules_text(twin.exact)}, which this case runs in fp32"
        elif evidence.has_twins:
            return
        else:
            difference = f"{twin.format} rounding"
        use_own_twins(investigation, twin, FIRST_TWINS if baseline.is_on_demand else None)
        investigation.notes.append(_own_twins_note(investigation, difference))
        # A refresh stores only the formats of the suite's cases, and `fix` may try a case in another one.
        is_storable = not baseline.is_on_demand and twin.format in record.formats_of(jobs.suite, baseline.precision)
        if is_storable and not evidence.has_twins:
            made = f"The baseline has no {twin.format} twins, so this run made them."
            jobs.machine.notice(f"{made} To store them, run: {jobs.suite.refresh_command}")


def _stored_twins_round_too_much(investigation: Investigation) -> bool:
    """Whether rounding harms the baseline's twins, perhaps in a module that the case runs in fp32."""
    if not investigation.twin.exact or investigation.diagnosis.is_decided:
        return False
    return bool(investigation.case.keep_fp32) or twins_end_worse(investigation.evidence)


class HalfWeightTwins(Experiment):
    """Makes twins whose weights start as half-precision numbers, for a case whose weights do.

    Equal updates to such weights all round the same way, which the baseline's twins do not show. That effect can
    only explain a departure from the bands after the first update.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        evidence, diagnosis = investigation.evidence, investigation.diagnosis
        if diagnosis.fails_without_bands or not evidence.comparison.first or not evidence.trace.applied:
            return False
        fails_by_bands = any(traits(x.cause).from_bands for x in diagnosis.failures)
        is_after_update = evidence.comparison.first.step > evidence.trace.applied[0].step
        return fails_by_bands and is_after_update and starts_on_grid(evidence.trace, evidence.precision)

    def run(self, investigation: Investigation) -> None:
        use_own_twins(investigation, replace(investigation.twin, on_grid=True))
        investigation.notes.append(_own_twins_note(investigation, f"weights in {investigation.twin.format}"))


class FinalLoss(Experiment):
    """Finds out whether a case ends above fp32's loss because of its format, or because the reference was lucky.

    The fp32 twins measure how much fp32 runs vary. Each has the format's rounding for only the first quarter of the
    updates, because a change in fp32's last bit would not grow to that variation in so few steps.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        evidence = investigation.evidence
        if "precision-loss" in evidence.intended or not evidence.trace.applied or not self._worse_losses(evidence):
            return False
        return not investigation.diagnosis.fails_without_bands and not investigation.diagnosis.costs_too_much

    def run(self, investigation: Investigation) -> None:
        applied, twin = investigation.evidence.trace.applied, investigation.twin
        until = applied[max(len(applied) // 4 - 1, 0)].step
        self._add_twins(investigation, Purpose.FP32_TWIN, replace(twin, on_grid=False, until=until), _FP32_TWINS)
        evidence = investigation.evidence
        if any(
            x.separates([], rerun_losses(evidence, Purpose.FP32_TWIN, x.signal)) for x in self._worse_losses(evidence)
        ):
            # A baseline stores only the mean and spread of its twins, and the check needs each twin's curve.
            self._add_twins(investigation, Purpose.TWIN, twin, record.TWINS)

    def _worse_losses(self, evidence: Evidence) -> list[LossTail]:
        return [x for x in worse_final_losses(evidence) if not x.has_converged]

    def _add_twins(self, investigation: Investigation, purpose: Purpose, first: TwinId, count: int) -> None:
        jobs, plan = investigation.jobs, replay_plan(investigation.evidence)
        variations = [replace(x, replay=plan) for x in _twin_variations(first, count)]
        investigation.add(
            *jobs.machine.map(lambda x: investigation.rerun(purpose, x, jobs.suite.reference), variations)
        )


class ConfirmDeparture(Experiment):
    """Reruns a case that left its bands with different rounding, to distinguish a fault from chance."""

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.evidence.comparison.first is not None and not investigation.diagnosis.fails_without_bands

    def run(self, investigation: Investigation) -> None:
        evidence, first = investigation.evidence, investigation.evidence.comparison.first
        assert first is not None
        # A real fault is confirmed at its first step, which is usually early, so short reruns are tried first.
        for steps in sorted({first.step, evidence.steps}):
            reruns, left = self._confirm_up_to(investigation, steps)
            if not left or left[0].step <= steps:
                break
        investigation.add(*reruns)

    def _confirm_up_to(self, investigation: Investigation, steps: int) -> tuple[list[Rerun], list[Departure]]:
        """Add reruns while a departure within those steps stands. Return them, and all departures that are left."""
        rerun = partial(self._rerun, investigation, steps)
        reruns: list[Rerun] = []
        for made in range(0, _CONFIRMING_RERUNS, _RERUNS_AT_ONCE):
            reruns += investigation.jobs.machine.map(rerun, range(made, made + _RERUNS_AT_ONCE))
            left = investigation.evidence.with_reruns(reruns).comparison.departures
            if not left or left[0].step > steps:
                break
        return reruns, left

    def _rerun(self, investigation: Investigation, steps: int, index: int) -> Rerun:
        evidence = investigation.evidence

        def rounded(grid: int) -> Variation:
            # The baseline's twins have the indices from 0 up, so a negative one gives new rounding.
            twin = TwinId(evidence.band_format, -1 - grid, recasts=True, exact=investigation.twin.exact)
            return replace(UNPROBED, steps=steps, twin=twin)

        rerun = investigation.rerun(Purpose.CONFIRMING, rounded(index))
        # A rerun with no skips cannot disprove a departure after a skip, as the fault may be in how steps are skipped.
        has_skips = any(x.skipped for x in evidence.trace.records if x.step <= steps)
        if not rerun.ranks or (has_skips and not any(x.skipped for x in rerun.ranks[0].records)):
            return replace(rerun, ranks=[])
        replay = investigation.replay_for(investigation.evidence_for(rerun.ranks), rounded(index + _CONFIRMING_RERUNS))
        return replace(rerun, replay=replay)


def use_own_twins(investigation: Investigation, first: TwinId, at_first: int | None = None) -> None:
    """Run a fresh reference and a set of twins like `first`, and judge the case by their bands from now on.

    With `at_first`, make only that many twins, and add more only while the verdict is in doubt.
    """
    jobs, evidence, count = investigation.jobs, investigation.evidence, at_first or record.TWINS
    runs: list[Run] = []
    twins = _twin_variations(first, record.TWINS)
    forks = TwinForks(investigation, twins) if at_first and may_fork_twins(investigation) else None
    with forks or nullcontext():
        while (made := len(runs[1:])) < count:
            jobs.progress.making_twins(jobs.suite.name, "fp8" if first.fp8 else first.format, count - made, made)
            if forks:
                forks.make(count)
            runs += _run_twins(investigation, first, [UNCHANGED, *twins[:count]][len(runs) :])
            baseline = with_twins(evidence.required_baseline, first.format, runs[0].ranks, [x.ranks for x in runs[1:]])
            so_far = replace(evidence, baseline=baseline)
            count = count_twins_needed(so_far, count)
            if forks and jobs.machine.slots >= record.TWINS - FIRST_TWINS and diagnose(so_far).failures:
                forks.stop()  # forks run in turn, so launches side by side give a failure's report sooner
    investigation.own_twin, investigation.twin_folders = first, [x.folder for x in runs]
    investigation.use_baseline(baseline)


def count_twins_needed(evidence: Evidence, made: int) -> int:
    """Return `made` if further twins cannot change the verdict, and otherwise the number to try next.

    That number ignores how many runs fit on the machine at once, because `--jobs` must not change a result.
    """
    if made >= record.TWINS or _needs_all_twins(evidence):
        return record.TWINS
    few = FewTwins(made, record.TWINS, on_replay=evidence.replay is not None)
    narrowest = replace(evidence, baseline=few.narrowest(evidence.required_baseline, evidence.band_format))
    return made if few.is_certainly_inside(narrowest.comparison) else min(made + made // 2, record.TWINS)


def _needs_all_twins(evidence: Evidence) -> bool:
    """Whether the verdict may be anything but a pass, or depends on more than the width of the bands."""
    diagnosis = diagnose(evidence)
    if diagnosis.failures or any(x.is_whole_loss for x in diagnosis.not_checked):
        return True
    # An expert that was idle in the first twins has no band at that step, and a further twin may give it one.
    has_idle_experts = any(x.sporadic for x in evidence.reference.records)
    return has_idle_experts or any(not x.has_converged for x in higher_final_losses(evidence))


def _run_twins(investigation: Investigation, first: TwinId, variations: list[Variation]) -> list[Run]:
    jobs, suite = investigation.jobs, investigation.jobs.suite

    def run(variation: Variation) -> Run:
        finished = investigation.run("twin" if variation.twin else "reference", variation, suite.reference)
        if variation.twin:
            jobs.progress.recorded_one(suite.name)
        return finished

    runs = jobs.machine.map(run, variations)
    if reason := next(filter(None, map(find_run_error, runs)), None):
        raise RunError(
            "To measure what rounding explains, convcheck runs the reference again with this case's rounding. "
            f"One of those runs did not finish. {reason}"
        )
    if first.fp8 and "fp8" not in work_shares(runs[-1].ranks[0].records):
        modules = investigation.evidence.modules_text([x.name for x in first.fp8])
        raise RunError(
            f"convcheck cannot judge this case. It multiplies in fp8 in {modules}, and "
            "the reference has no matmul in a module of that name to which the same rounding could be added."
        )
    return runs


def _twin_variations(first: TwinId, count: int) -> list[Variation]:
    return [replace(UNPROBED, twin=replace(first, index=index), eager=bool(first.fp8)) for index in range(count)]


def _own_twins_note(investigation: Investigation, difference: str) -> Note:
    count = len(investigation.twin_folders) - 1  # the first folder is the reference's
    return Note("twins", f"The bands come from {count} twins with {difference}.")


def _needs_fp8_twins(evidence: Evidence) -> bool:
    # A reference in fp8 has that rounding already. Its twins change the values that it casts, and so their errors.
    return evidence.precision == "fp8" and evidence.reference_precision != "fp8"


def _find_fp8_modules(evidence: Evidence) -> list[Fp8Module]:
    """List the modules in which an fp8 case multiplies in fp8, as the shadow step recorded them."""
    if not _needs_fp8_twins(evidence) or not evidence.trace.applied:
        return []
    modules = fp8_modules(evidence.probed(Fp8))
    if reason := next((x.problem for x in evidence.reruns if x.due and x.problem), None):
        raise RunError(f"The rerun in eager mode that finds this case's fp8 matmuls did not finish. {reason}")
    if not modules:
        obstacle = describe_unobserved_work(evidence)
        if obstacle or infer_precision(evidence.ranks) == "fp8":
            raise RunError(
                "convcheck cannot judge this case. It must know which modules multiply in fp8, and "
                f"{obstacle or 'those matmuls are in no module'}."
            )
    return modules
