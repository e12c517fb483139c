"""Runs one case, and reaches its verdict."""

from __future__ import annotations

from dataclasses import replace

from convcheck.baseline.model import Baseline
from convcheck.checks import precision, stability
from convcheck.checks.diagnosis import EXACT, INVARIANTS, diagnose, ordered
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, some
from convcheck.errors import RunError
from convcheck.judge.endings import problem
from convcheck.judge.files import file_notes, file_warnings
from convcheck.judge.inquiry import Inquiry
from convcheck.judge.jobs import Jobs
from convcheck.judge.notes import notes_on
from convcheck.judge.placement import launched
from convcheck.judge.reference import held_to_stored
from convcheck.judge.runs import Run
from convcheck.results import CaseResult
from convcheck.secrets import Secrets
from convcheck.suite.schema import Case
from convcheck.trace.folder import FAULT


def judge(jobs: Jobs, baseline: Baseline, case: Case, explained: bool = True, strict: bool = False) -> CaseResult:
    """Unless `explained`, no rerun is spent on tracing a NaN or a compiler. Its folders are absolute paths."""
    result = CaseResult(case.name, "error", precision=case.precision, expect=case.expect)
    inquiry = Inquiry(jobs, baseline, case)
    on_files: list[Finding] = []
    try:
        run = jobs.run(case)
        on_files += file_warnings(run)
        inquiry.seconds[run.folder] = run.ending.seconds
        result = _described(result, run)
        result = _examined(result, run, inquiry, explained)
        if case.seeds > 1:
            result = _over_seeds(result, inquiry)
        result = _proven(_decided(result), strict)
    except RunError as error:
        result = replace(result, outcome="error", reason=str(error))
    result = replace(result, findings=result.findings + on_files, seconds=round(sum(inquiry.seconds.values()), 3))
    return _without_secrets(result, jobs.suite.secrets)


def _without_secrets(result: CaseResult, secrets: Secrets) -> CaseResult:
    """Paths, names and exceptions are the program's words too. A log has had its secrets taken out already."""
    hidden = secrets.hidden
    return replace(
        result,
        reason=result.reason and hidden(result.reason),
        findings=[replace(x, message=hidden(x.message), where=x.where and hidden(x.where)) for x in result.findings],
        not_checked=[replace(x, check=hidden(x.check), reason=hidden(x.reason)) for x in result.not_checked],
        notes=list(map(hidden, result.notes)),
    )


def _described(result: CaseResult, run: Run) -> CaseResult:
    result = replace(result, folder=str(run.folder) if run.folder.exists() else None)
    if not run.ranks:
        return result
    trace = run.ranks[0]
    skipped = [step.step for step in trace.steps if step.skipped]
    return replace(
        result,
        ran_as=precision.what_ran(trace.records),
        skipped_steps=skipped,
        environment=trace.environment | trace.kernels,
    )


def _examined(result: CaseResult, run: Run, inquiry: Inquiry, explained: bool) -> CaseResult:
    if refusal := next((trace.refusal for trace in run.ranks if trace.refusal), None):
        return replace(result, findings=[Finding(refusal.cause, None, None, refusal.message)])
    if reason := problem(run):
        return _cut_short(result, run, inquiry, reason)
    if inquiry.jobs.machine.gpus_demanded and run.ranks[0].environment.get("device") == "cpu":
        raise RunError("--device cuda was asked for, but the program trained on the CPU. Give it its own GPU flag.")
    evidence = inquiry.routine(inquiry.evidence(run.ranks))
    if explained:
        evidence = inquiry.about_instability(evidence)
    diagnosis = diagnose(evidence)
    if diagnosis.failures:
        evidence = inquiry.about_chance(evidence, diagnosis.failures[0])
        if not diagnose(evidence, EXACT).failures:
            evidence = inquiry.witnessed(evidence)
        diagnosis = diagnose(evidence)
    if explained and diagnosis.failures:
        evidence = inquiry.about_compiler(evidence)
        diagnosis = diagnose(evidence)
    findings = held_to_stored(inquiry, evidence, diagnosis.findings)
    comparison, shown = evidence.comparison, next(iter(precision.shown_by(evidence)), evidence.trace).records
    ran_as = precision.what_ran(shown)
    unjudged = [NotChecked(name, "it trains only after the last judged step") for name in evidence.trace.unjudged]
    return replace(
        result,
        findings=findings,
        not_checked=[*diagnosis.not_checked, *inquiry.not_checked, *_on_one_rank(inquiry.case, evidence), *unjudged],
        ran_as=f"{ran_as} of what was seen" if ran_as and precision.unseen_work(evidence) else ran_as,
        has_matmuls=precision.has_matmuls(shown),
        intended=sorted(evidence.intended),
        banded_steps=evidence.banded_steps,
        confirmed=[(x.signal, x.step, x.drift) for x in comparison.departures] if evidence.witnesses else None,
        notes=[*notes_on(inquiry.case, evidence), *file_notes(run)],
        band_used=round(comparison.band_used, 3) if comparison.bands else None,
        replay_folder=str(inquiry.replay_folder) if inquiry.replay_folder else None,
        probe_folders=[str(folder) for folder in inquiry.probe_folders],
    )


