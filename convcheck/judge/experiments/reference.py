"""Experiments that run the reference again, to keep a case from being blamed for what is not its fault."""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.judge.checks.kernels import describe_different_dropout_kernels
from convcheck.judge.evidence import Evidence
from convcheck.judge.experiments.twins import ConfirmDeparture
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import UNCHANGED, UNPROBED
from convcheck.judge.noise import with_noise
from convcheck.judge.replay_plan import needs_replay
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.environment import changes
from convcheck.trace.events import Opaque
from convcheck.trace.signals import LOSS


class NoiseInQuickCheck(Experiment):
    """Makes the second run of the reference that a quick check leaves out, if noise could explain a failure."""

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.jobs.quick and any(traits(x.cause).may_be_noise for x in investigation.diagnosis.failures)

    def run(self, investigation: Investigation) -> None:
        reference = investigation.jobs.suite.reference
        first = investigation.run("reference", UNCHANGED, reference)
        second = investigation.run("repeat", replace(UNPROBED, attempt=1), reference)
        if not find_run_error(second):
            investigation.use_baseline(with_noise(investigation.evidence.required_baseline, first.ranks, second.ranks))


class Replay(Experiment):
    """Centres the bands on a reference that skips the same steps as the case, and has its intended differences."""

    def is_needed(self, investigation: Investigation) -> bool:
        return needs_replay(investigation.evidence)

    def run(self, investigation: Investigation) -> None:
        if replay := investigation.replay_for(investigation.evidence):
            investigation.add(replay)


class TodaysReference(Experiment):
    """Judges a fresh run of the reference against the baseline, to detect a change that affects every run.

    A replay is also a fresh run of the reference, so without this experiment it would hide such a change.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        return self._failure_may_be_environmental(investigation) or investigation.evidence.replay is not None

    def run(self, investigation: Investigation) -> None:
        diagnosis, reference = investigation.diagnosis, investigation.jobs.suite.reference
        run = investigation.run("reference", UNCHANGED, reference)
        if reason := find_run_error(run):
            if diagnosis.failures:
                return
            raise RunError(f"The reference is needed to judge the skipped steps, and it did not finish. {reason}")
        baseline = investigation.evidence.required_baseline
        today = Investigation(investigation.jobs, baseline.for_reference(), reference, run.ranks)
        today.run_experiments([ConfirmDeparture()])
        _require_comparable("the reference", today, baseline.provenance)
        _require_comparable("this case", investigation, today.evidence.trace.environment)
        if today.diagnosis.failures:
            if not diagnosis.failures:
                diagnosis = diagnosis.with_failures_of(today.diagnosis)
            remark = (
                f"The {baseline.precision} reference itself no longer matches the baseline, so both share the cause."
            )
            investigation.diagnosis = diagnosis.with_remarks(remark)
        elif self._failure_may_be_environmental(investigation) and (
            kernel := find_kernel_with_own_dropout(investigation.evidence)
        ):
            investigation.diagnosis = diagnosis.with_remarks(
                f"If {kernel} has dropout, it may draw different masks from the reference. Set it to 0 in both."
            )

    def _failure_may_be_environmental(self, investigation: Investigation) -> bool:
        causes = [traits(x.cause) for x in investigation.diagnosis.failures[:1]]
        return any(x.from_bands or x.may_be_environment for x in causes)


def _require_comparable(subject: str, investigation: Investigation, other_environment: dict[str, str]) -> None:
    """Raise RunError if a run starts differently and a change of environment can explain that."""
    evidence = investigation.evidence
    changed = [x for x in changes(other_environment, evidence.trace.environment) if x.affects_draws]
    if changed and (how := _describe_different_start(investigation)):
        listed = ", ".join(f"{x.name} {x.now} against {x.then}" for x in changed)
        raise RunError(
            f"This case is not comparable with the baseline. The environment differs ({listed}), and {subject} now "
            f"{how}.\nRun the reference in this environment, or generate weights and data from integers on the CPU. "
            "In a suite, that means a new baseline."
        )


def _describe_different_start(investigation: Investigation) -> str | None:
    evidence, causes = investigation.evidence, {x.cause for x in investigation.diagnosis.failures}
    if "starting-weights" in causes:
        return "starts from different weights"
    if "data" in causes:
        return "gets different data"
    first_loss_differs = any(x.family == LOSS and x.step == 1 for x in evidence.comparison.departures)
    if first_loss_differs and investigation.case.command and evidence.trace.drew_random:
        return "draws different random numbers in its forward pass"
    return None


def find_kernel_with_own_dropout(evidence: Evidence) -> str | None:
    """Name a custom kernel, such as flash-attn's, that may draw random numbers where convcheck cannot align them."""
    kernel = next((x for x in evidence.probed(Opaque) if not x.reshapes), None)
    return kernel.name if kernel and evidence.trace.drew_random else None


def explain_different_dropout_masks(evidence: Evidence) -> str | None:
    """Explain why a case is not comparable, if the program left it no attention kernel in common with the reference."""
    if evidence.baseline is None or evidence.why_no_bands:
        return None
    kernels = describe_different_dropout_kernels(evidence.trace, evidence.reference)
    return kernels and f"This case is not comparable with the baseline. {kernels}"
