"""Runs every check, and puts the most likely root cause first."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from convcheck.causes import CAUSES
from convcheck.checks import (
    buffers,
    clipping,
    curve,
    data,
    finite,
    identity,
    kernels,
    mode,
    parameters,
    precision,
    proportions,
    ranks,
    scaling,
    settings,
    stability,
    start,
    underflow,
    updates,
)
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Suspect, Verdicts

Check = Callable[[Evidence], Verdicts]

# These hold for any seed and any length of run, since they need no bands.
INVARIANTS: tuple[Check, ...] = (finite.check, stability.check, scaling.check, ranks.check, parameters.stale_optimizer)
EXACT: tuple[Check, ...] = (
    *INVARIANTS,
    *(x.check for x in (precision, parameters, start, data, mode, settings, clipping, buffers, identity)),
    *(x.check for x in (underflow, updates, kernels)),
)
CHECKS: tuple[Check, ...] = (*EXACT, proportions.check, curve.check)

# What a band shows is an effect. These wait for a more exact cause, and vouch for suspects.
FROM_BANDS = ("gradient-scale", "update-scale", "held-out", "curve", "no-progress")
# These come late in a chain of events, so a cause that acted at an earlier step goes before them.
_ENDINGS = ("non-finite", "scale-collapse", "scale-overflow")
_LIBRARIES = (
    "torch",
    "torchvision",
    "jax",
    "triton",
    "cuda",
    "cudnn",
    "driver",
    "transformers",
    "accelerate",
    "lightning",
)


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    not_checked: list[NotChecked]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "failure"]


def diagnose(evidence: Evidence, checks: Iterable[Check] = CHECKS) -> Diagnosis:
    said = [verdict for check in checks for verdict in check(evidence)]
    findings = [x for x in said if isinstance(x, Finding)]
    # Statistics that are not finite are never intended.
    findings = [x for x in findings if x.cause not in evidence.intended or "not finite" in x.message]
    departed = any(x.cause in FROM_BANDS and x.severity == "failure" for x in findings)
    for suspect in (x for x in said if isinstance(x, Suspect) and x.finding.cause not in evidence.intended):
        if departed or suspect.warn:
            findings.append(suspect.finding if departed else replace(suspect.finding, severity="warning"))
    findings = ordered(findings + _after_resume(findings, evidence))
    if any(kernels.compiler_is_to_blame(evidence)):  # shown by experiment, which outranks any symptom
        findings.sort(key=lambda x: x.cause not in ("nondeterministic", "kernel-mismatch"))
    if findings and (lead := findings[0]).severity == "failure":
        hints = [_changed_libraries(evidence), _changed_layout(evidence) if lead.cause in FROM_BANDS else None]
        findings[0] = replace(lead, message="\n".join([lead.message, *filter(None, hints)]))
    return Diagnosis(findings, list(dict.fromkeys(x for x in said if isinstance(x, NotChecked))))


def ordered(findings: list[Finding]) -> list[Finding]:
    """One finding for each cause: failures before warnings, and roots before their echoes."""
    ranked = sorted(findings, key=lambda x: (x.severity != "failure", _rank(x.cause)))
    unique = list({x.cause: next(y for y in ranked if y.cause == x.cause) for x in ranked}.values())
    if unique and unique[0].cause in _ENDINGS and (end := unique[0].step):
        exact = [x for x in unique if x.severity == "failure" and x.cause not in ("curve", "held-out", "buffers")]
        if earlier := next((x for x in exact if x.step and x.step < end), None):
            unique.insert(0, unique.pop(unique.index(earlier)))
    return unique


def _rank(cause: str) -> int:
    return CAUSES.index(cause) if cause in CAUSES else 0


def _after_resume(findings: list[Finding], evidence: Evidence) -> list[Finding]:
    failures = [x for x in findings if x.severity == "failure" and x.step]
    first = min(failures, key=lambda x: (x.step, _rank(x.cause)), default=None)
    # Lost state shows at once in what is checked exactly, and within a few steps in the bands.
    if first and first.step and (resumed := [x for x in evidence.trace.resumed_after if 0 < first.step - x <= 5]):
        symptom = first.message.splitlines()[0]
        message = f"All was well until the program resumed after step {resumed[-1]}. {symptom}\n{identity.RESUME}"
        return [Finding("resume", first.step, first.where, message)]
    return []


def _changed_layout(evidence: Evidence) -> str | None:
    if evidence.other_layout and (evidence.running_statistics or evidence.reference.drew_random):
        return (
            "The batch is split otherwise than in the reference. If that changes BatchNorm's batch or dropout's "
            "draws, this layout needs a suite of its own."
        )
    return None


def _changed_libraries(evidence: Evidence) -> str | None:
    then, now = evidence.baseline.provenance, evidence.trace.environment
    both = (name for name in _LIBRARIES if name in then and name in now)
    changed = [f"{name} {then[name]} to {now[name]}" for name in both if then[name] != now[name]]
    return f"Changed since the baseline: {', '.join(changed)}." if changed else None
