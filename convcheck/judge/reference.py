"""Holds today's reference to the stored one, to tell a fault of the case from a change that affects every run."""

from __future__ import annotations

from dataclasses import replace

from convcheck.checks.diagnosis import FROM_BANDS, diagnose, ordered
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding
from convcheck.errors import RunError
from convcheck.judge.endings import problem
from convcheck.judge.inquiry import Inquiry
from convcheck.trace.signals import LOSS

_OTHER_START = ("starting-weights", "data")
# These decide which random numbers a program draws. An instruction set or a thread count moves only the last bit.
_DRAWS_DEPEND_ON = ("torch", "torchvision", "numpy", "transformers", "lightning", "pytorch_lightning", "device", "gpu")


def held_to_stored(inquiry: Inquiry, evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """The case's findings in the light of today's reference. Raises RunError if the two days are not comparable."""
    failures = [x for x in findings if x.severity == "failure"]
    doubtful = bool(failures) and failures[0].cause in (*FROM_BANDS, *_OTHER_START)
    if not doubtful and evidence.replay is None:
        return findings
    reference = inquiry.jobs.suite.reference
    run = inquiry.rerun("reference", reference)
    if reason := problem(run):
        if failures:
            return findings
        raise RunError(f"The reference, without which skipped steps cannot be judged, did not finish. {reason}")
    today = Inquiry(inquiry.jobs, inquiry.baseline, reference).witnessed(inquiry.evidence(run.ranks, reference))
    drifted = diagnose(today).failures
    # In another environment than the reference's, a case may draw other numbers all by itself.
    for subject, own, found, other in (
        ("the reference", today, drifted, evidence.baseline.provenance),
        ("this case", evidence, failures, today.trace.environment),
    ):
        if (changed := _changed(other, own.trace.environment)) and (how := _starts_otherwise(inquiry, own, found)):
            raise RunError(
                f"It is not comparable with the baseline. The environment differs ({changed}), and there {subject} "
                f"{how}.\nRecord a baseline in that environment, or draw weights and data from integers on the CPU."
            )
    if not drifted:
        return findings
    blame = "The fp32 reference itself no longer matches the baseline, so precision is not to blame."
    if failures:
        return [replace(findings[0], message=f"{findings[0].message}\n{blame}"), *findings[1:]]
    return ordered([*(replace(x, message=f"{x.message}\n{blame}") for x in drifted), *findings])


def _changed(then: dict[str, str], now: dict[str, str]) -> str:
    both = (name for name in _DRAWS_DEPEND_ON if name in then and name in now)
    return ", ".join(f"{name} {now[name]} against {then[name]}" for name in both if then[name] != now[name])


def _starts_otherwise(inquiry: Inquiry, evidence: Evidence, failures: list[Finding]) -> str | None:
    causes = {finding.cause for finding in failures}
    if "starting-weights" in causes:
        return "starts from other weights"
    if "data" in causes:
        return "sees other data"
    first_loss = any(x.family == LOSS and x.step == 1 for x in evidence.comparison.departures)
    if first_loss and inquiry.case.command and evidence.trace.drew_random:
        return "draws other random numbers in its forward"
    return None
