"""Runs the checks on a case's evidence, and puts the most likely root cause first.

`diagnose` has two stages. The filter decides which results count, and keeps one finding for each cause and source
line. The sort orders the findings by severity, kind of evidence, step, and the cause's rank in core/causes.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from convcheck.core.causes import Basis, rank, traits
from convcheck.core.findings import Finding, NotChecked, Shared, Suspect, Verdicts, found
from convcheck.judge.acceptance import find_acceptance, warn_of_moved_curves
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
    skipped_losses,
)
from convcheck.judge.checks.data import compare_batches
from convcheck.judge.checks.first_departure import Phase, find_first_departure
from convcheck.judge.checks.format_cost import differs_in_fp32
from convcheck.judge.checks.kernels import miscompiled_step
from convcheck.judge.evidence import Evidence
from convcheck.trace.environment import changes

_RESUME_SHOWS_WITHIN = 5
"""State lost in a resume fails the exact checks at once, and the band checks within this many steps."""
_SHARED = (
    "The reference has this fault too, so it does not fail the case. In a suite, fix both and refresh the baseline."
)
UNKNOWN_TARGETS = "The targets of the loss could not be compared, and different targets would look like this too."
_MAY_BE_SHARED = "With no reference to show whether this is deliberate, it does not fail the case."


class Tier(Enum):
    """What a check needs, which decides when it runs."""

    INVARIANT = auto()
    """The check holds for any seed and any length of run, and `intended:` cannot excuse it."""
    PROBE = auto()
    """The check reads what was measured in the case's own runs. It uses the reference only if there is one."""
    EXACT = auto()
    """The check compares the case with the reference."""
    BANDS = auto()
    """The check needs the bands."""
    COST = auto()
    """The check measures how much the number format itself raises the loss."""
    NO_BANDS = auto()
    """The check replaces a band check when no band applies, as for another seed."""
    NO_TWINS = auto()
    """The check replaces a band check when the baseline has no twins."""


Check = Callable[[Evidence], Verdicts]
# If two checks report the same cause at the same line, the finding of the earlier row is kept.
CHECKS: tuple[tuple[Check, Tier], ...] = (
    (nonfinite.check_non_finite, Tier.INVARIANT),
    (skipped_losses.check_skipped_losses, Tier.INVARIANT),
    (nonfinite.check_fp32_stability, Tier.INVARIANT),
    (nonfinite.check_skipped_steps, Tier.INVARIANT),
    (scaling.check_scale_rule, Tier.INVARIANT),
    (distributed.check_ranks, Tier.INVARIANT),
    (model.check_stale_optimizer, Tier.INVARIANT),
    (precision.check_precision, Tier.PROBE),
    (model.check_parameters, Tier.EXACT),
    (model.check_starting_weights, Tier.EXACT),
    (data.check_data, Tier.EXACT),
    (lints.check_lints, Tier.PROBE),
    (model.check_train_mode, Tier.EXACT),
    (optimizer.check_settings, Tier.EXACT),
    (clipping.check_clipping, Tier.PROBE),
    (model.check_buffers, Tier.EXACT),
    (optimizer.check_optimizer_steps, Tier.EXACT),
    (reproducibility.check_reproducibility, Tier.PROBE),
    (number_range.check_fp8_scales, Tier.PROBE),
    (number_range.check_fp16_growth, Tier.PROBE),
    (scaling.check_underflow, Tier.PROBE),
    (rounding.check_lost_updates, Tier.PROBE),
    (rounding.check_precision_loss, Tier.PROBE),
    (rounding.check_stored_dtypes, Tier.EXACT),
    (format_cost.check_final_loss, Tier.COST),
    (kernels.check_kernels, Tier.PROBE),
    (gradient_scale.check_accumulation, Tier.BANDS),
    (gradient_scale.check_common_factor, Tier.BANDS),
    (gradient_scale.check_unscaling, Tier.NO_TWINS),
    (bands.check_directions, Tier.BANDS),
    (bands.check_curve, Tier.BANDS),
    (bands.check_held_out, Tier.EXACT),
    (format_cost.check_loss_gap, Tier.COST),
    (nonfinite.check_blow_up, Tier.NO_BANDS),
    (bands.check_progress, Tier.NO_TWINS),
)
_WITH_TWINS = (Tier.INVARIANT, Tier.PROBE, Tier.EXACT, Tier.BANDS, Tier.COST)
_WITHOUT_BASELINE = (Tier.INVARIANT, Tier.PROBE, Tier.NO_BANDS, Tier.NO_TWINS, Tier.COST)
_WITHOUT_TWINS = (*_WITHOUT_BASELINE, Tier.EXACT)
INVARIANTS_ONLY = (Tier.INVARIANT, Tier.NO_BANDS)


