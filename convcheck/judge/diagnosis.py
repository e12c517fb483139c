"""Runs every check, and puts the most likely root cause first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from convcheck.core.causes import FIRST_FROM_BANDS, rank, traits
from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found
from convcheck.judge.checks import (
    bands,
    clipping,
    data,
    distributed,
    format_cost,
    gradient_scale,
    kernels,
    lints,
    model,
    nonfinite,
    number_range,
    optimizer,
    precision,
    reproducibility,
    rounding,
    scaling,
)
from convcheck.judge.checks.data import compare
from convcheck.judge.checks.first_divergence import Phase, find_first_divergence
from convcheck.judge.checks.format_cost import differs_in_fp32
from convcheck.judge.checks.kernels import miscompiled_step
from convcheck.judge.evidence import Evidence
from convcheck.trace.environment import changes

_RESUME_SHOWS_WITHIN = 5
"""Steps. Lost state shows at once in what is checked exactly, and within a few steps in the bands."""
_EXPLAIN_ALL = ("init-order", "nondeterministic", "recipe-unstable", "duplicate-noise")
"""Their step is where they became plain. They hold of the whole run."""
FROM_ROUNDING = ("gradient-direction", "update-direction", "held-out", "curve", "no-progress")
"""What rounding that costs too much can also cause. It multiplies no gradient or update by a common factor."""
_OF_THE_FORWARD = {
    "starting-weights": "the starting weights",
    "data": "the inputs of the first module that runs",
    "mode": "the modules' modes",
}


class Tier(Enum):
    INVARIANT = "holds for any seed and any length of run, and is never intended"
    EXACT = "compares with the reference, or rests on a probe"
    BANDS = "needs the bands"
    COST = "measures what the format costs, which says nothing of whether the program also has a bug"
    NO_BANDS = "stands in for the bands where they do not hold"
    NO_TWINS = "is otherwise a part of what needs the bands"


# Of two findings with one cause, that of the earlier row is kept.
CHECKS: tuple[tuple[Callable[[Evidence], Verdicts], Tier], ...] = (
    (nonfinite.check_non_finite, Tier.INVARIANT),
    (nonfinite.check_fp32_stability, Tier.INVARIANT),
    (nonfinite.check_skipped_steps, Tier.INVARIANT),
    (scaling.check_scale_rule, Tier.INVARIANT),
    (distributed.check_ranks, Tier.INVARIANT),
    (model.check_stale_optimizer, Tier.INVARIANT),
    (precision.check_precision, Tier.EXACT),
    (model.check_parameters, Tier.EXACT),
    (model.check_starting_weights, Tier.EXACT),
    (data.check_data, Tier.EXACT),
    (lints.check_lints, Tier.EXACT),
    (model.check_train_mode, Tier.EXACT),
    (optimizer.check_settings, Tier.EXACT),
    (clipping.check_clipping, Tier.EXACT),
    (model.check_buffers, Tier.EXACT),
    (optimizer.check_optimizer_steps, Tier.EXACT),
    (reproducibility.check_reproducibility, Tier.EXACT),
    (number_range.check_fp8_scales, Tier.EXACT),
    (number_range.check_fp16_growth, Tier.EXACT),
    (scaling.check_underflow, Tier.EXACT),
    (rounding.check_lost_updates, Tier.EXACT),
    (rounding.check_precision_loss, Tier.EXACT),
    (rounding.check_stored_dtypes, Tier.EXACT),
    (format_cost.check_final_loss, Tier.EXACT),
    (kernels.check_kernels, Tier.EXACT),
    (gradient_scale.check_accumulation, Tier.BANDS),
    (gradient_scale.check_common_factor, Tier.BANDS),
    (bands.check_directions, Tier.BANDS),
    (bands.check_curve, Tier.BANDS),
    (bands.check_held_out, Tier.EXACT),
    (format_cost.check_loss_gap, Tier.COST),
    (nonfinite.check_blow_up, Tier.NO_BANDS),
    (bands.check_progress, Tier.NO_TWINS),
)
WHOLE_RUN = (Tier.INVARIANT, Tier.EXACT, Tier.BANDS, Tier.COST)
WITHOUT_TWINS = (Tier.INVARIANT, Tier.EXACT, Tier.NO_BANDS, Tier.NO_TWINS, Tier.COST)
WITHOUT_BANDS = (Tier.INVARIANT, Tier.NO_BANDS)


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    not_checked: list[NotChecked]
    fails_exactly: bool
    """Whether a fault of the program stands without the bands."""
    costs_too_much: bool = False
    """Whether the loss gap fails it. The bands must still look for a bug."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "failure"]

    @property
    def is_decided(self) -> bool:
        """Whether it fails for a cause that goes before any that bands could add."""
        return self.fails_exactly and rank(self.failures[0].cause) < rank(FIRST_FROM_BANDS)


