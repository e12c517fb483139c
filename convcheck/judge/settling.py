"""Ends a case's run once its first steps have settled its verdict and its cause.

The verdict rests on those steps alone, however far the run had got, so that it does not depend on timing.
"""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace

from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import Finding
from convcheck.core.formats import FORMATS
from convcheck.judge.checks.distributed import explain_unreadable_layout
from convcheck.judge.diagnosis import Tier, diagnose
from convcheck.judge.reruns import Reruns
from convcheck.runner.job import Run
from convcheck.trace.folder import STOP
from convcheck.trace.reader import Trace, read_run

SETTLING_STEPS = 2
_LOOK_EVERY = 0.5


def run_until_settled(reruns: Reruns) -> Run:
    folder, ended = reruns.jobs.folder_of(reruns.case), threading.Event()

    def watch() -> None:
        while not ended.wait(_LOOK_EVERY):
            with contextlib.suppress(OSError, RunError):  # judging the whole run will tell of it
                if _has_begun(ranks := read_run(folder)):
                    if settled(reruns, ranks):
                        (folder / STOP).touch()
                    return

    if not _may_stop(reruns):
        return reruns.jobs.run(reruns.case)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        return reruns.jobs.run(reruns.case)
    finally:
        ended.set()
        watcher.join()
        with contextlib.suppress(OSError):
            (folder / STOP).unlink()


def settled(reruns: Reruns, ranks: list[Trace]) -> list[Finding]:
    """The failures of its first step that nothing later can overturn."""
    if not _may_stop(reruns) or not _has_begun(ranks) or explain_unreadable_layout(ranks, reruns.baseline.reference):
        return []
    evidence = reruns.evidence([_beginning(trace) for trace in ranks])
    without_twins = replace(evidence, baseline=replace(evidence.baseline, spreads={}, early={}))
    failures = diagnose(without_twins, (Tier.INVARIANT, Tier.EXACT)).failures
    certain = [x for x in failures if traits(x.cause).settles and x.step == 1]
    return certain if failures[:1] == certain[:1] else []


def _may_stop(reruns: Reruns) -> bool:
    """Not where its end is compared with another run's, or an expected failure would hide any later one.

    And fp8 may show only in the shadow step.
    """
    case, others = reruns.case, reruns.jobs.suite.cases
    is_compared = case.repeat or case.resume_at or case.same_as or any(x.same_as == case.name for x in others)
    return not (is_compared or case.expect) and case.seeds == 1 and not FORMATS[case.precision].within


def _has_begun(ranks: list[Trace]) -> bool:
    return bool(ranks) and len(ranks) == ranks[0].world and all(len(x.steps) > SETTLING_STEPS for x in ranks)


def _beginning(trace: Trace) -> Trace:
    return replace(
        trace,
        models=[x for x in trace.models if x.step <= SETTLING_STEPS],
        records=[x for x in trace.records if x.step <= SETTLING_STEPS],
        probes=[x for x in trace.probes if getattr(x, "step", 0) <= SETTLING_STEPS],
        metrics={},
        resumed_after=[],
        stop=None,
    )
