"""Runs one case and reaches its verdict. `judge` is the entry point."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
from dataclasses import replace
from pathlib import Path

from convcheck.baseline.model import Baseline, NoBaseline
from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import NEEDS_REFERENCE, Finding, NotChecked, found
from convcheck.core.results import CaseResult, Note
from convcheck.core.secrets import Secrets
from convcheck.judge import coverage
from convcheck.judge.acceptance import judge_beside_accepted
from convcheck.judge.checks import number_range, precision
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.checks.format_cost import loss_gaps
from convcheck.judge.checks.nonfinite import is_scale_settling
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.early_stop import REST_OF_RUN, find_deciding_failures, run_until_decided
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.experiments import EXPERIMENTS
from convcheck.judge.experiments.reference import explain_different_dropout_masks
from convcheck.judge.experiments.reruns import OtherSeeds, explains_crash, investigate_invariants
from convcheck.judge.experiments.twins import MissingTwins
from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import Jobs
from convcheck.judge.notes import notes_on
from convcheck.runner.job import Run
from convcheck.runner.run_errors import file_notes, file_warnings, find_run_error
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case
from convcheck.trace.events import SkippedLoss
from convcheck.trace.merge import merged

_LONGEST_SOURCE_TEXT = 200
_EXTENDED_AUTOCAST = Note(
    "forced", "Autocast around the model changes little or nothing, so convcheck kept it on until `backward()`."
)


def judge(
    jobs: Jobs, baseline: Baseline | NoBaseline, case: Case, explained: bool = True, strict: bool = False
) -> CaseResult:
    """Run and judge a case. The folders in the result are absolute paths.

    With `explained=False`, the experiments that only add detail to a failure are left out.
    """
    stored = baseline if isinstance(baseline, Baseline) else None
    result = replace(unjudged(jobs.suite, case), expect=case.expect)
    result = replace(result, reference_precision=stored.precision) if stored else result
    seconds: dict[Path, float] = {}
    warnings: list[Finding] = []
    try:
        run = run_until_decided(jobs, stored, case)
        seconds[run.folder] = run.ending.seconds
        warnings += file_warnings(run)
        result = _describe_run(result, run)
        if _misses_matmuls(case, run):
            jobs, run = _extend_autocast(jobs, case, run)
            seconds[run.folder] = run.ending.seconds
            result = _describe_run(result, run).with_notes([_EXTENDED_AUTOCAST])
        investigation = Investigation(jobs, stored, case, run.ranks, seconds=seconds)
        result = _examine_with_acceptances(result, run, investigation, explained)
        if isinstance(baseline, NoBaseline):
            rest = NotChecked(NEEDS_REFERENCE, baseline.reason, due=baseline.due)
            result = replace(result, not_checked=[rest, *result.not_checked])
        result = _flag_unproven(_decide(result), strict)
    except RunError as error:
        result = replace(result, outcome="error", reason=str(error))
    result = replace(result, findings=result.findings + warnings, seconds=round(sum(seconds.values()), 3))
    return _prepare_for_reports(result, jobs.suite, case)


def judge_alone(jobs: Jobs, case: Case, run: Run, why: str) -> CaseResult | None:
    """Judge a case that has no usable reference, for the reason `why`. Return None unless it breaks an invariant."""
    if not _has_started_training(run) or explain_unreadable_layout(run.ranks):
        return None
    investigation = Investigation(jobs, None, case, run.ranks)
    try:
        result = _judge_by_invariants(unjudged(jobs.suite, case), investigation, why, bool(find_run_error(run)))
    except RunError:
        return None
    result = replace(_describe_run(result, run), outcome="failed", seconds=run.ending.seconds)
    return _prepare_for_reports(result, jobs.suite, case)


def unjudged(suite: Suite, case: Case) -> CaseResult:
    """Build the result of a case that has not run yet."""
    command = suite.secrets.command_line(case.command or [])
    result = CaseResult(case.name, "error", precision=case.precision, command=command, force_amp=case.force_amp)
    return replace(result, keep_fp32=case.keep_fp32)


def _examine_with_acceptances(
    result: CaseResult, run: Run, investigation: Investigation, explained: bool
) -> CaseResult:
    """After an accepted failure, a variant of the case is judged. The case itself needs twins only if that fails."""
    case, baseline = investigation.case, investigation.baseline
    examine_variant = functools.partial(_examine_variant, result, replace(investigation), explained)
    if case.accept and baseline and baseline.is_on_demand:
        early = replace(investigation, notes=[])
        own = _examine(result, run, early, explained, until_twins=True)
        if not own.failures and diagnose(replace(early.evidence, accepted=())).failures:
            judged = judge_beside_accepted(own, case, run.ranks, examine_variant)
            if judged.failures or all(x.check != "bands" for x in judged.not_checked):
                return judged
    return judge_beside_accepted(_examine(result, run, investigation, explained), case, run.ranks, examine_variant)


def _examine_variant(result: CaseResult, own: Investigation, explained: bool, variant: Case) -> CaseResult:
    """Run a changed copy of the case, and examine it in the case's place."""
    if own.jobs.quick:
        raise RunError("A quick check launches the program only once.")
    jobs = own.jobs.beside(f"accepted-{own.jobs.of(variant).key}")
    jobs.progress.remark(f"Judging {variant.name} again without the accepted faults, which may hide others.")
    run = jobs.run(variant)
    own.seconds[run.folder] = run.ending.seconds
    investigation = Investigation(jobs, own.baseline, variant, run.ranks, seconds=own.seconds)
    return _examine(_describe_run(result, run), run, investigation, explained)


