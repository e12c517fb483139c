"""Mutation testing for a suite: how small a fault would it catch, and does it stay quiet without one?"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from convcheck.baseline.model import Baseline
from convcheck.core.errors import RunError
from convcheck.core.formats import band_format
from convcheck.core.results import CaseResult
from convcheck.judge.experiments.twins import ConfirmDeparture, use_own_twins
from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.judge.verdict import judge
from convcheck.runner.requirements import count_ranks
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case, Plant
from convcheck.trace.signals import UPDATE
from convcheck.trace.watch import TwinId

_EXCESSES = (1.0, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01)


@dataclass(frozen=True)
class Ladder:
    """One kind of fault at falling doses. The first is gross: any suite must catch it."""

    fault: str
    case: Case
    doses: list[tuple[str, dict[str, Any]]]
    why_not: str = ""


@dataclass(frozen=True)
class Sensitivity:
    fault: str
    caught: str | None
    """The smallest dose caught, with every larger one."""
    cause: str | None
    missed: str | None
    why_not: str = ""
    """Why this fault cannot act on the suite."""

    @property
    def blind(self) -> bool:
        return self.caught is None and not self.why_not


@dataclass(frozen=True)
class Audit:
    case: CaseResult
    faults: list[Sensitivity]
    healthy: list[float]
    """How much of its bands each healthy rerun used."""
    alarms: int

    @property
    def passed(self) -> bool:
        return self.case.outcome == "passed" and not self.alarms and not any(fault.blind for fault in self.faults)


def audit(jobs: Jobs, baseline: Baseline, case: Case, healthy_runs: int, done: Callable[[Sensitivity], None]) -> Audit:
    case = _one_run(case)
    result = judge(jobs, baseline, case)
    if result.outcome != "passed":  # it would seem to catch everything
        return Audit(result, [], [], 0)
    if not baseline.has_bands(case.precision):
        investigation = Investigation(jobs, baseline, case, jobs.run(case).ranks)
        use_own_twins(investigation, investigation.twin)
        baseline = investigation.baseline

    def descend(ladder: Ladder) -> Sensitivity:
        found = _descend(jobs, baseline, ladder)
        done(found)
        return found

    faults = jobs.machine.start(descend, _ladders(jobs, baseline, case))
    healthy = jobs.machine.map(lambda index: _healthy(jobs, baseline, case, index), range(healthy_runs))
    return Audit(
        result, [x.result() for x in faults], [used for used, _ in healthy], sum(alarm for _, alarm in healthy)
    )


def _one_run(case: Case) -> Case:
    return case.model_copy(update={"same_as": None, "seeds": 1, "repeat": False})


def _ladders(jobs: Jobs, baseline: Baseline, case: Case) -> list[Ladder]:
    def too_high(key: str) -> list[tuple[str, dict[str, Any]]]:
        return [(f"{excess:.0%} too high", {key: 1 + excess}) for excess in _EXCESSES]

    moving = {name: x for name, (_, x) in baseline.reference.tensors.items() if _moves(baseline, name)}
    by_size = sorted(moving, key=lambda name: -math.prod(moving[name].shape))
    tensors = dict.fromkeys(by_size[:1] + by_size[len(by_size) // 2 :][:1] + by_size[-1:])
    steps = dict.fromkeys(max(round(baseline.steps * share), 2) for share in (0.5, 0.75, 0.9))
    stateless = all(record.digests.get("optimizer state", "0") == "0" for record in baseline.reference.records)
    spread = _on_several_ranks(jobs, baseline, case)
    return [
        Ladder("learning rate", case, too_high("learning_rate")),
        Ladder("gradient scale", case, too_high("gradient")),
        Ladder(
            "frozen tensor", case, [(f"{x} ({math.prod(moving[x].shape):,} values)", {"freeze": x}) for x in tensors]
        ),
        Ladder(
            "lost optimizer state",
            case,
            [(f"at step {step} of {baseline.steps}", {"lose_state_at": step}) for step in steps],
            "the optimizer keeps no state" if stateless else "",
        ),
        Ladder(
            "unsynchronised rank",
            spread or case,
            too_high("rank_gradient"),
            "" if spread else "no case passes on several ranks here",
        ),
    ]


def _moves(baseline: Baseline, name: str) -> bool:
    series = baseline.signals.get(UPDATE.of(name))
    return series is not None and bool((series > 0).any())


def _on_several_ranks(jobs: Jobs, baseline: Baseline, case: Case) -> Case | None:
    candidates = [case, *(x for x in jobs.suite.cases if not x.expect)]
    spread = next(
        (_one_run(x) for x in candidates if count_ranks(x, jobs.machine.hardware) > 1 and jobs.can_run(x)), None
    )
    return spread if spread and judge(jobs, baseline, spread, explained=False).outcome == "passed" else None


def _descend(jobs: Jobs, baseline: Baseline, ladder: Ladder) -> Sensitivity:
    caught, cause = None, None
    for dose, plant in [] if ladder.why_not else ladder.doses:
        mutant = ladder.case.model_copy(update={"name": f"{ladder.fault} {dose}", "plant": Plant(**plant)})
        verdict = judge(jobs, baseline, mutant, explained=False)
        if verdict.outcome == "passed":
            return Sensitivity(ladder.fault, caught, cause, dose)
        if verdict.outcome == "error":
            raise RunError(f"With the {ladder.fault} {dose}, the case cannot be judged. {verdict.reason}")
        caught, cause = dose, verdict.cause
    return Sensitivity(ladder.fault, caught, cause, None, ladder.why_not)


def _healthy(jobs: Jobs, baseline: Baseline, case: Case, index: int) -> tuple[float, bool]:
    """The reference under rounding noise that none of the baseline's twins had, judged by the case's bands."""
    twin = TwinId(band_format(case.precision), baseline.twins + index)
    run = jobs.rerun("healthy", jobs.suite.reference, replace(UNPROBED, twin=twin))
    if reason := find_run_error(run):
        raise RunError(f"A healthy rerun did not finish. {reason}")
    investigation = Investigation(jobs, baseline, jobs.suite.reference, run.ranks)
    investigation.evidence = replace(investigation.evidence, precision=case.precision)
    if investigation.evidence.comparison.first:
        ConfirmDeparture().run(investigation)
    comparison = investigation.evidence.comparison
    return comparison.band_used, bool(comparison.departures)
