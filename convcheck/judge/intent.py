"""`intended:` excuses a difference that is there, and the bands hold until it first acts."""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.causes import traits
from convcheck.core.findings import Finding, Suspect
from convcheck.judge.checks import data, gradient_scale, model
from convcheck.judge.checks.data import compare
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import LOSS

# For each cause that costs the bands, the check that finds its first step.
_CHECKS = {"starting-weights": model.check_starting_weights, "data": data.check_data, "mode": model.check_train_mode}


def with_intent_checked(evidence: Evidence) -> Evidence:
    declared = {cause for cause in evidence.intended if traits(cause).costs_bands}
    if not declared or not evidence.trace.records:
        return evidence
    plain = replace(evidence, intended=evidence.intended - declared)
    steps = {cause: step for cause in declared if (step := _first_step(cause, plain))}
    return replace(plain, intended=plain.intended | steps.keys(), banded_steps=min(steps.values(), default=1) - 1)


def _first_step(cause: str, evidence: Evidence) -> int | None:
    said = next(_CHECKS[cause](evidence), None)
    if isinstance(said, Suspect):
        said = said.finding
    if isinstance(said, Finding):
        return max(int(said.step or 1), 1)
    if said is not None and said.check == cause:  # if it could not be checked, the suite's word stands
        return 1
    if cause != "data":
        return None
    # Data that were not compared show only in the loss, and no later than anywhere else.
    first = evidence.comparison.first
    if first is None or first.family != LOSS or first.drift:
        return None
    if said is None and first.step not in steps_with_unseen_targets(evidence):
        return None
    # They would not multiply the loss and every gradient by one factor.
    scaled = any(isinstance(x, Finding) and x.step == first.step for x in gradient_scale.check_common_factor(evidence))
    return None if scaled else first.step


def steps_with_unseen_targets(evidence: Evidence) -> list[int]:
    return [x.step for x, expected in evidence.paired if not x.optimizer and not compare(x, expected).targets]
