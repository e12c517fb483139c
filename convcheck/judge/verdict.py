"""Runs one case, and reaches its verdict."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from convcheck.baseline.build import build
from convcheck.baseline.model import Baseline
from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import Finding, NotChecked, found, some
from convcheck.core.formats import band_format
from convcheck.core.results import CaseResult, Note
from convcheck.core.secrets import Secrets
from convcheck.judge import inconclusive
from convcheck.judge.checks import number_range, precision
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.checks.format_cost import loss_gaps
from convcheck.judge.checks.precision import MIN_SHARE
from convcheck.judge.coverage import checks_that_ran
from convcheck.judge.diagnosis import WITHOUT_BANDS, diagnose, ordered
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.follow_ups import FOLLOW_UPS, OF_INSTABILITY, FollowUp, Standing, followed_up
from convcheck.judge.intent import steps_with_unseen_targets
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.judge.notes import notes_on
from convcheck.judge.own_twins import grid_may_explain, modules_in_fp8, use_own_twins
from convcheck.judge.recalibration import recalibrated
from convcheck.judge.reference import held_to_stored
from convcheck.judge.reruns import Reruns
from convcheck.judge.settling import SETTLING_STEPS, run_until_settled, settled
from convcheck.runner.job import Run
from convcheck.runner.requirements import find_launched_count
from convcheck.runner.run_errors import file_notes, file_warnings, find_run_error
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case
from convcheck.trace.folder import FAULT
from convcheck.trace.merge import merged

_SHELL = re.compile(r"(?:ba|da|z)?sh|.*\.sh")


def judge(jobs: Jobs, baseline: Baseline, case: Case, explained: bool = True, strict: bool = False) -> CaseResult:
    """Unless `explained`, no rerun is spent on tracing a NaN or a compiler. Its folders are absolute paths."""
    result = replace(unjudged(jobs.suite, case), expect=case.expect)
    reruns = Reruns(jobs, baseline, case)
    on_files: list[Finding] = []
    try:
        run = run_until_settled(reruns)
        on_files += file_warnings(run)
        reruns.seconds[run.folder] = run.ending.seconds
        result = _described(result, run)
        result = _examined(result, run, reruns, explained)
        if case.seeds > 1:
            result = _over_seeds(result, reruns)
        result = _proven(_decided(result), strict)
    except RunError as error:
        result = replace(result, outcome="error", reason=str(error))
    result = replace(result, findings=result.findings + on_files, seconds=round(sum(reruns.seconds.values()), 3))
    return _without_secrets(result, jobs.suite.secrets)


def judge_alone(jobs: Jobs, case: Case, run: Run, why: str) -> CaseResult | None:
    """By the invariants, for a case whose reference is unfit. None unless it breaks one."""
    if not run.ranks or not (run.ranks[0].models or run.ranks[0].records) or explain_unreadable_layout(run.ranks):
        return None
    reruns = Reruns(jobs, build(jobs.suite, run.ranks, {}), case)
    try:
        findings = _without_bands(reruns, reruns.evidence(run.ranks), ended_early=bool(find_run_error(run)))
    except RunError:
        return None
    if not any(x.severity == "failure" for x in findings):
        return None
    rest = NotChecked("all that needs a reference", why.splitlines()[0])
    result = replace(
        unjudged(jobs.suite, case), outcome="failed", seconds=run.ending.seconds, findings=findings, not_checked=[rest]
    )
    return _without_secrets(_described(result, run), jobs.suite.secrets)


def unjudged(suite: Suite, case: Case) -> CaseResult:
    """What is known of a case before it runs."""
    command = suite.secrets.command_line(case.command or [])
    return CaseResult(case.name, "error", precision=case.precision, command=command, force_amp=case.force_amp)


def _without_secrets(result: CaseResult, secrets: Secrets) -> CaseResult:
    """Paths, names and exceptions are the program's words too. A log has had its secrets taken out already."""
    hidden = secrets.hidden_in_prose
    return replace(
        result,
        reason=result.reason and hidden(result.reason),
        findings=[x.with_text(hidden) for x in result.findings],
        not_checked=[replace(x, check=hidden(x.check), reason=hidden(x.reason)) for x in result.not_checked],
        notes=list(map(hidden, result.notes)),
    )