def diagnose(evidence: Evidence, tiers: tuple[Tier, ...] | None = None) -> Diagnosis:
    tiers = tiers or (WHOLE_RUN if evidence.has_twins else WITHOUT_TWINS)
    said = [(verdict, tier) for check, tier in CHECKS if tier in tiers for verdict in check(evidence)]
    costs = [x for x, tier in said if tier is Tier.COST and not isinstance(x, NotChecked)]
    not_checked = list(dict.fromkeys(x for x, _ in said if isinstance(x, NotChecked)))
    said = [(x, tier) for x, tier in said if tier is not Tier.COST]
    certain = [
        (x, tier)
        for x, tier in said
        if isinstance(x, Finding) and (tier is Tier.INVARIANT or x.cause not in evidence.intended)
    ]
    findings = [finding for finding, _ in certain]
    shown = {x.cause for x in findings if traits(x.cause).from_bands and x.severity == "failure"}
    for suspect in (x for x, _ in said if isinstance(x, Suspect) and x.finding.cause not in evidence.intended):
        if shown and shown.isdisjoint(suspect.cannot_explain):
            findings.append(suspect.finding)
        elif suspect.warn:
            findings.append(replace(suspect.finding, severity="warning"))
    findings = ordered(findings + _after_resume(findings, evidence))
    findings = _earliest_first(findings, [x for x, tier in certain if tier is not Tier.BANDS])
    cost = None
    if costs and "precision-loss" not in evidence.intended:
        symptoms = [] if differs_in_fp32(evidence) else [x for x in findings if x.cause in FROM_ROUNDING]
        symptoms += [x for x in findings if _is_rounding_of(x, costs[0], evidence)]
        cost = _cost(costs[0], symptoms)
        findings = _with_cost(findings, cost, symptoms, [x for x, _ in certain])
    if miscompiled_step(evidence):  # shown by experiment, which outranks any symptom
        findings.sort(key=lambda x: not traits(x.cause).by_experiment)
    if findings and findings[0].severity == "failure":
        findings[0] = findings[0].with_remarks(
            *_agreeing(findings[0], evidence, not_checked),
            *_not_ruled_out(findings[0], evidence),
            *_remarks(findings[0], evidence),
        )
    return Diagnosis(
        findings,
        not_checked,
        any(x.severity == "failure" and tier is not Tier.BANDS for x, tier in certain),
        cost is not None and cost.severity == "failure",
    )


def _is_rounding_of(finding: Finding, cost: Finding | Suspect, evidence: Evidence) -> bool:
    """A module that cancels large terms is far from its fp32 copy though its kernels are right."""
    if finding.cause != "kernel-mismatch" or isinstance(cost, Suspect) or evidence.trace.notes.get("graphs"):
        return False
    return cost.severity == "failure" and f"{cost.where}.".startswith(f"{finding.where}.")


def _cost(verdict: Finding | Suspect, symptoms: list[Finding]) -> Finding:
    if isinstance(verdict, Finding):
        return verdict
    return replace(verdict.finding, severity="failure" if any(x.severity == "failure" for x in symptoms) else "warning")


def _with_cost(
    findings: list[Finding], cost: Finding, symptoms: list[Finding], certain: list[Finding]
) -> list[Finding]:
    """The cost of the format goes after every bug, and before the symptoms that it explains."""
    same = next((x for x in findings if x.cause == cost.cause), None)
    is_placed = same is not None and bool(same.where or same.source)
    if cost.severity == "warning":
        if same is None:
            return [*findings, cost]
        placed = same if is_placed else replace(same, where=cost.where, source=cost.source).with_remarks(str(cost.seen))
        return [placed if x is same else x for x in findings]
    if same and is_placed and same.severity == "failure" and same in certain:  # a line that loses precision needlessly
        return findings
    others = [x for x in findings if x is not same]
    bugs = [x for x in others if x.severity == "failure" and x not in symptoms]
    return [*bugs, cost, *(x for x in others if x not in bugs)]