def _examine(
    result: CaseResult, run: Run, investigation: Investigation, explained: bool, until_twins: bool = False
) -> CaseResult:
    """Add the findings to the result. Raise RunError if the case cannot be judged."""
    if refusal := next((trace.refusal for trace in run.ranks if trace.refusal), None):
        return replace(result, findings=[found(refusal.cause, None, None, refusal.message, None)])
    if reason := precision.explain_unkept_places(run.ranks, is_complete=not find_run_error(run)):
        raise RunError(reason)
    if reason := explain_unreadable_layout(
        run.ranks, investigation.baseline.reference if investigation.baseline else None
    ):
        raise RunError(reason)
    if failures := find_deciding_failures(investigation):
        rest = NotChecked(REST_OF_RUN, "the first steps had already decided the verdict")
        return replace(result, findings=failures, not_checked=[rest])
    if reason := find_run_error(run):
        return _judge_unfinished_run(result, run, investigation, reason)
    if run.job.gpus and run.ranks[0].environment.get("device") == "cpu":
        _report_unused_gpu(investigation.jobs)
    _require_settled_scale(investigation)
    if reason := explain_different_dropout_masks(investigation.evidence):
        return _judge_by_invariants(result, investigation, reason)
    experiments = itertools.takewhile(lambda x: not (until_twins and isinstance(x, MissingTwins)), EXPERIMENTS)
    investigation.run_experiments([x for x in experiments if explained or not x.only_explains])
    return _with_measurements(_with_diagnosis(result, investigation), investigation, run)


def _judge_by_invariants(
    result: CaseResult, investigation: Investigation, why: str, ended_early: bool = False
) -> CaseResult:
    """Judge a case that cannot be compared with the baseline. It can still fail, but it cannot pass."""
    diagnosis = investigate_invariants(investigation, investigation.ranks, ended_early).diagnosis
    if not diagnosis.failures:
        raise RunError(why)
    rest = NotChecked(NEEDS_REFERENCE, why.splitlines()[0])
    return replace(result, findings=diagnosis.findings, not_checked=[rest])


def _judge_unfinished_run(result: CaseResult, run: Run, investigation: Investigation, reason: str) -> CaseResult:
    """Look for a fault in a partial trace. A program may exit on a NaN, or hang because its ranks disagree."""
    if not _has_started_training(run):
        raise RunError(reason)
    investigation = investigate_invariants(investigation, run.ranks, ended_early=True)
    if not explains_crash(investigation.diagnosis.failures, run, is_expected=bool(investigation.case.expect)):
        raise RunError(reason)
    investigation.run_experiments([OtherSeeds()])
    result = _with_diagnosis(result, investigation)
    ending = found("ended-early", None, None, reason, None, severity="warning")
    not_checked = [NotChecked("curve", reason.splitlines()[0]), *result.not_checked]
    return replace(result, findings=[*result.findings, ending], not_checked=not_checked)


