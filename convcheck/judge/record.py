"""Records a baseline: runs the reference, checks that it is a valid baseline, and runs its twins."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

from convcheck.baseline import learning
from convcheck.baseline.build import build
from convcheck.baseline.model import Baseline, ReferenceGap
from convcheck.baseline.store import dumps, loads
from convcheck.core.errors import NotFp32, RefreshRefused, RunError
from convcheck.core.findings import Finding, NotChecked
from convcheck.core.formats import TWIN_FORMATS, band_format
from convcheck.judge.checks import distributed, precision, rounding
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.checks.format_cost import loss_gaps
from convcheck.judge.checks.kernels import check_kernels
from convcheck.judge.checks.lints import check_lints, collect_lints
from convcheck.judge.checks.nonfinite import blow_up_step, excessive_skips, find_non_finite
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.jobs import UNPROBED, Jobs, Variation
from convcheck.judge.noise import with_noise
from convcheck.judge.probe_rerun import collect_deferred_probes, has_deferred_probes
from convcheck.runner.job import Run
from convcheck.runner.run_errors import end_of_log, find_run_error
from convcheck.suite.model import Suite
from convcheck.trace.events import FlawEvent, Flaws, Modules
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import TwinId
from convcheck.trace.shadow_events import Deviation, LostChange

TWINS = 8
_FORCING_MAY_FAIL = (
    "convcheck forced the program into fp32, which may be the cause. If it cannot train in fp32, set "
    "`reference: none` to judge its cases by the checks that need no reference."
)
_CHECK_IT_ALONE = "Run `convcheck check` on the reference's own command to find out why."
_EXCUSABLE_CHECKS = (check_lints, check_kernels, rounding.check_lost_updates, rounding.check_precision_loss)
"""These checks excuse a fault if the reference's probes found it too."""


def formats_of(suite: Suite, reference: str = "fp32") -> list[str]:
    """List the formats whose twins the suite's cases need, against a reference in that precision."""
    used = {band_format(case.precision, reference) for case in suite.cases}
    return [kind for kind in TWIN_FORMATS if kind in used]


def runs_for(formats: list[str]) -> int:
    """Count the runs of a recording: the reference, its repeat and its twins."""
    return 2 + TWINS * len(formats) if formats else 1


def record(
    jobs: Jobs, formats: list[str] | None = None, must_learn: bool = True, for_same_command: bool = False
) -> Baseline:
    """Record a baseline with twins for these formats. The default is the formats that the suite's cases need.

    With no formats, the reference is not repeated either (see `Baseline.is_on_demand`). `for_same_command` says that
    the baseline will judge only the suite's present cases, and that they run the reference's own command.
    """
    suite = jobs.suite
    jobs.progress.recording(suite.name, runs_for(formats_of(suite) if formats is None else formats))
    advance = functools.partial(jobs.progress.recorded_one, suite.name)

    def repeated() -> list[Trace]:
        run = jobs.rerun("repeat", suite.reference, Variation(attempt=1))
        _require_finished(run, "The reference's second run")
        advance()
        return run.ranks

    def twin(which: tuple[str, int]) -> list[Trace]:
        run = jobs.rerun("twin", suite.reference, replace(UNPROBED, twin=TwinId(*which)))
        _require_finished(run, f"A twin (a run of the reference with {which[0]} rounding added)")
        advance()
        return run.ranks

    first = jobs.reference()
    advance()
    _require_finished(first, "The reference")
    if reason := explain_unreadable_layout(first.ranks):
        raise RunError(f"The reference is split over its ranks, and {reason}")
    needs_probes = not for_same_command or _needs_probe_rerun(jobs, first)
    probe_traces = collect_deferred_probes(jobs, suite.reference, first) if needs_probes else []
    flaws = collect_lints(first.ranks, probe_traces)
    _require_fit(first, must_learn and suite.file.must_learn, flaws)
    for fault in distributed.check_ranks(Evidence(first.ranks, build(suite, first.ranks, {}), "fp32")):
        if isinstance(fault, Finding):
            raise _refused(f"The reference has a fault of its own ({fault.cause}). {fault.message}", first)
    _warn_of(flaws, jobs)
    ran_in = precision.infer_precision(first.ranks)
    formats = formats_of(suite, ran_in) if formats is None else formats
    # The repeat starts after the first run has ended, so that a seed from the clock differs between the two.
    runs: list[Callable[[], list[Trace]]] = [repeated if formats else lambda: first.ranks]
    runs += (functools.partial(twin, x) for x in itertools.product(formats, range(TWINS)))
    repeat, *of_twins = jobs.machine.map(lambda run: run(), runs)
    shadow = probe_traces[: len(first.ranks)]
    if shadow and "fp8" in precision.work_shares(shadow[0].records):  # emulated fp8 in compiled code
        ran_in = "fp8"
        if suite.forces_fp32:
            raise _not_fp32(merged(shadow), first)
    # An fp32 program may have a backward that is inexact on purpose, or half-precision parts such as a frozen teacher.
    for trace in (x for x in probe_traces if x.rank == 0):
        first.ranks[0].probes += [x for x in trace.probes if isinstance(x, Modules | Deviation | LostChange)]
    twins = iter(of_twins)
    by_format = {x: list(itertools.islice(twins, TWINS)) for x in formats}
    baseline = with_noise(build(suite, _with_flaws(first.ranks, flaws), by_format), first.ranks, repeat)
    # Serialising rounds the values, so a fresh baseline gives the same verdicts as a saved one.
    baseline = loads(dumps(replace(baseline, precision=ran_in)))
    return baseline if ran_in == "fp32" else _with_own_faults(baseline, first.ranks, probe_traces, jobs)