def _described(result: CaseResult, run: Run) -> CaseResult:
    result = replace(result, folder=str(run.folder) if run.folder.exists() else None)
    if not run.ranks:
        return result
    trace = merged(run.ranks)
    skipped = [step.step for step in trace.steps if step.skipped]
    return replace(
        result,
        ran_as=precision.describe_work(trace.records),
        has_matmuls=precision.has_matmuls(trace.records),
        skipped_steps=skipped,
        steps=len(trace.steps),
        environment=trace.environment | trace.kernels,
    )


def _examined(result: CaseResult, run: Run, reruns: Reruns, explained: bool) -> CaseResult:
    if refusal := next((trace.refusal for trace in run.ranks if trace.refusal), None):
        return replace(result, findings=[found(refusal.cause, None, None, refusal.message, None)])
    if reason := explain_unreadable_layout(run.ranks, reruns.baseline.reference):
        raise RunError(reason)
    if reason := _not_forced(reruns.case, run):
        raise RunError(reason)
    if failures := settled(reruns, run.ranks):
        rest = NotChecked(f"all after step {SETTLING_STEPS}", "its verdict and its cause were settled by then")
        return replace(result, findings=failures, not_checked=[rest])
    if reason := find_run_error(run):
        return _cut_short(result, run, reruns, reason)
    if run.job.gpus and run.ranks[0].environment.get("device") == "cpu":
        _passed_over_gpu(reruns.jobs)
    result, standing = _followed_up(result, run, reruns, [x for x in FOLLOW_UPS if explained or not x.only_explains])
    evidence, diagnosis = standing.evidence, standing.diagnosis
    findings = held_to_stored(reruns, evidence, diagnosis.findings)
    fails = any(x.severity == "failure" for x in findings)
    if not fails:
        findings = [*findings, *inconclusive.check(evidence, reruns.jobs.later_steps)]
    comparison, shown = evidence.comparison, next(iter(precision.traces_with_work(evidence)), evidence.trace).records
    ran_as = precision.describe_work(shown)
    replay, confirming = evidence.rerun(Purpose.REPLAY), evidence.rerun(Purpose.CONFIRMING)
    result = result.with_notes([*notes_on(reruns.case, evidence, fails), *(Note("files", x) for x in file_notes(run))])
    return replace(
        _with_loss_gap(result, evidence),
        findings=findings,
        not_checked=[*diagnosis.not_checked, *_beyond_checks(reruns.case, evidence)],
        ran_as=f"{ran_as} of what was seen" if ran_as and precision.describe_unobserved_work(evidence) else ran_as,
        has_matmuls=precision.has_matmuls(shown),
        checks=checks_that_ran(evidence, diagnosis.not_checked),
        intended=sorted(evidence.intended),
        banded_steps=evidence.banded_steps,
        confirmed=[(str(x.signal), x.step, x.drift) for x in comparison.departures] if confirming else None,
        band_used=round(comparison.band_used, 3) if comparison.bands else None,
        replay_folder=str(replay.folder) if replay else None,
        probe_folders=[str(rerun.folder) for rerun in evidence.reruns if rerun.purpose is Purpose.PROBES],
        largest_activation=number_range.largest_peak(number_range.activation_peaks(evidence)),
        largest_gradient=number_range.largest_peak(number_range.gradient_peaks(evidence)),
    )


def _with_loss_gap(result: CaseResult, evidence: Evidence) -> CaseResult:
    if (worst := next(iter(loss_gaps(evidence)), None)) is None:
        return result
    gap, share = worst.gap, worst.share
    return replace(
        result, loss_gap=gap.mean, loss_gap_error=gap.error, loss_gap_share=share, loss_gap_steps=worst.steps
    )


