"""Experiments that run the case again with one thing changed."""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.causes import Basis, traits
from convcheck.core.errors import RunError
from convcheck.core.findings import Finding, NotChecked, some
from convcheck.core.formats import FORMATS
from convcheck.core.results import Note
from convcheck.judge.checks.nonfinite import excessive_skips, failing_step, find_origin, find_unexpected_non_finite
from convcheck.judge.checks.precision import is_really_fp32
from convcheck.judge.checks.reproducibility import final_weights, first_difference
from convcheck.judge.diagnosis import INVARIANTS_ONLY, Diagnosis
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import UNCHANGED, UNPROBED, Variation
from convcheck.judge.probe_rerun import has_deferred_probes, run_probes
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case
from convcheck.trace.events import Headroom
from convcheck.trace.folder import FAULT
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import Shadowed

_NOISE_REPEATS = 3


class ProbeRerun(Experiment):
    """Runs the probes that the case's own run could not carry, all in one disposable run."""

    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        return has_deferred_probes(investigation.evidence.trace, investigation.jobs.probes_of(investigation.case))

    def run(self, investigation: Investigation) -> None:
        def rerun(variation: Variation, case: Case | None = None) -> Rerun:
            return replace(investigation.rerun(Purpose.PROBES, variation, case), due=True)

        plan = investigation.jobs.probes_of(investigation.case)
        if equal := self._find_eager_equal(investigation):
            shared = rerun(UNCHANGED, equal)
            if not shared.problem and not has_deferred_probes(shared.ranks[0], plan):
                investigation.add(shared)
                return
        investigation.add(*run_probes(rerun, investigation.evidence.trace, plan))

    def _find_eager_equal(self, investigation: Investigation) -> Case | None:
        """Find the case that is this one without `compile:`. Its own run can serve as the rerun."""
        jobs, case, eager = investigation.jobs, investigation.case, Variation(eager=True)
        others = (x for x in jobs.suite.cases if case.compile and not x.compile)
        return next((x for x in others if jobs.of(x, eager).key == jobs.of(case, eager).key), None)


class WithoutResume(Experiment):
    """Runs a case that has `resume_at` without the interruption."""

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.case.resume_at is not None

    def run(self, investigation: Investigation) -> None:
        case = investigation.case
        unbroken = case.model_copy(update={"resume_at": None, "plant": case.plant.model_copy(update={"forget": None})})
        rerun = investigation.required_rerun(Purpose.UNINTERRUPTED, Variation(), unbroken)
        investigation.add(_unless_only_probes_differ(investigation, unbroken, rerun))


class RequestedRepeat(Experiment):
    """Runs a case that has `repeat: true` again, to see whether it is deterministic."""

    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.case.repeat

    def run(self, investigation: Investigation) -> None:
        investigation.add(investigation.required_rerun(Purpose.REPEAT, Variation(attempt=1)))


class SameAs(Experiment):
    """Runs the case that `same_as` names."""

    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.case.same_as is not None

    def run(self, investigation: Investigation) -> None:
        jobs, name = investigation.jobs, str(investigation.case.same_as)
        other = jobs.run(jobs.suite.case(name))
        if reason := find_run_error(other):
            raise RunError(f"The case `{name}`, which `same_as` names, did not finish. {reason}")
        partner = Rerun(Purpose.PARTNER, other.ranks, case=name)
        investigation.add(_unless_only_probes_differ(investigation, jobs.suite.case(name), partner))


def _unless_only_probes_differ(investigation: Investigation, other: Case, rerun: Rerun) -> Rerun:
    """Return a rerun of `other`, which should equal the case. If only the shadow step parts them, return the case.

    A dispatch mode changes the last bit of a few operators, and two runs may have it in different steps.
    """

    def differ(ranks: list[Trace], other_ranks: list[Trace]) -> bool:
        return bool(first_difference(ranks, other_ranks)) or final_weights(ranks) != final_weights(other_ranks)

    ranks = investigation.evidence.ranks
    is_shadowed = any(run[0].probed(Shadowed) for run in (ranks, rerun.ranks))
    if not is_shadowed or not differ(ranks, rerun.ranks) or investigation.evidence.noise:
        return rerun
    own, plain = investigation.jobs.machine.map(lambda x: investigation.run("plain", UNPROBED, x), [None, other])
    are_equal = not find_run_error(own) and not find_run_error(plain) and not differ(own.ranks, plain.ranks)
    return replace(rerun, ranks=ranks) if are_equal else rerun