def _needs_probe_rerun(jobs: Jobs, reference: Run) -> bool:
    """Whether the probes of a case find anything that those of the reference could excuse."""
    if not has_deferred_probes(merged(reference.ranks), jobs.probes_of(jobs.suite.reference)):
        return False
    baseline = build(jobs.suite, reference.ranks, {})
    for case in filter(jobs.can_run, jobs.suite.cases):
        if find_run_error(run := jobs.run(case)):
            return True
        traces = collect_deferred_probes(jobs, case, run)
        if any("fp8" in precision.work_shares(x.records) for x in traces):  # forcing fp32 may have left it in
            return True
        evidence = Evidence(run.ranks, baseline, case.precision, reruns=(Rerun(Purpose.PROBES, traces),))
        if any(not isinstance(x, NotChecked) for check in _EXCUSABLE_CHECKS for x in check(evidence)):
            return True
    return False


def _with_own_faults(baseline: Baseline, ranks: list[Trace], probe_traces: list[Trace], jobs: Jobs) -> Baseline:
    """Judge a low-precision reference as if it were a case. No case is then blamed for what that finds."""
    evidence = Evidence(ranks, baseline, baseline.precision, reruns=(Rerun(Purpose.PROBES, probe_traces),))
    gaps = [ReferenceGap(x.optimizer, x.gap.mean, x.floor.mean) for x in loss_gaps(evidence)]
    faults = diagnose(replace(evidence, baseline=replace(baseline, loss_gaps=gaps))).failures
    _warn_of(faults, jobs)
    jobs.machine.notice(
        f"The reference of {jobs.suite.name} trains in {baseline.precision}, so a pass does not show that "
        f"{baseline.precision} trains as fp32 does. In a suite, `force_fp32: true` compares with fp32."
    )
    return replace(baseline, loss_gaps=gaps, faults=sorted({x.cause for x in faults}))


def require_usable(reference: Run, must_learn: bool) -> None:
    """Raise the error with which `record` would refuse this first run of a reference."""
    _require_finished(reference, "The reference")
    _require_fit(reference, must_learn, collect_lints(reference.ranks))


def _with_flaws(ranks: list[Trace], flaws: list[Finding]) -> list[Trace]:
    """Replace the reference's lint events with their causes, since the events cannot be judged after ranks merge."""
    kept = [replace(trace, probes=[x for x in trace.probes if not isinstance(x, FlawEvent)]) for trace in ranks]
    kept[0].probes.append(Flaws(causes=[flaw.cause for flaw in flaws]))
    return kept