def _followed_up(
    result: CaseResult, run: Run, reruns: Reruns, follow_ups: list[FollowUp]
) -> tuple[CaseResult, Standing]:
    """Twins cost more than all else, so those that the baseline lacks are made only if they can change the verdict."""
    jobs, evidence = reruns.jobs, reruns.evidence(run.ranks)
    reruns.baseline = recalibrated(reruns, evidence)

    def anew() -> Standing:
        unchanged = reruns.baseline is evidence.baseline
        return followed_up(reruns, evidence if unchanged else reruns.evidence(run.ranks), follow_ups)

    if not evidence.has_twins:
        standing = anew()
        if jobs.quick or standing.diagnosis.is_decided:
            return result, standing
        known = [x.with_text(jobs.suite.secrets.hidden_in_prose) for x in standing.diagnosis.findings]
        jobs.progress.found(jobs.suite.name, result.name, known)
    if fp8 := modules_in_fp8(reruns, evidence):
        which = f"with fp8 rounding in {some([x.name for x in fp8], 3)}"
        result = _with_own_twins(result, use_own_twins(reruns, fp8, on_grid=False), which)
    elif not evidence.has_twins:
        result = replace(result, twin_folders=list(map(str, use_own_twins(reruns, fp8, on_grid=False))))
        if reruns.baseline.twins:
            made = f"The baseline has no {band_format(result.precision)} twins, so this run made them."
            jobs.machine.notice(f"{made} To store them: {jobs.suite.refresh_command}")
            result = result.with_notes([Note("twins", made)])
    standing = anew()
    if grid_may_explain(standing):
        result = _with_own_twins(result, use_own_twins(reruns, fp8, on_grid=True), "with weights in its precision")
        standing = anew()
    return result, standing


def _not_forced(case: Case, run: Run) -> str | None:
    """Where `force_amp` misses, the program is not to blame."""
    if not case.force_amp or not run.ranks or not (records := run.ranks[0].records):
        return None
    trace = merged(run.ranks)
    if precision.work_shares(records).get(case.precision, 0) >= MIN_SHARE:
        return None
    return (
        f"convcheck cannot judge it: under `force_amp` it ran as {precision.describe_observed_work(trace)}.\n"
        "That reaches the matmuls and convolutions of an nn.Module that is called from uncompiled code, outside any "
        f"autocast of the program's own. Switch {case.precision} on in the program, and check that command."
    )


def _with_own_twins(result: CaseResult, folders: list[Path], which: str) -> CaseResult:
    note = Note("twins", f"Judged by twins of its own, {which}.")
    return replace(result, twin_folders=list(map(str, folders))).with_notes([note])


def _passed_over_gpu(jobs: Jobs) -> None:
    remedy = "Give it its own GPU flag."
    if jobs.machine.gpus_demanded:
        raise RunError(f"--device cuda was asked for, but the program trained on the CPU. {remedy}")
    seen = f"A program of {jobs.suite.name} trained on the CPU, so its verdict says nothing of the GPU."
    jobs.machine.notice(f"{seen} {remedy}")


def _beyond_checks(case: Case, evidence: Evidence) -> Iterator[NotChecked]:
    """What no check could know that it lacks."""
    if not evidence.has_twins:
        yield NotChecked("bands", "no twins were made, so the loss, gradients and updates were not held to fp32's")
    for rerun in evidence.reruns:
        if rerun.due and rerun.problem:
            # The case's own run did finish, so the program is not to blame.
            reason = "they could disturb the program, and their own rerun did not finish"
            yield NotChecked("probes", f"{reason}. {rerun.problem.splitlines()[0]} See {rerun.folder}", due=True)
            break
    # A launcher that starts a rank for each GPU starts one where there is one, and that is no test of DDP.
    if evidence.trace.world == 1 and find_launched_count(case) not in (None, "1"):
        yield NotChecked("rank-divergence", "its launcher started a single rank")
    if "data" in case.intended and len(steps_with_unseen_targets(evidence)) == len(evidence.trace.steps):
        yield NotChecked("targets", "they could not be compared, so a loss that differs is taken for other targets")
    if evidence.trace.stop == "done" and case.command and _SHELL.fullmatch(Path(case.command[0]).name):
        yield NotChecked("the rest of the shell script", "it was stopped together with the program")
    for name in evidence.trace.unjudged:
        yield NotChecked(name, "it trains only after the last judged step")