@dataclass(frozen=True)
class _Entry:
    finding: Finding
    basis: Basis
    needs_bands: bool
    """Whether the finding fails only because a signal left its band, which can happen by chance."""

    @property
    def fails(self) -> bool:
        return self.finding.severity == "failure"


@dataclass(frozen=True)
class Diagnosis:
    entries: list[_Entry]
    """Sorted, with the most likely root cause first."""
    not_checked: list[NotChecked]

    @property
    def findings(self) -> list[Finding]:
        return [x.finding for x in self.entries]

    @property
    def failures(self) -> list[Finding]:
        return [x.finding for x in self.entries if x.fails]

    @property
    def fails_without_bands(self) -> bool:
        """Whether a bug was found that does not depend on the bands."""
        return any(x.fails and not x.needs_bands and x.basis is not Basis.FORMAT_COST for x in self.entries)

    @property
    def costs_too_much(self) -> bool:
        return any((x.fails or x.finding.accepted) and x.basis is Basis.FORMAT_COST for x in self.entries)

    @property
    def is_decided(self) -> bool:
        """Whether the first cause would stay first, whatever the bands showed."""
        return any(x.fails and x.basis <= Basis.MEASURED for x in self.entries)

    @property
    def reportable_before_twins(self) -> list[Finding]:
        """The findings, without the failures that were not measured directly, since twins may overturn those."""
        return [x.finding for x in self.entries if not x.fails or x.basis not in (Basis.INFERRED, Basis.SYMPTOM)]

    def led_by(self, finding: Finding, instead_of: Finding | None = None) -> Diagnosis:
        """Put a finding first. It is a new symptom, unless it replaces one of the findings."""
        old = next((x for x in self.entries if x.finding is instead_of), _Entry(finding, Basis.SYMPTOM, False))
        others = (x for x in self.entries if x is not old)
        return replace(self, entries=_one_for_each_place([replace(old, finding=finding), *others]))

    def with_remarks(self, *remarks: str) -> Diagnosis:
        """Add lines to the first finding."""
        first = self.entries[0].finding
        return self.led_by(first.with_remarks(*remarks), instead_of=first)

    def accepting(self, acceptances: tuple[str, ...]) -> Diagnosis:
        """Apply the acceptances again, because an experiment may have given a finding its place."""
        return replace(self, entries=_one_for_each_place(_accept(self.entries, acceptances)))

    def with_failures_of(self, other: Diagnosis) -> Diagnosis:
        entries = _one_for_each_place([*self.entries, *(x for x in other.entries if x.fails)])
        return replace(self, entries=sorted(entries, key=_order))


def diagnose(evidence: Evidence, tiers: tuple[Tier, ...] | None = None, only: list[Check] | None = None) -> Diagnosis:
    tiers = tiers or (_WITH_TWINS if evidence.has_twins else _WITHOUT_TWINS if evidence.baseline else _WITHOUT_BASELINE)
    checks = [(check, tier) for check, tier in CHECKS if tier in tiers and (only is None or check in only)]
    results = [(result, tier) for check, tier in checks for result in check(evidence)]
    not_checked = list(dict.fromkeys(x for x, _ in results if isinstance(x, NotChecked)))
    entries = _filter([(x, tier) for x, tier in results if not isinstance(x, NotChecked)], evidence)
    diagnosis = Diagnosis(sorted(entries, key=_order), not_checked)
    if not diagnosis.failures:
        return diagnosis
    return diagnosis.with_remarks(*_remarks(diagnosis.failures[0], evidence, not_checked))


