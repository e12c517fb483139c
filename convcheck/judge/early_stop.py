"""Stops a case's run once its first steps have decided its verdict and its cause.

The verdict then uses only those steps, however many more the run completed, so that it does not depend on timing.
"""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace

from convcheck.baseline.model import Baseline
from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import Finding
from convcheck.core.formats import FORMATS
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.diagnosis import Tier, diagnose
from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import Jobs
from convcheck.runner.job import Run
from convcheck.suite.schema import Case
from convcheck.trace.events import Modules
from convcheck.trace.folder import STOP
from convcheck.trace.reader import Trace, read_run
from convcheck.trace.shadow_events import Deviation, LostChange
from convcheck.trace.writer import count_updates, trace_file

DECIDING_STEPS = 2
REST_OF_RUN = f"the steps after step {DECIDING_STEPS}"
"""What a case that was stopped early lists as not checked."""
_POLL_SECONDS = 0.5
_LATE = Deviation, LostChange, Modules
"""Events of the first steps that may be written later, or that later events qualify."""


def run_until_decided(jobs: Jobs, baseline: Baseline | None, case: Case) -> Run:
    if baseline is None or not _may_stop(jobs, case):
        return jobs.run(case)
    folder, ended = jobs.folder_of(case), threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError, RunError):  # these are reported when the whole run is judged
                has_updates = count_updates(trace_file(folder, 0)) > DECIDING_STEPS
                if has_updates and _has_enough_steps(ranks := read_run(folder)):
                    if find_deciding_failures(Investigation(jobs, baseline, case, ranks)):
                        (folder / STOP).touch()
                    return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        return jobs.run(case)
    finally:
        ended.set()
        watcher.join()
        with contextlib.suppress(OSError):
            (folder / STOP).unlink()


def find_deciding_failures(investigation: Investigation) -> list[Finding]:
    """Return the failures at the first step that no later step can overturn."""
    ranks, baseline = investigation.ranks, investigation.baseline
    if not _may_stop(investigation.jobs, investigation.case) or not _has_enough_steps(ranks):
        return []
    if baseline is None or explain_unreadable_layout(ranks, baseline.reference):
        return []
    evidence = investigation.evidence_for([_first_steps(trace) for trace in ranks])
    without_twins = replace(evidence, baseline=baseline.without_bands())
    failures = diagnose(without_twins, (Tier.INVARIANT, Tier.PROBE, Tier.EXACT)).failures
    deciding = [x for x in failures if traits(x.cause).stops_early and x.step == 1]
    return deciding if failures[:1] == deciding[:1] else []


def _may_stop(jobs: Jobs, case: Case) -> bool:
    is_partner = any(x.same_as == case.name for x in jobs.suite.cases)
    end_is_compared = case.repeat or case.resume_at or case.same_as or is_partner
    # A case with `expect:` must finish, or its pass could hide a later failure. Emulated fp8 needs the shadow step.
    return not end_is_compared and not case.expect and case.seeds == 1 and not FORMATS[case.precision].within


def _has_enough_steps(ranks: list[Trace]) -> bool:
    return bool(ranks) and len(ranks) == ranks[0].world and all(len(x.steps) > DECIDING_STEPS for x in ranks)


def _first_steps(trace: Trace) -> Trace:
    return replace(
        trace,
        models=[x for x in trace.models if x.step <= DECIDING_STEPS],
        records=[x for x in trace.records if x.step <= DECIDING_STEPS],
        probes=[x for x in trace.probes if getattr(x, "step", 0) <= DECIDING_STEPS and not isinstance(x, _LATE)],
        metrics={},
        resumed_after=[],
        stop=None,
    )