def _on_one_rank(case: Case, evidence: Evidence) -> list[NotChecked]:
    """A launcher that starts a rank for each GPU starts one where there is one, and that is no test of DDP."""
    if evidence.trace.world == 1 and launched(case) not in (None, "1"):
        return [NotChecked("rank-divergence", "its launcher started a single rank")]
    return []


def _cut_short(result: CaseResult, run: Run, inquiry: Inquiry, reason: str) -> CaseResult:
    """A program may stop itself on a NaN, or hang because its ranks disagree. What it left can still convict it."""
    if not run.ranks or not (run.ranks[0].models or run.ranks[0].records):
        raise RunError(reason)
    findings = _without_bands(inquiry, inquiry.evidence(run.ranks), ended_early=True)
    failures = [finding for finding in findings if finding.severity == "failure"]
    if not failures or (inquiry.case.expect and not _ends_with(failures[0], run)):
        raise RunError(reason)
    ending = Finding("ended-early", None, None, reason, "warning")
    return replace(result, findings=[*findings, ending], not_checked=[NotChecked("curve", reason.splitlines()[0])])


def _ends_with(failure: Finding, run: Run) -> bool:
    """A crash is part of an expected failure only at its very step, as when GradScaler meets a stale optimizer."""
    own = (run.folder / FAULT).exists()
    return not own and (failure.step or 0) >= len(run.ranks[0].steps)


def _without_bands(inquiry: Inquiry, evidence: Evidence, ended_early: bool = False) -> list[Finding]:
    if ended_early and not evidence.trace.applied:  # a scale that is still settling when the run ends is no fault
        evidence = replace(evidence, ranks=[replace(trace, records=[]) for trace in evidence.ranks])
    return diagnose(inquiry.about_instability(evidence), (*INVARIANTS, stability.blow_up)).findings


def _over_seeds(result: CaseResult, first: Inquiry) -> CaseResult:
    """Other seeds start from other weights, so the bands do not hold for them. The invariants do."""

    def failures(seed: int) -> list[Finding]:
        inquiry = Inquiry(first.jobs, first.baseline, first.case, seed)
        run = inquiry.rerun("seed", probe_steps=[])
        if (reason := problem(run)) and not (run.ranks and run.ranks[0].applied):
            raise RunError(f"With seed {seed}: {reason}")
        found = [x for x in _without_bands(inquiry, inquiry.evidence(run.ranks)) if x.severity == "failure"]
        first.seconds.update(inquiry.seconds)
        if reason and (not found or (first.case.expect and not _ends_with(found[0], run))):
            raise RunError(f"With seed {seed}: {reason}")
        return found

    seeds = first.case.seeds
    by_seed = [result.failures, *first.jobs.machine.map(failures, range(1, seeds))]
    failed = [seed for seed, found in enumerate(by_seed) if found]
    findings = ordered([*result.findings, *(x for found in by_seed[1:] for x in found)])
    tally = f"{len(failed)} of {seeds} seeds fail" + (f" (seed {some(failed)})." if failed else ".")
    if failed:
        findings[0] = replace(findings[0], message=f"{findings[0].message}\n{tally} Only seed 0 has bands.")
    unbanded = NotChecked(
        "curve on further seeds", "the baseline holds one seed, so the others meet the invariants only"
    )
    not_checked = [*result.not_checked, unbanded]
    notes = [*result.notes, tally]
    return replace(
        result, findings=findings, seeds=seeds, seeds_failed=len(failed), notes=notes, not_checked=not_checked
    )


def _decided(result: CaseResult) -> CaseResult:
    if result.expect and result.cause is None:
        message = (
            f"It was expected to fail with {result.expect}, and nothing failed.\nIf it is fixed, remove `expect:`."
        )
        result = replace(result, findings=[Finding("unexpected-pass", None, None, message), *result.findings])
        return replace(result, outcome="failed")
    return replace(result, outcome="passed" if result.cause == result.expect else "failed")


def _proven(result: CaseResult, strict: bool) -> CaseResult:
    """A pass must rest on every check that could apply."""
    if due := [x for x in result.not_checked if x.due]:
        listed = "; ".join(f"{x.check} ({x.reason})" for x in due)
        message = f"A check that should have run did not: {listed}.\nMend that, or the pass says nothing of it."
        result = replace(result, findings=[*result.findings, Finding("not-checked", None, None, message, "warning")])
    gaps = [x for x in result.warnings if x.cause in ("no-bands", "not-checked")]
    if strict and gaps and result.outcome == "passed":
        first, _, remedy = gaps[0].message.rpartition("\n")
        return replace(result, outcome="error", reason=f"{first} --strict forbids that.\n{remedy}")
    return result
