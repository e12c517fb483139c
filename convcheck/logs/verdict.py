"""Judges one log: runs the shape checks, compares it with the references, and builds its result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convcheck.core.findings import Finding, NotChecked
from convcheck.core.results import CaseResult, Note
from convcheck.logs.column_names import are_one_quantity, is_held_out, should_rise
from convcheck.logs.model import Curve, Log, Unreadable, as_warning
from convcheck.logs.non_finite import MIN_VALUES, RUN_CHECK, explain_unclear_end
from convcheck.logs.reference_band import BandedCurve, build_band
from convcheck.logs.shape_checks import check_shape

# Among findings at the same step, the more specific cause comes first.
_ORDER = ["non-finite", "scale-collapse", "blow-up", "collapse", "held-out", "spike", "overfitting", "no-progress"]
_ORDER += ["inconclusive"]
_ENDED_EARLY = 0.9
"""A run that is shorter than this share of another gets a warning."""


@dataclass(frozen=True)
class Reference:
    log: Log
    causes: frozenset[str]
    """The causes with which this reference itself fails the shape checks."""

    @classmethod
    def of(cls, log: Log) -> Reference:
        failures = [x for x in check_shape(log) if x.severity == "failure"]
        if non_finite := next((x for x in failures if x.cause == "non-finite"), None):
            raise Unreadable(f"{non_finite.seen} Choose a healthy run.")
        if log.ending and log.ending.kind == "non-finite":
            raise Unreadable(f"{log.ending.seen} Choose a healthy run.")
        if log.problem:
            raise Unreadable(log.problem)
        return cls(log, frozenset(x.cause for x in failures))


def judge(log: Log, references: list[Reference]) -> tuple[CaseResult, list[BandedCurve]]:
    """Return the log's result, and its losses with their bands, for plotting."""
    findings = [_excuse_if_in_references(x, references) for x in check_shape(log)]
    healthy, not_checked = [], []
    for reference in references:
        if reference.causes - {finding.cause for finding in findings}:
            why = f"that reference itself fails with {min(reference.causes)}"
            not_checked.append(NotChecked(f"the run against {reference.log.name}", why))
        else:
            healthy.append(reference)
    bands, not_compared = _build_bands(log, healthy) if healthy else ([], [])
    not_checked += not_compared
    findings = _sort_findings(findings, [*_check_ending(log), *(x for band in bands for x in band.check())])
    if bands:
        findings += _check_length(log, bands[0], healthy)

    reason = _explain_no_verdict(log)
    if references and not bands and not reason:
        reason = f"Cannot judge {not_checked[-1].check}: {not_checked[-1].reason}."
    rising = [x.name for x in log.losses if should_rise(x.name)]
    not_checked += [NotChecked(f"the shape of {name}", "by its name it is not a loss") for name in rising]
    failed = any(x.severity == "failure" for x in findings)
    result = CaseResult(
        log.name,
        "failed" if failed else "error" if reason else "passed",
        findings=findings,
        reason=None if failed else reason,
        not_checked=not_checked,
        precision="",
        band_used=round(max(x.band_used for x in bands), 3) if bands else None,
        steps=len(log.losses[0]),
        checks=_list_checks(log, bands),
    )
    notes = [*log.notes, *(band.describe_sensitivity() for band in bands)]
    return result.with_notes([Note("read", note) for note in notes]), bands


def _explain_no_verdict(log: Log) -> str | None:
    """Say why the log cannot pass, even if none of its checks fails."""
    if log.ending and log.ending.kind == "crashed":
        return f"{log.ending.seen} The losses up to there show no failure."
    if max(map(len, log.losses)) < MIN_VALUES:
        return f"The log has fewer than {MIN_VALUES} values of {log.losses[0].name}."
    return log.problem or explain_unclear_end(log)


def _check_ending(log: Log) -> list[Finding]:
    curve = log.losses[0]
    if not log.ending or log.ending.kind == "crashed":
        return []
    if log.ending.kind == "interrupted":
        return [curve.warning("ended-early", curve.steps[-1], log.ending.seen)]
    seen = f"{log.ending.seen} The last value of {curve.name} is at {curve.describe_step(curve.steps[-1])}."
    return [curve.failure("non-finite", curve.steps[-1], seen, RUN_CHECK)]


def _build_bands(log: Log, references: list[Reference]) -> tuple[list[BandedCurve], list[NotChecked]]:
    bands, not_checked = [], []
    for part in (log, *log.peers):
        own: list[BandedCurve] = []
        for role in ("loss", "held_out"):
            if curve := getattr(part, role):
                try:
                    own.append(_compare(curve, [_find_counterpart(curve, role, log, x.log) for x in references], own))
                except Unreadable as error:
                    not_checked.append(NotChecked(f"{curve.name} against the references", str(error).rstrip(".")))
        bands += own
    return bands, not_checked


def _excuse_if_in_references(finding: Finding, references: list[Reference]) -> Finding:
    """Turn a failure into a warning if every reference has it too: that shape is then normal for this loss."""
    if references and all(finding.cause in x.causes for x in references):
        return as_warning(finding, "The references do the same.")
    return finding


def _find_counterpart(curve: Curve, role: str, log: Log, reference: Log) -> Curve | None:
    """Find the reference's curve in the same role. Where there are several losses, it must also have the same name."""
    if not log.peers and not reference.peers:
        return reference.loss if role == "loss" else reference.held_out
    same = [x for x in reference.losses if are_one_quantity([x.name, curve.name])]
    return next((x for x in same if is_held_out(x.name) == is_held_out(curve.name)), None)


def _compare(curve: Curve, references: list[Curve | None], earlier: list[BandedCurve]) -> BandedCurve:
    present = [x.finite() for x in references if x]
    if not present:
        raise Unreadable(f"No reference has a column that corresponds to {curve.name}.")
    return build_band(curve.finite(), present, next((x for x in earlier if x.curve.unit == curve.unit), None))


def _sort_findings(from_shape: list[Finding], others: list[Finding]) -> list[Finding]:
    """Sort failures before warnings, and then by step. The others come last in each, being less specific."""
    from_shape = sorted(from_shape, key=lambda x: (x.step, _ORDER.index(x.cause)))
    return sorted(from_shape + others, key=lambda x: x.severity != "failure")


def _check_length(log: Log, band: BandedCurve, references: list[Reference]) -> list[Finding]:
    curve = band.curve
    end = max(x.steps[-1] for x in log.losses if x.unit == curve.unit)
    reference_end = np.median([max(x.steps[-1] for x in each.log.losses) for each in references])
    if end < _ENDED_EARLY * reference_end:
        seen = (
            f"The run ends at {curve.describe_step(end)}, and the references at {curve.describe_step(reference_end)}."
        )
    elif band.last_step < _ENDED_EARLY * curve.steps[-1]:
        seen = f"A reference ends at {curve.describe_step(band.last_step)}. After that, only the shape was checked."
    else:
        return []
    return [curve.warning("ended-early", band.last_step, seen)]


def _list_checks(log: Log, bands: list[BandedCurve]) -> list[str]:
    checks = {
        "whether every loss is finite": True,
        "whether the gradient norm is finite": log.gradient,
        "the shape of the training loss": log.loss and not should_rise(log.loss.name),
        "the shape of the held-out loss": log.held_out and not should_rise(log.held_out.name),
        "the loss scale": log.scale,
    }
    compared = [f"{x.curve.name} against the references" for x in bands]
    return [check for check, is_done in checks.items() if is_done] + compared
