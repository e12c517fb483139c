"""Checks that a difference listed under `intended:` really exists, and finds the step at which it begins.

Different data, starting weights or train modes invalidate the bands from that step on. Without this check, a stale
`intended:` entry would switch the bands off for the whole run.
"""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.causes import traits
from convcheck.core.findings import Finding, NotChecked, Suspect
from convcheck.judge.checks import data, gradient_scale, model
from convcheck.judge.checks.data import compare_batches
from convcheck.judge.evidence import Evidence
from convcheck.trace.signals import LOSS

# For each cause that invalidates the bands, the check that finds its first step.
_CHECKS = {"starting-weights": model.check_starting_weights, "data": data.check_data, "mode": model.check_train_mode}


def verify_intent(evidence: Evidence) -> Evidence:
    """Drop the intended differences that were not found, and set `banded_steps` from those that were."""
    declared = {cause for cause in evidence.intended if traits(cause).invalidates_bands}
    if not declared or not evidence.trace.records or evidence.baseline is None:
        return evidence
    plain = replace(evidence, intended=evidence.intended - declared)
    steps = {cause: step for cause in declared if (step := _find_first_step(cause, plain))}
    return replace(plain, intended=plain.intended | steps.keys(), banded_steps=min(steps.values(), default=1) - 1)


def _find_first_step(cause: str, evidence: Evidence) -> int | None:
    result = next(_CHECKS[cause](evidence), None)
    if isinstance(result, Suspect):
        result = result.finding
    if isinstance(result, Finding):
        return max(int(result.step or 1), 1)
    if isinstance(result, NotChecked) and result.check == cause:  # it could not be checked, so trust the suite
        return 1
    if cause == "mode":  # a module of the program's own may leave the bands only later
        return min(model.find_mode_changes(evidence), default=None)
    if cause != "data":
        return None
    # If the targets could not be compared, a difference in them first appears in the loss.
    first = evidence.comparison.first
    if first is None or first.family != LOSS or first.drift:
        return None
    if result is None and first.step not in steps_with_unknown_targets(evidence):
        return None
    # Different targets would not multiply the loss and every gradient by the same factor.
    scaled = any(isinstance(x, Finding) and x.step == first.step for x in gradient_scale.check_common_factor(evidence))
    return None if scaled else first.step


def steps_with_unknown_targets(evidence: Evidence) -> list[int]:
    return [x.step for x, expected in evidence.paired if not x.optimizer and not compare_batches(x, expected).targets]
