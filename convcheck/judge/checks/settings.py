"""Each tensor is trained with the reference's learning rates and other optimizer settings."""

from __future__ import annotations

from convcheck.core.findings import Finding, Suspect, Verdicts, found
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.parting import Phase, causes_beyond
from convcheck.judge.facts.settings import SettingDifference, setting_differences


def check(evidence: Evidence) -> Verdicts:
    for difference in setting_differences(evidence):
        if difference.first.is_a_choice and not difference.only_ahead:
            yield Suspect(_differs(difference, evidence), cannot_explain=causes_beyond(evidence, Phase.UPDATE))
        elif not difference.only_ahead:
            yield _differs(difference, evidence)
        elif difference.first.key == "lr":
            seen = "The schedule advances on steps that the scaler skips, so those rates are never applied."
            remedy = "This is common and mild. To avoid it, step the scheduler only when the scale did not fall."
            yield found("schedule", difference.first.record.step, None, seen, remedy, severity="warning")
    for ours, theirs in zip(evidence.trace.models, evidence.reference.models, strict=False):
        if ours.optimizer == theirs.optimizer and ours.optimizer_class != theirs.optimizer_class:
            seen = f"The optimizer is {ours.optimizer_class}, and the reference's is {theirs.optimizer_class}."
            remedy = "Check that the two take the same step."
            finding = found("settings", ours.step, None, seen, remedy, expected=theirs.optimizer_class)
            finding = finding.at_call("It was built", ours.built)
            yield Suspect(finding, cannot_explain=causes_beyond(evidence, Phase.UPDATE))


def _differs(difference: SettingDifference, evidence: Evidence) -> Finding:
    first, seen = difference.first, str(difference)
    if first.key != "lr":
        cause, remedy = "settings", "Use the same value, or declare `intended: [settings]`."
    elif difference.stuck and "schedule" not in evidence.intended:
        cause, seen = "stale-scheduler", f"{seen} It never changes again."
        remedy = "Build the scheduler from the optimizer that really steps, after any set-up that replaces its groups."
    else:
        cause = "schedule"
        remedy = "Use the same rate and schedule, stepped once for each update, or declare `intended: [schedule]`."
    return found(cause, first.record.step, first.tensor, seen, remedy, expected=difference.expected)
