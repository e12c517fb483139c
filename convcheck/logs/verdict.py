"""One log's verdict."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from convcheck.core.findings import Finding, NotChecked
from convcheck.core.results import CaseResult, Note
from convcheck.logs import alone, names
from convcheck.logs.against import Banded, banded
from convcheck.logs.model import Curve, Log, Unreadable
from convcheck.logs.saying import at

# At one step, the more exact cause leads.
_ORDER = (
    "non-finite",
    "scale-collapse",
    "blow-up",
    "collapse",
    "held-out",
    "curve",
    "spike",
    "overfitting",
    "no-progress",
)
_ENDED_EARLY = 0.9


@dataclass(frozen=True)
class Reference:
    log: Log
    causes: frozenset[str]
    """Of what it shows by itself."""

    @classmethod
    def of(cls, log: Log) -> Reference:
        failures = [x for x in alone.findings(log) if x.severity == "failure"]
        if broken := next((x for x in failures if x.cause == "non-finite"), None):
            raise Unreadable(f"{broken.seen} Choose a healthy run.")
        if log.unread:
            raise Unreadable(log.unread)
        return cls(log, frozenset(x.cause for x in failures))


def judge(log: Log, references: list[Reference]) -> tuple[CaseResult, list[Banded]]:
    findings = [_unless_shared(x, references) for x in alone.findings(log)]
    # One that fails by itself in a way of its own is no healthy run.
    unfit = [x for x in references if x.causes - {finding.cause for finding in findings}]
    references = [x for x in references if not any(x is other for other in unfit)]
    bands: list[Banded] = []
    not_checked = [
        NotChecked(f"the run against {x.log.name}", f"that reference fails by itself, as {min(x.causes)}")
        for x in unfit
    ]
    for role in ("loss", "held_out") if references else ():
        if curve := getattr(log, role):
            try:
                bands.append(_banded(curve, [getattr(x.log, role) for x in references], bands))
            except Unreadable as why:
                not_checked.append(NotChecked(f"{curve.name} against the references", str(why).rstrip(".")))
    findings = _ordered(findings, [x for band in bands for x in band.findings()])
    findings += [x for band in bands[:1] for x in _ended_early(log, band, references)]
    reason = log.unread
    if (references or unfit) and not bands:
        reason = f"Cannot judge {not_checked[-1].check}: {not_checked[-1].reason}."
    elif max(map(len, log.losses)) < alone.FEWEST_POINTS:
        reason = f"It has fewer than {alone.FEWEST_POINTS} values of {log.losses[0].name}."
    rising = [x.name for x in log.losses if names.should_rise(x.name)]
    not_checked += [NotChecked(f"the shape of {name}", "it is no loss") for name in rising]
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
        checks=_checks(log, bands),
    )
    return result.with_notes([Note("read", x) for x in (*log.notes, *(band.sensitivity for band in bands))]), bands


def _checks(log: Log, bands: list[Banded]) -> list[str]:
    return [
        *(f"no inf or NaN in {x.name}" for x in (*log.losses, log.gradient) if x),
        *(f"the shape of {x.name}" for x in (*log.losses, log.scale) if x and not names.should_rise(x.name)),
        *(f"{x.curve.name} against the references" for x in bands),
    ]


def _banded(curve: Curve, theirs: list[Curve | None], earlier: list[Banded]) -> Banded:
    present = [x.finite() for x in theirs if x]
    if not present:
        raise Unreadable(f"No reference has what {curve.name} could be held to.")
    return banded(curve.finite(), present, next((x for x in earlier if x.curve.unit == curve.unit), None))


def _unless_shared(finding: Finding, references: list[Reference]) -> Finding:
    """A loss that rises or stands still in every reference does so by its nature."""
    if references and all(finding.cause in x.causes for x in references):
        return replace(finding, severity="warning").with_remarks("So it does in the references.")
    return finding


def _ordered(own: list[Finding], departures: list[Finding]) -> list[Finding]:
    """The earliest first. A departure is known only to within a window, and says less, so it follows."""
    own = sorted(own, key=lambda x: (x.step, _ORDER.index(x.cause)))
    return sorted(own + departures, key=lambda x: x.severity != "failure")


def _ended_early(log: Log, band: Banded, references: list[Reference]) -> list[Finding]:
    curve = band.curve
    ours = max(x.steps[-1] for x in log.losses if x.unit == curve.unit)
    theirs = np.median([max(x.steps[-1] for x in each.log.losses) for each in references])
    if ours < _ENDED_EARLY * theirs:
        seen = f"It ends at {curve.place(ours)}, and the references at {curve.place(theirs)}."
    elif band.last < _ENDED_EARLY * curve.steps[-1]:
        seen = f"A reference ends at {curve.place(band.last)}. The rest was judged by its own shape only."
    else:
        return []
    return [at(curve, "ended-early", band.last, seen, None, "warning")]