class RepeatBeforeComparingBits(Experiment):
    """Runs a case again if it differs from a run that it should equal, to see whether any two of its runs differ."""

    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        ranks, rerun = investigation.evidence.ranks, investigation.evidence.rerun
        if (unbroken := rerun(Purpose.UNINTERRUPTED)) and first_difference(ranks, unbroken.ranks):
            return True
        partner = rerun(Purpose.PARTNER)
        return partner is not None and final_weights(partner.ranks) != final_weights(ranks)

    def run(self, investigation: Investigation) -> None:
        investigation.add(investigation.required_rerun(Purpose.NOISE, Variation(attempt=1)))


class NonFiniteOrigin(Experiment):
    """Watches every operator in the step that first had an inf or a NaN, and probes the loss scale there."""

    only_explains = True
    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        return self._find_step(investigation.evidence) is not None

    def run(self, investigation: Investigation) -> None:
        def probe(steps: int, probes: ProbePlan) -> Rerun:
            return investigation.rerun(Purpose.PROBES, Variation(steps=steps, eager=True, probes=probes))

        evidence = investigation.evidence
        step, skips = self._find_step(evidence) or 1, excessive_skips(evidence.trace)
        traced = probe(step, ProbePlan(origin_step=step))
        origin = find_origin(evidence.with_reruns([traced]))
        if skips and step == skips[0].step and origin and origin.phase == "backward" and origin.overflow:
            # An ordinary overflow at a high scale can hide the real fault. The last skipped step has the lowest scale.
            step = skips[-1].step
            traced = probe(step, ProbePlan(origin_step=step))
        investigation.add(traced)
        if origin and origin.phase == "evaluation":
            return
        if FORMATS[evidence.precision].needs_scale and all(x.step != step for x in evidence.probed(Headroom)):
            investigation.add(probe(step, ProbePlan([step])))

    def _find_step(self, evidence: Evidence) -> int | None:
        values = find_unexpected_non_finite(evidence)
        steps = [x.step for x in values if x.in_training] or [x.step for x in excessive_skips(evidence.trace)]
        return next(iter(steps or [max(x.step, 1) for x in values]), None)


class InFp32(Experiment):
    """Reruns a diverging case in fp32, to see whether precision is the cause."""

    only_explains = True
    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        evidence, causes = investigation.evidence, {x.cause for x in investigation.diagnosis.failures}
        return bool("non-finite" in causes or excessive_skips(evidence.trace) or failing_step(evidence.ranks))

    def run(self, investigation: Investigation) -> None:
        if rerun := rerun_in_fp32(investigation):
            investigation.add(rerun)


def rerun_in_fp32(investigation: Investigation) -> Rerun | None:
    """Run the case in fp32. Return None if that fails, as it does for a program with its own kernels or fp8 layers."""
    case, evidence = investigation.case, investigation.evidence
    if case.precision == "fp32":
        return Rerun(Purpose.FP32, evidence.ranks)
    case, variation = in_fp32(case, evidence.ranks, UNPROBED)
    rerun = investigation.rerun(Purpose.FP32, variation, case)
    return rerun if not rerun.problem and is_really_fp32(rerun.ranks) else None


def in_fp32(case: Case, ranks: list[Trace], variation: Variation) -> tuple[Case, Variation]:
    """Return what to run in place of a case and a variation, so that the program of these traces trains in fp32."""
    if case.precision == "fp32" and is_really_fp32(ranks):
        return case, variation
    if case.command:
        is_quantised = any(tensor.quantised for _, tensor in ranks[0].tensors.values())
        return case, replace(variation, force_fp32=True, after_set_up=is_quantised)
    order = [step for step in case.resolved_order if step != "half"]
    return case.model_copy(update={"precision": "fp32", "level": None, "loss_scale": None, "order": order}), variation


class InFp32BesideLossGap(InFp32):
    """Reruns a case in fp32 if its loss gap is too large and it leaves its bands, to see whether it has a bug too."""

    only_explains = False

    def is_needed(self, investigation: Investigation) -> bool:
        diagnosis = investigation.diagnosis
        has_symptom = any(traits(x.cause).basis is Basis.SYMPTOM for x in diagnosis.failures)
        return diagnosis.costs_too_much and has_symptom and investigation.evidence.rerun(Purpose.FP32) is None


