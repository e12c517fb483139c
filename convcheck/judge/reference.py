"""Holds today's reference to the stored one, to tell a fault of the case from a change that affects every run."""

from __future__ import annotations

from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import Finding
from convcheck.judge.diagnosis import WITHOUT_BANDS, diagnose, ordered
from convcheck.judge.evidence import Evidence
from convcheck.judge.follow_ups import Confirming, followed_up
from convcheck.judge.jobs import AS_IT_IS
from convcheck.judge.reruns import Reruns
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.environment import changes
from convcheck.trace.events import Opaque
from convcheck.trace.signals import LOSS


def held_to_stored(reruns: Reruns, evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """The case's findings in the light of today's reference. Raises RunError if the two days are not comparable."""
    if reason := _other_attention_masks(evidence):
        broken = diagnose(evidence, WITHOUT_BANDS)  # what holds for any seed holds for any masks
        if broken.failures:
            return broken.findings
        raise RunError(reason)
    failures = [x for x in findings if x.severity == "failure"]
    doubtful = bool(failures) and (traits(failures[0].cause).from_bands or traits(failures[0].cause).other_start)
    if not doubtful and evidence.replay is None:
        return findings
    reference = reruns.jobs.suite.reference
    run = reruns.run("reference", AS_IT_IS, reference)
    if reason := find_run_error(run):
        if failures:
            return findings
        raise RunError(f"The reference, without which skipped steps cannot be judged, did not finish. {reason}")
    own_reruns = Reruns(reruns.jobs, reruns.baseline.for_reference(), reference)
    standing = followed_up(own_reruns, own_reruns.evidence(run.ranks), [Confirming()])
    today, drifted = standing.evidence, standing.diagnosis.failures
    # In another environment than the reference's, a case may draw other numbers all by itself.
    for subject, own, found, other in (
        ("the reference", today, drifted, evidence.baseline.provenance),
        ("this case", evidence, failures, today.trace.environment),
    ):
        if (changed := _changed(other, own.trace.environment)) and (how := _starts_otherwise(reruns, own, found)):
            raise RunError(
                f"It is not comparable with the baseline. The environment differs ({changed}), and there {subject} "
                f"{how}.\nRecord a baseline in that environment, or draw weights and data from integers on the CPU."
            )
    if not drifted:
        if doubtful and (remark := _own_attention_masks(evidence)):
            return [findings[0].with_remarks(remark), *findings[1:]]
        return findings
    blame = "The fp32 reference itself no longer matches the baseline, so precision is not to blame."
    if failures:
        return [findings[0].with_remarks(blame), *findings[1:]]
    return ordered([*(x.with_remarks(blame) for x in drifted), *findings])


def _other_attention_masks(evidence: Evidence) -> str | None:
    """convcheck keeps both to one kernel, unless the program has left it no kernel in common."""
    ours, theirs = (trace.notes.get("attention_dropout") for trace in (evidence.trace, evidence.reference))
    if not ours or not theirs or ours == theirs or evidence.meant_to_differ:
        return None
    return (
        f"It is not comparable with the baseline. Its attention has dropout in the {ours} kernel, and the reference's "
        f"in the {theirs} kernel, which draws other masks.\nSet attention's dropout to 0 in both, or let both choose "
        "among the same kernels, the memory-efficient or the math kernel included."
    )


def _own_attention_masks(evidence: Evidence) -> str | None:
    kernel = next((x for x in evidence.probed(Opaque) if not x.reshapes), None)
    if kernel is None or not evidence.trace.drew_random:
        return None
    return f"If {kernel.name} has dropout, it may draw other masks than the reference. Set that dropout to 0 in both."


def _changed(then: dict[str, str], now: dict[str, str]) -> str:
    return ", ".join(f"{x.name} {x.now} against {x.then}" for x in changes(then, now) if x.affects_draws)


def _starts_otherwise(reruns: Reruns, evidence: Evidence, failures: list[Finding]) -> str | None:
    causes = {finding.cause for finding in failures}
    if "starting-weights" in causes:
        return "starts from other weights"
    if "data" in causes:
        return "sees other data"
    first_loss = any(x.family == LOSS and x.step == 1 for x in evidence.comparison.departures)
    if first_loss and reruns.case.command and evidence.trace.drew_random:
        return "draws other random numbers in its forward"
    return None