def _warn_of(flaws: list[Finding], jobs: Jobs) -> None:
    suite = jobs.suite
    for flaw in flaws:
        if not all(flaw.cause in case.intended for case in suite.cases):
            words = suite.secrets.hidden_in_prose(flaw.message.replace("\n", " "))
            jobs.machine.notice(f"Warning: the reference of {suite.name} has a fault ({flaw.cause}). {words}")


def _advice(flaws: list[Finding], otherwise: str) -> str:
    """Describe the reference's measured faults, or return the general advice `otherwise` if it has none."""
    faults = [f"The reference has a fault of its own ({x.cause} at step {x.step}). {x.message}" for x in flaws]
    return "\n".join(faults) or otherwise


def _refused(message: str, run: Run) -> RefreshRefused:
    return RefreshRefused(message + end_of_log(run))


def _require_finished(run: Run, subject: str) -> None:
    values = [x for x in find_non_finite(run.ranks) if x.kind != "buffer"]
    if values and (ran_in := precision.infer_precision(run.ranks)) != "fp32":
        if value := next((x for x in values if not x.skipped), None):  # a loss scaler absorbs the others
            fault = f"{subject} is non-finite. {value} is inf or NaN at step {value.step}, in {ran_in}."
            raise _refused(f"{fault}\n{_CHECK_IT_ALONE}", run)
    elif values:
        fault = (
            f"{subject} is non-finite (recipe-unstable). {values[0]} is inf or NaN at step {values[0].step}, in fp32."
        )
        advice = _advice(collect_lints(run.ranks), "Fix its learning rate, warm-up or clipping first.")
        raise _refused(f"{fault}\n{advice}", run)
    if reason := find_run_error(run):
        advice = (
            f"\n{_FORCING_MAY_FAIL}"
            if run.job.run_plan.interventions.force_fp32 and not run.job.run_plan.numerics.twin
            else ""
        )
        raise RunError(f"{subject} did not finish. {reason}{advice}")


def _not_fp32(trace: Trace, run: Run) -> NotFp32:
    remedy = "Turn that off in the reference's command. Forcing fp32 changes only autocast, casts and weights."
    seen = f"The reference is not really fp32: it ran as {precision.describe_observed_work(trace)}."
    return NotFp32(f"{seen}\n{remedy}{end_of_log(run)}")


def _require_fit(run: Run, must_learn: bool, flaws: list[Finding]) -> None:
    trace = merged(run.ranks)
    is_fp32 = precision.is_really_fp32(run.ranks)
    if not is_fp32 and run.job.run_plan.interventions.force_fp32:
        raise _not_fp32(trace, run)
    if not is_fp32 and excessive_skips(trace):
        count = f"{len(trace.steps) - len(trace.applied)} of its {len(trace.steps)} steps"
        raise _refused(f"The reference skips {count}, which leaves too little training.\n{_CHECK_IT_ALONE}", run)
    if is_fp32 and (skipped := [record.step for record in trace.records if record.skipped]):
        raise _refused(f"The reference skips step {skipped[0]}.\nTurn its loss scaler off.", run)
    if step := blow_up_step(run.ranks):
        advice = _advice(flaws, "Lower its learning rate.")
        raise _refused(f"The reference diverges at step {step} (recipe-unstable).\n{advice}", run)
    if not any(any(record.updates.values()) for record in trace.records):
        raise _refused("The reference does not learn: no step changes a weight.\nCheck its learning rate.", run)
    if must_learn and (fall := learning.find_missing_fall(run.ranks)):
        advice = _advice(flaws, "Raise `steps:` or the learning rate, or shorten the warm-up.")
        raise _refused(
            f"The reference does not learn: its loss goes {fall}, which is not a clear decrease.\n"
            f"{advice} If this loss is not meant to fall, set `must_learn: false`.",
            run,
        )