class RepeatAfterFailure(Experiment):
    """Runs a failing case again up to its failure, to see whether noise that the reference lacks is the cause.

    If the two runs differ, further ones measure that noise, and `Evidence.widening` widens the bands by it.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        diagnosis = investigation.diagnosis
        if not diagnosis.failures or investigation.evidence.rerun(Purpose.NOISE):
            return False
        return traits(diagnosis.failures[0].cause).may_be_noise or diagnosis.entries[0].needs_bands

    def run(self, investigation: Investigation) -> None:
        def repeat(attempt: int, steps: int | None = None) -> Rerun:
            return investigation.rerun(Purpose.NOISE, Variation(attempt=attempt, steps=steps))

        evidence, diagnosis = investigation.evidence, investigation.diagnosis
        repeats = [repeat(1, min(int(diagnosis.failures[0].step or evidence.steps) + 1, evidence.steps))]
        bands_decide = evidence.has_twins and not diagnosis.fails_without_bands
        if bands_decide and first_difference(evidence.ranks, repeats[0].ranks):
            repeats += investigation.jobs.machine.map(repeat, range(2, 2 + _NOISE_REPEATS))
        investigation.add(*(x for x in repeats if x.ranks))


class EagerMode(Experiment):
    """Reruns a failing compiled case in eager mode, and then with one module at a time compiled."""

    only_explains = True

    def is_needed(self, investigation: Investigation) -> bool:
        return bool(investigation.evidence.trace.notes.get("graphs") and investigation.diagnosis.failures)

    def run(self, investigation: Investigation) -> None:
        eager = investigation.rerun(Purpose.EAGER, replace(UNPROBED, eager=True))
        if eager.problem:
            return
        investigation.add(replace(eager, replay=investigation.replay_for(investigation.evidence_for(eager.ranks))))
        if not failing_step(eager.ranks):
            one_by_one = Variation(steps=1, eager=True, probes=ProbePlan([1], module_steps=[1], compile_modules=True))
            investigation.add(investigation.rerun(Purpose.PROBES, one_by_one))


class OtherSeeds(Experiment):
    """Runs the further seeds that `seeds:` asks for. They start from other weights, so only the invariants apply."""

    needs_baseline = False

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.case.seeds > 1

    def run(self, investigation: Investigation) -> None:
        count, diagnosis = investigation.case.seeds, investigation.diagnosis
        others = investigation.jobs.machine.map(lambda seed: self._diagnose(investigation, seed), range(1, count))
        failed = [seed for seed, each in enumerate([diagnosis, *others]) if each.failures]
        for other in others:
            diagnosis = diagnosis.with_failures_of(other)
        tally = f"{len(failed)} of {count} seeds fail" + (f" (seed {some(failed)})." if failed else ".")
        if failed:
            diagnosis = diagnosis.with_remarks(f"{tally} Only seed 0 is compared with the baseline.")
        reason = "the baseline holds one seed, so the other seeds get only the checks that need no reference"
        not_checked = [*diagnosis.not_checked, NotChecked("curve on further seeds", reason)]
        investigation.diagnosis = replace(diagnosis, not_checked=not_checked)
        investigation.failed_seeds = failed
        investigation.notes.append(Note("seeds", tally))

    def _diagnose(self, first: Investigation, seed: int) -> Diagnosis:
        seeded = replace(first, seed=seed)
        run = seeded.run("seed", UNPROBED)
        error = find_run_error(run)
        if error and not (run.ranks and run.ranks[0].applied):
            raise RunError(f"With seed {seed}: {error}")
        diagnosis = investigate_invariants(seeded, run.ranks).diagnosis
        if error and not explains_crash(diagnosis.failures, run, is_expected=bool(first.case.expect)):
            raise RunError(f"With seed {seed}: {error}")
        return diagnosis


def investigate_invariants(parent: Investigation, ranks: list[Trace], ended_early: bool = False) -> Investigation:
    """Judge a run that cannot be compared with the baseline, by the checks that hold for any run."""
    investigation = replace(parent, ranks=ranks, tiers=INVARIANTS_ONLY)
    evidence = investigation.evidence
    if ended_early and not evidence.trace.applied:  # a dynamic loss scale that was still coming down is no fault
        investigation.evidence = replace(evidence, ranks=[replace(trace, records=[]) for trace in evidence.ranks])
    investigation.run_experiments([NonFiniteOrigin(), InFp32()])
    return investigation


def explains_crash(failures: list[Finding], run: Run, is_expected: bool) -> bool:
    """Whether a run that did not finish counts as a failure, and not as an error.

    With `expect:` a failure makes the case pass, so it must not hide an unrelated crash. It then counts only if the
    run ended at the step of the failure, as when GradScaler raises on a stale optimizer.
    """
    if not failures or not is_expected:
        return bool(failures)
    is_our_bug = (run.folder / FAULT).exists()
    return not is_our_bug and (failures[0].step or 0) >= len(run.ranks[0].steps)