def _has_started_training(run: Run) -> bool:
    return bool(run.ranks and (run.ranks[0].models or run.ranks[0].records or run.ranks[0].probed(SkippedLoss)))


def _misses_matmuls(case: Case, run: Run) -> bool:
    """Whether `force_amp` reached too little work. That is a limit of convcheck, and no fault of the program."""
    records = run.ranks[0].records if run.ranks and case.force_amp else []
    if records and case.precision in precision.replaced_formats(run.ranks[0]):
        return False
    return bool(records) and precision.work_shares(records).get(case.precision, 0) < precision.MIN_SHARE


def _extend_autocast(jobs: Jobs, case: Case, missed: Run) -> tuple[Jobs, Run]:
    """Rerun the case with autocast around its loss, which evaluates a lazy output. Raise RunError if that fails."""
    trace = merged(missed.ranks)
    if jobs.quick and (error := find_run_error(missed)):
        raise RunError(error)
    if precision.has_matmuls(trace.records) and precision.work_shares(trace.records).get("fp32"):
        if jobs.quick:
            seen = precision.explain_idle_autocast(trace, case.precision)
            raise RunError(f"{seen} Or remove --quick, and convcheck tries autocast around the loss too.")
        jobs = replace(jobs.beside("until-backward"), amp_until_backward=True)
        run = jobs.run(case)
        if error := find_run_error(run):
            raise RunError(precision.explain_idle_autocast(trace, case.precision, error))
        if not _misses_matmuls(case, run):
            return jobs, run
    raise RunError(precision.explain_idle_autocast(trace, case.precision))


def _require_settled_scale(investigation: Investigation) -> None:
    """Raise RunError if the run is too short for its loss scale to settle. That is no fault of the program."""
    if is_scale_settling(investigation.evidence.trace) and not investigation.case.expect:
        failures = investigate_invariants(investigation, investigation.ranks).diagnosis.failures
        if [x.cause for x in failures] == ["skipped-steps"]:
            raise RunError(f"Too few steps are left to judge. {failures[0].seen}\n{failures[0].remedy}")


def _report_unused_gpu(jobs: Jobs) -> None:
    remedy = "Add the program's own GPU flag to its command."
    if jobs.machine.gpus_demanded:
        raise RunError(f"--device cuda was given, but the program trained on the CPU. {remedy}")
    seen = f"A program in {jobs.suite.name} trained on the CPU, so its verdict says nothing about the GPU."
    jobs.machine.notice(f"{seen} {remedy}")


def _describe_run(result: CaseResult, run: Run) -> CaseResult:
    result = replace(result, folder=str(run.folder) if run.folder.exists() else None)
    if not run.ranks:
        return result
    trace = merged(run.ranks)
    return replace(
        result,
        ran_as=precision.describe_work(trace.records),
        has_matmuls=precision.has_matmuls(trace.records),
        skipped_steps=[step.step for step in trace.steps if step.skipped],
        steps=len(trace.steps),
        environment=trace.environment | trace.kernels,
    )


def _with_diagnosis(result: CaseResult, investigation: Investigation) -> CaseResult:
    diagnosis, accepted = investigation.diagnosis, investigation.evidence.accepted
    diagnosis = diagnosis.accepting(accepted) if accepted else diagnosis
    result = replace(result, findings=diagnosis.findings, not_checked=diagnosis.not_checked)
    if investigation.failed_seeds is not None:
        result = replace(result, seeds=investigation.case.seeds, seeds_failed=len(investigation.failed_seeds))
    return result.with_notes(investigation.notes)