def _filter(results: list[tuple[Finding | Suspect | Shared, Tier]], evidence: Evidence) -> list[_Entry]:
    """Drop intended and redundant findings, set the severity of suspects and shared faults, and deduplicate."""
    results = [
        (x, tier) for x, tier in results if tier is Tier.INVARIANT or _finding_of(x).cause not in evidence.intended
    ]
    faults = _list_shared_faults(evidence)
    results = [(Shared(x) if isinstance(x, Finding) and x.cause in faults else x, tier) for x, tier in results]
    failures = [(x, tier) for x, tier in results if isinstance(x, Finding) and x.severity == "failure"]
    band_failures = {x.cause for x, _ in failures if traits(x.cause).from_bands}
    costs = [x for x, tier in failures if tier is Tier.COST]
    entries = []
    # Suspects go last, so that a definite finding with the same cause and line is kept instead.
    for result, tier in sorted(results, key=lambda x: isinstance(x[0], Suspect)):
        finding = _finding_of(result)
        if _is_explained_by_rounding(finding, [x for x, _ in failures], evidence):
            continue
        if isinstance(result, Shared):
            finding = replace(finding, severity="warning").with_remarks(
                _SHARED if evidence.baseline else _MAY_BE_SHARED
            )
        elif isinstance(result, Suspect) and not (band_failures and band_failures.isdisjoint(result.cannot_explain)):
            if not result.warn:
                continue
            finding = replace(finding, severity="warning")
        needs_bands = tier is Tier.BANDS or isinstance(result, Suspect)
        basis = Basis.FORMAT_COST if tier is Tier.COST else _basis(finding, needs_bands, costs, evidence)
        entries.append(_Entry(finding, basis, needs_bands))
    entries = _accept(entries, evidence.accepted)
    return _one_for_each_place([*entries, *_blame_resume(entries, evidence)])


def _accept(entries: list[_Entry], acceptances: tuple[str, ...]) -> list[_Entry]:
    """Turn accepted findings into warnings. If one was a failure, leaving the bands no longer shows another fault."""
    marked = [replace(x, finding=replace(x.finding, accepted=find_acceptance(x.finding, acceptances))) for x in entries]
    known = [x.finding for x in marked if x.fails and x.finding.accepted]
    # An accepted difference that was found in fp32 is no sign that the bands were left.
    others = [x for x in marked if x.needs_bands or not x.finding.accepted]
    if known and any(x.fails and traits(x.finding.cause).from_bands for x in others):
        marked = [x for x in marked if x.finding.accepted or not traits(x.finding.cause).from_bands]
        marked.append(_Entry(warn_of_moved_curves(known[0]), Basis.SYMPTOM, needs_bands=False))
    return [
        replace(x, finding=replace(x.finding, severity="warning"))
        if x.finding.accepted or (known and x.needs_bands)
        else x
        for x in marked
    ]


def _list_shared_faults(evidence: Evidence) -> list[str]:
    """Return the reference's own faults. It trained in spite of them, so they do not excuse a case that does not."""
    faults = evidence.baseline.faults if evidence.baseline else []
    has_broken_down = faults and (nonfinite.failing_step(evidence.ranks) or nonfinite.excessive_skips(evidence.trace))
    return [] if has_broken_down else faults


def _finding_of(result: Finding | Suspect | Shared) -> Finding:
    return result if isinstance(result, Finding) else result.finding


def _is_explained_by_rounding(finding: Finding, failures: list[Finding], evidence: Evidence) -> bool:
    """Whether a kernel mismatch is only the effect of a precision-loss failure inside the same module."""
    if finding.cause != "kernel-mismatch" or not finding.where or evidence.trace.notes.get("graphs"):
        return False
    return any(x.cause == "precision-loss" and f"{x.where}.".startswith(f"{finding.where}.") for x in failures)


def _basis(finding: Finding, needs_bands: bool, costs: list[Finding], evidence: Evidence) -> Basis:
    basis = traits(finding.cause).basis
    if finding.cause == "kernel-mismatch" and miscompiled_step(evidence):  # the same case is healthy in eager mode
        return Basis.WHOLE_RUN
    if basis is Basis.SYMPTOM and costs and differs_in_fp32(evidence):  # so the format's cost does not explain it
        return Basis.INFERRED
    return max(basis, Basis.INFERRED) if needs_bands else basis