def _cut_short(result: CaseResult, run: Run, reruns: Reruns, reason: str) -> CaseResult:
    """A program may stop itself on a NaN, or hang because its ranks disagree. What it left can still show the fault."""
    if not run.ranks or not (run.ranks[0].models or run.ranks[0].records):
        raise RunError(reason)
    findings = _without_bands(reruns, reruns.evidence(run.ranks), ended_early=True)
    failures = [finding for finding in findings if finding.severity == "failure"]
    if not failures or (reruns.case.expect and not _ends_with(failures[0], run)):
        raise RunError(reason)
    ending = found("ended-early", None, None, reason, None, severity="warning")
    return replace(result, findings=[*findings, ending], not_checked=[NotChecked("curve", reason.splitlines()[0])])


def _ends_with(failure: Finding, run: Run) -> bool:
    """A crash is part of an expected failure only at its very step, as when GradScaler meets a stale optimizer."""
    own = (run.folder / FAULT).exists()
    return not own and (failure.step or 0) >= len(run.ranks[0].steps)


def _without_bands(reruns: Reruns, evidence: Evidence, ended_early: bool = False) -> list[Finding]:
    if ended_early and not evidence.trace.applied:  # a scale that is still settling when the run ends is no fault
        evidence = replace(evidence, ranks=[replace(trace, records=[]) for trace in evidence.ranks])
    return diagnose(followed_up(reruns, evidence, OF_INSTABILITY).evidence, WITHOUT_BANDS).findings


def _over_seeds(result: CaseResult, first: Reruns) -> CaseResult:
    """Other seeds start from other weights, so the bands do not hold for them. The invariants do."""

    def failures(seed: int) -> list[Finding]:
        reruns = Reruns(first.jobs, first.baseline, first.case, seed)
        run = reruns.run("seed", UNPROBED)
        if (reason := find_run_error(run)) and not (run.ranks and run.ranks[0].applied):
            raise RunError(f"With seed {seed}: {reason}")
        failing = [x for x in _without_bands(reruns, reruns.evidence(run.ranks)) if x.severity == "failure"]
        first.seconds.update(reruns.seconds)
        if reason and (not failing or (first.case.expect and not _ends_with(failing[0], run))):
            raise RunError(f"With seed {seed}: {reason}")
        return failing

    seeds = first.case.seeds
    by_seed = [result.failures, *first.jobs.machine.map(failures, range(1, seeds))]
    failed = [seed for seed, failing in enumerate(by_seed) if failing]
    findings = ordered([*result.findings, *(x for failing in by_seed[1:] for x in failing)])
    tally = f"{len(failed)} of {seeds} seeds fail" + (f" (seed {some(failed)})." if failed else ".")
    if failed:
        findings[0] = findings[0].with_remarks(f"{tally} Only seed 0 has bands.")
    unbanded = NotChecked(
        "curve on further seeds", "the baseline holds one seed, so the others meet the invariants only"
    )
    not_checked = [*result.not_checked, unbanded]
    result = result.with_notes([Note("seeds", tally)])
    return replace(result, findings=findings, seeds=seeds, seeds_failed=len(failed), not_checked=not_checked)


def _decided(result: CaseResult) -> CaseResult:
    if result.expect and result.cause is None:
        seen = f"It was expected to fail with {result.expect}, and nothing failed."
        passes = found("unexpected-pass", None, None, seen, "If it is fixed, remove `expect:`.", expected=result.expect)
        return replace(result, findings=[passes, *result.findings], outcome="failed")
    return replace(result, outcome="passed" if result.cause == result.expect else "failed")


def _proven(result: CaseResult, strict: bool) -> CaseResult:
    """A pass must rest on every check that could apply."""
    if due := [x for x in result.not_checked if x.due]:
        listed = "; ".join(f"{x.check} ({x.reason})" for x in due)
        seen = f"A check that should have run did not: {listed}."
        remedy = "Until it runs, a fault of its kind can go unseen."
        result = replace(
            result, findings=[*result.findings, found("not-checked", None, None, seen, remedy, severity="warning")]
        )
    gaps = [x for x in result.warnings if traits(x.cause).unproven]
    if strict and gaps and result.outcome == "passed":
        return replace(result, outcome="error", reason=f"{gaps[0].seen} --strict forbids that.\n{gaps[0].remedy}")
    return result
