"""Finds the smallest set of a failing case's differences from the reference that still fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from convcheck.baseline.model import Baseline
from convcheck.core.errors import RunError
from convcheck.core.results import CaseResult
from convcheck.judge.checks import precision
from convcheck.judge.jobs import Jobs
from convcheck.judge.verdict import judge
from convcheck.suite.schema import Case
from convcheck.suite.switches import Switch, switches, without


@dataclass(frozen=True)
class Explanation:
    result: CaseResult
    needed: list[Switch]
    """Without any one of these, it no longer fails as it did."""
    smallest: CaseResult
    """The verdict with only those switched on."""


def explain(jobs: Jobs, baseline: Baseline, case: Case, tried: Callable[[Switch, CaseResult], None]) -> Explanation:
    reference = jobs.suite.reference
    case = case.model_copy(update={"expect": None, "seeds": 1})
    result = judge(jobs, baseline, case)
    if result.outcome == "error":
        raise RunError(f"{case.name} cannot be judged, so it cannot be explained. {result.reason}")
    if result.outcome == "passed":
        return Explanation(result, [], result)
    causes = {finding.cause for finding in result.failures}
    needed = [replace(x, label=jobs.suite.secrets.hidden(x.label)) for x in switches(case, reference)]
    smallest, trials = result, 0
    off: list[Switch] = []
    # Round and round, since a switch that was needed may no longer be once another is off.
    untried = list(needed)
    while untried:
        switch, trials = untried.pop(0), trials + 1
        trial = without(case, reference, [*off, switch]).model_copy(
            update={"name": f"{case.name}-trial{trials}", "same_as": None}
        )
        verdict = judge(jobs, baseline, _declaring_what_ran(jobs, trial, case))
        if verdict.outcome == "failed" and causes & {finding.cause for finding in verdict.failures}:
            kept = needed[: needed.index(switch)]
            needed.remove(switch)
            off, smallest = [*off, switch], verdict
            untried += [x for x in kept if x not in untried]
        tried(switch, verdict)
    return Explanation(result, needed, replace(smallest, name=case.name))


def _declaring_what_ran(jobs: Jobs, trial: Case, case: Case) -> Case:
    """A command does not say which of its words sets the precision. Without that word, fp32 is no fault."""
    if not trial.command or not (ranks := jobs.run(trial).ranks):
        return trial
    ran, before = precision.infer_precision(ranks), precision.infer_precision(jobs.run(case).ranks)
    return trial if ran == before else trial.model_copy(update={"precision": ran})
