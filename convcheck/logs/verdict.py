"""Judges one log: runs the shape checks, compares it with the references, and builds its result."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import Finding, NotChecked
from convcheck.core.results import CaseResult, Note
from convcheck.logs.column_names import are_one_quantity, is_held_out, should_rise
from convcheck.logs.model import Curve, Log, Unreadable
from convcheck.logs.non_finite import MIN_VALUES, explain_unclear_end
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
    bands: list[BandedCurve] = []
    for part in (log, *log.peers) if healthy else ():
        own: list[BandedCurve] = []
        for role in ("loss", "held_out"):
            if curve := getattr(part, role):
                try:
                    own.append(_compare(curve, [_find_counterpart(curve, role, log, x.log) for x in healthy], own))
                except Unreadable as error:
                    not_checked.append(NotChecked(f"{curve.name} against the references", str(error).rstrip(".")))
        bands += own
    findings = _sort_findings(findings, [x for band in bands for x in band.check()])
    if bands:
        findings += _check_length(log, bands[0], healthy)

    reason = log.problem or explain_unclear_end(log)
    if references and not bands:
        reason = f"Cannot judge {not_checked[-1].check}: {not_checked[-1].reason}."
    elif max(map(len, log.losses)) < MIN_VALUES:
        reason = f"The log has fewer than {MIN_VALUES} values of {log.losses[0].name}."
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


def _excuse_if_in_references(finding: Finding, references: list[Reference]) -> Finding:
    """Turn a failure into a warning if every reference has it too: that shape is then normal for this loss."""
    if references and all(finding.cause in x.causes for x in references):
        return replace(finding, severity="warning").with_remarks("The references do the same.")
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


def _sort_findings(from_shape: list[Finding], from_bands: list[Finding]) -> list[Finding]:
    """Sort failures before warnings, and then by step. Band findings come last in each, being less specific."""
    from_shape = sorted(from_shape, key=lambda x: (x.step, _ORDER.index(x.cause)))
    return sorted(from_shape + from_bands, key=lambda x: x.severity != "failure")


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
    return [
        *(f"no inf or NaN in {x.name}" for x in (*log.losses, *log.terms, log.gradient) if x),
        *(f"the shape of {x.name}" for x in (*log.losses, log.scale) if x and not should_rise(x.name)),
        *(f"{x.curve.name} against the references" for x in bands),
    ]