def ordered(findings: list[Finding]) -> list[Finding]:
    """One finding for each cause: failures before warnings, and roots before their echoes."""
    by_cause: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda x: (x.severity != "failure", rank(x.cause))):
        by_cause.setdefault(finding.cause, finding)
    unique = list(by_cause.values())
    if unique and traits(unique[0].cause).ending and (end := unique[0].step):
        exact = [x for x in unique if x.severity == "failure" and not traits(x.cause).vague]
        if earlier := next((x for x in exact if x.step and x.step < end), None):
            unique.insert(0, unique.pop(unique.index(earlier)))
    return unique


def _earliest_first(findings: list[Finding], exact: list[Finding]) -> list[Finding]:
    """Nothing causes what came before it, so an exact failure at an earlier step than the leader's takes the lead."""
    if not findings or findings[0].cause in _EXPLAIN_ALL or not (step := findings[0].step):
        return findings
    failures = (x for x in findings if x in exact and x.severity == "failure" and not traits(x.cause).vague)
    earlier = [x for x in failures if x.step and x.step < step]
    lead = min(earlier, key=lambda x: x.step or 0, default=findings[0])
    return [lead, *(x for x in findings if x is not lead)]


def _agreeing(lead: Finding, evidence: Evidence, not_checked: list[NotChecked]) -> list[str]:
    """For a loss that differs at step 1, what was ruled out. Any of these would have led."""
    if lead.cause != "curve" or lead.step != 1:
        return []
    first = find_first_divergence(evidence)
    if first is None or (first.step, first.phase) != (1, Phase.FORWARD):
        return []
    unknown = evidence.intended | {x.check for x in not_checked}
    same = [words for cause, words in _OF_THE_FORWARD.items() if cause not in unknown]
    if not same:
        return []
    return [f"These agree with the reference's: {', '.join(same)}."]


def _not_ruled_out(lead: Finding, evidence: Evidence) -> list[str]:
    """Where the loss or a gradient differs for no known reason, what else would look like that."""
    first = find_first_divergence(evidence)
    if lead.cause not in ("curve", "gradient-direction") or first is None or first.phase is Phase.UPDATE:
        return []
    if first.step > min((x.step for x in evidence.trace.applied), default=1):
        return []
    remarks = []
    for record, expected in evidence.paired:
        if record.optimizer or record.step != first.step:
            continue
        if record.backwards != expected.backwards:
            counts = f"{record.backwards} against the reference's {expected.backwards}"
            remarks.append(f"The number of backward passes in this step is {counts}, and its loss is from them all.")
        if not compare(record, expected).targets:
            remarks.append("The loss's targets could not be compared, and other targets would look like this too.")
    return remarks


def _after_resume(findings: list[Finding], evidence: Evidence) -> list[Finding]:
    failures = [x for x in findings if x.severity == "failure" and x.step]
    first = min(failures, key=lambda x: (x.step, rank(x.cause)), default=None)
    if first is None or first.step is None:
        return []
    if resumed := [x for x in evidence.trace.resumed_after if 0 < first.step - x <= _RESUME_SHOWS_WITHIN]:
        seen = f"All was well until the program resumed after step {resumed[-1]}. {first.seen}"
        return [found("resume", first.step, first.where, seen, reproducibility.RESUME)]
    return []


def _remarks(lead: Finding, evidence: Evidence) -> list[str]:
    remarks = []
    if changed := changes(evidence.baseline.provenance, evidence.trace.environment):
        remarks.append(f"Changed since the baseline: {', '.join(f'{x.name} {x.then} to {x.now}' for x in changed)}.")
    split_matters = evidence.running_statistics or evidence.reference.drew_random
    if traits(lead.cause).from_bands and evidence.other_layout and split_matters:
        remarks.append(
            "The batch is split otherwise than in the reference. If that changes BatchNorm's batch or dropout's "
            "draws, this layout needs a suite of its own."
        )
    return remarks