def _with_measurements(result: CaseResult, investigation: Investigation, run: Run) -> CaseResult:
    """Add what the reports show beside the findings: what was checked, the figures, and the folders of the reruns."""
    case, evidence, comparison = investigation.case, investigation.evidence, investigation.evidence.comparison
    inconclusive = [] if result.failures else coverage.warn_if_inconclusive(evidence, investigation.jobs.later_steps)
    notes = [*notes_on(case, evidence, bool(result.failures)), *(Note("files", x) for x in file_notes(run))]
    records = next(iter(precision.traces_with_work(evidence)), evidence.trace).records
    ran_as = precision.describe_work(records)
    replay, confirming = evidence.rerun(Purpose.REPLAY), evidence.rerun(Purpose.CONFIRMING)
    result = replace(
        with_loss_gap(result, evidence).with_notes(notes),
        findings=[*result.findings, *inconclusive],
        checks=coverage.checks_that_ran(evidence, result.not_checked),
        not_checked=[*result.not_checked, *coverage.list_unchecked_parts(case, evidence, investigation.jobs.quick)],
        ran_as=f"{ran_as} of what was seen" if ran_as and precision.describe_unobserved_work(evidence) else ran_as,
        has_matmuls=precision.has_matmuls(records),
        intended=sorted(evidence.intended),
        banded_steps=evidence.banded_steps,
        confirmed=[(str(x.signal), x.step, x.drift) for x in comparison.departures]
        if confirming
        else evidence.confirmed,
        band_used=round(comparison.band_used, 3) if comparison.bands else None,
        largest_activation=number_range.largest_peak(number_range.activation_peaks(evidence)),
        largest_gradient=number_range.largest_peak(number_range.gradient_peaks(evidence)),
        replay_folder=str(replay.folder) if replay else None,
        probe_folders=[str(rerun.folder) for rerun in evidence.reruns if rerun.purpose is Purpose.PROBES],
        twin_folders=list(map(str, investigation.twin_folders)),
        noise_folders=[str(x.folder) for x in evidence.reruns if x.purpose is Purpose.NOISE and evidence.widening],
    )
    reworded = result.with_text(evidence.describe_unnamed_weights)
    # `where` is for scripts, so it keeps the stored name.
    findings = [replace(x, where=stored.where) for x, stored in zip(reworded.findings, result.findings, strict=True)]
    return replace(reworded, findings=findings)


def with_loss_gap(result: CaseResult, evidence: Evidence) -> CaseResult:
    if (worst := next(iter(loss_gaps(evidence)), None)) is None:
        return result
    gap, share = worst.gap, worst.share
    return replace(
        result, loss_gap=gap.mean, loss_gap_error=gap.error, loss_gap_share=share, loss_gap_steps=worst.steps
    )


def _decide(result: CaseResult) -> CaseResult:
    if result.expect and result.cause is None:
        seen = f"The case was expected to fail with {result.expect}, but no check failed."
        remedy = "If the fault is fixed, remove `expect:` from the case."
        unexpected = found("unexpected-pass", None, None, seen, remedy, expected=result.expect)
        return replace(result, findings=[unexpected, *result.findings], outcome="failed")
    return replace(result, outcome="passed" if result.cause == result.expect else "failed")


def _flag_unproven(result: CaseResult, strict: bool) -> CaseResult:
    """Warn if a passing case missed a check that applies. --strict turns any weakly supported pass into an error."""
    if result.outcome != "passed":
        return result
    if due := [x for x in result.not_checked if x.due]:
        seen = f"A check that applies to this case could not run: {'; '.join(f'{x.check} ({x.reason})' for x in due)}."
        remedy = "Until that check runs, the faults that it finds can go unnoticed."
        warning = found("not-checked", None, None, seen, remedy, severity="warning")
        result = replace(result, findings=[*result.findings, warning])
    unproven = [x for x in result.warnings if traits(x.cause).unproven]
    if strict and unproven:
        reason = f"{unproven[0].seen} --strict makes that an error.\n{unproven[0].remedy}"
        return replace(result, outcome="error", reason=reason)
    return result


def _prepare_for_reports(result: CaseResult, suite: Suite, case: Case) -> CaseResult:
    return quote_source_lines(result, suite.secrets, suite.working_folder(case))


def quote_source_lines(result: CaseResult, secrets: Secrets, folder: str | Path) -> CaseResult:
    """Quote each finding's source line, and mask secrets, which paths, names and exceptions can contain."""
    findings = [replace(x, source_text=_read_source_line(x.source, secrets, folder)) for x in result.findings]
    return replace(result, findings=findings).with_text(secrets.hidden_in_prose)


def _read_source_line(source: str | None, secrets: Secrets, folder: str | Path) -> str | None:
    file, _, line = (source or "").rpartition(":")
    if not line.isdecimal():
        return None
    path = os.path.join(folder, file)
    linecache.checkcache(path)  # the file may have been edited since an earlier run in this process
    return secrets.hidden(linecache.getline(path, int(line)).strip())[:_LONGEST_SOURCE_TEXT] or None