def _blame_resume(entries: list[_Entry], evidence: Evidence) -> Iterator[_Entry]:
    """If the first failure comes just after a resume, the resume is the likely cause."""
    dated = [x for x in entries if x.fails and x.finding.step and x.basis is not Basis.FORMAT_COST]
    if not dated:
        return
    first = min(dated, key=lambda x: (x.finding.step, rank(x.finding.cause)))
    step = first.finding.step or 0
    if resumes := [x for x in evidence.trace.resumed_after if 0 < step - x <= _RESUME_SHOWS_WITHIN]:
        seen = f"No check failed until the program resumed after step {resumes[-1]}. {first.finding.seen}"
        resume = found("resume", step, first.finding.where, seen, reproducibility.RESUME)
        yield _Entry(resume, Basis.MEASURED, first.needs_bands)


def _one_for_each_place(entries: list[_Entry]) -> list[_Entry]:
    """Keep one finding per cause and line, preferring a failure. A later one with no line counts as a duplicate."""
    kept: list[_Entry] = []
    for entry in sorted(entries, key=lambda x: not x.fails):
        cause, source = entry.finding.cause, entry.finding.source
        alike = (x.finding for x in kept if x.finding.accepted == entry.finding.accepted)
        if not any(x.cause == cause and source in (None, x.source) for x in alike):
            kept.append(entry)
    return kept


def _order(entry: _Entry) -> tuple[bool, Basis, float, int]:
    """Sort measured faults by step, since a cause precedes its effects. Other findings have only approximate steps."""
    cause = entry.finding.cause
    has_exact_step = entry.basis is Basis.MEASURED and not traits(cause).from_start
    return not entry.fails, entry.basis, (entry.finding.step or 1) if has_exact_step else 1, rank(cause)


def _remarks(lead: Finding, evidence: Evidence, not_checked: list[NotChecked]) -> Iterator[str]:
    """Give the context that helps to act on the first failure."""
    if evidence.baseline is None:
        return
    if lead.cause in ("curve", "gradient-direction"):
        yield from _other_explanations(lead, evidence, not_checked)
    if changed := changes(evidence.baseline.provenance, evidence.trace.environment):
        yield f"Changed from the reference's run: {', '.join(f'{x.name} {x.then} to {x.now}' for x in changed)}."
    split_matters = evidence.running_statistics or evidence.reference.drew_random
    if traits(lead.cause).from_bands and evidence.other_layout and split_matters:
        yield (
            "This case splits the batch over ranks or micro-batches differently from the reference. If that changes "
            "BatchNorm's statistics or the dropout masks, it needs a reference that splits the batch in the same way."
        )


def _other_explanations(lead: Finding, evidence: Evidence, not_checked: list[NotChecked]) -> Iterator[str]:
    """For an unexplained difference at the first step, say what was ruled out and what was not."""
    first = find_first_departure(evidence)
    first_update = min((x.step for x in evidence.trace.applied), default=1)
    if first is None or first.phase is Phase.UPDATE or first.step > first_update:
        return
    if (lead.cause, lead.step, first.step, first.phase) == ("curve", 1, 1, Phase.FORWARD):
        inputs = {
            "starting-weights": "the starting weights",
            "data": "the inputs of the first module that runs",
            "mode": "each module's train or eval mode",
        }
        unknown = evidence.intended | {x.check for x in not_checked}
        if same := [words for cause, words in inputs.items() if cause not in unknown]:
            yield f"These were checked and match the reference: {', '.join(same)}."
    for record, expected in evidence.paired:
        if record.optimizer or record.step != first.step:
            continue
        if record.backwards != expected.backwards:
            yield (
                f"The number of backward passes in this step is {record.backwards}, and {expected.backwards} in the "
                "reference. The step's loss comes from all of them."
            )
        if not compare_batches(record, expected).targets:
            yield UNKNOWN_TARGETS
