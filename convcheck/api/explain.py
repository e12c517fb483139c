"""`convcheck explain`: finds the smallest set of a case's differences from the reference that makes it fail.

Each difference (a flag, a suite key or an environment variable) is undone in turn. If the case still fails with the
same cause, that difference stays undone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from convcheck.baseline.model import Baseline
from convcheck.core.errors import RunError, UsageError
from convcheck.core.results import CaseResult
from convcheck.judge.checks.precision import infer_precision
from convcheck.judge.jobs import Jobs
from convcheck.judge.verdict import judge
from convcheck.suite.differences import Difference, find_differences, undo_differences
from convcheck.suite.schema import Case

_LAUNCHES_PER_VERDICT = 3


@dataclass(frozen=True)
class Explanation:
    needed: list[Difference]
    """Without any one of these, the case no longer fails in the same way."""
    result: CaseResult
    """The verdict with only the needed differences. It is a pass if the original case passes."""


def require_one_case(cases: list[Case]) -> Case:
    if len(cases) > 1:
        raise UsageError(f"Pick one case with -k: {', '.join(case.name for case in cases)}.")
    return cases[0]


def explain_case(
    jobs: Jobs, baseline: Baseline, case: Case, on_trial: Callable[[Difference, CaseResult], None]
) -> Explanation:
    """`on_trial` is called with each difference that was undone, and the verdict without it."""
    reference = jobs.suite.reference
    needed = [replace(x, label=jobs.suite.secrets.hidden(x.label)) for x in find_differences(case, reference)]
    jobs.announce(_LAUNCHES_PER_VERDICT * (1 + len(needed)))
    case = case.model_copy(update={"expect": None, "seeds": 1})
    result = judge(jobs, baseline, case)
    if result.outcome == "error":
        raise RunError(f"{case.name} cannot be judged, so it cannot be explained. {result.reason}")
    if result.outcome == "passed":
        return Explanation([], result)
    causes = {finding.cause for finding in result.failures}
    undone: list[Difference] = []
    untried, trials = list(needed), 0
    while untried:
        difference, trials = untried.pop(0), trials + 1
        trial = undo_differences(case, reference, [*undone, difference])
        trial = trial.model_copy(update={"name": f"{case.name}-trial{trials}", "same_as": None})
        verdict = judge(jobs, baseline, _declare_observed_precision(jobs, trial, case))
        if verdict.outcome == "failed" and causes & {finding.cause for finding in verdict.failures}:
            # A difference that seemed to be needed earlier may not be, now that this one is gone.
            untried += [x for x in needed[: needed.index(difference)] if x not in untried]
            needed.remove(difference)
            undone.append(difference)
            result = verdict
        on_trial(difference, verdict)
    return Explanation(needed, replace(result, name=case.name))


def _declare_observed_precision(jobs: Jobs, trial: Case, case: Case) -> Case:
    """Set the trial's `precision` to the observed one, so that removing a flag such as --amp does not fail it."""
    if not trial.command or not (ranks := jobs.run(trial).ranks):
        return trial
    observed, original = infer_precision(ranks), infer_precision(jobs.run(case).ranks)
    return trial if observed == original else trial.model_copy(update={"precision": observed})
