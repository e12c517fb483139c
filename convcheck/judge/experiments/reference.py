"""Experiments that run the reference again, to keep a case from being blamed for what is not its fault."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.formats import FORMATS
from convcheck.core.results import Note
from convcheck.judge.checks.bands import list_wide_bands
from convcheck.judge.checks.kernels import describe_different_dropout_kernels
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.experiments.twins import ConfirmDeparture
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import UNCHANGED, UNPROBED
from convcheck.judge.noise import with_noise
from convcheck.judge.replay_plan import needs_replay, replay_plan
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.environment import changes
from convcheck.trace.events import Opaque
from convcheck.trace.signals import GRADIENT, LOSS, UPDATE, Signals, signals_of

_HARMLESS_CHANGE = 0.1
"""The share by which a program's reaction to an overflow may change the loss and the norms at the end of the run."""


class RepeatReference(Experiment):
    """Runs the reference a second time, if the baseline was recorded without that and noise could change the verdict.

    A case that passes does not need it: each twin is a separate run, so the bands include any noise.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        baseline = investigation.evidence.required_baseline
        return baseline.is_on_demand and baseline.noise is None and self._depends_on_noise(investigation)

    def _depends_on_noise(self, investigation: Investigation) -> bool:
        causes = [x.finding.cause for x in investigation.diagnosis.entries if x.fails and not x.needs_bands]
        # `AdaptiveSettings` and `DifferenceInFp32` both take a difference in fp32 for a fault, unless there is noise.
        return investigation.compares_in_fp32 or any(traits(x).may_be_noise or x == "settings" for x in causes)

    def run(self, investigation: Investigation) -> None:
        reference = investigation.jobs.suite.reference
        first = investigation.run("reference", UNCHANGED, reference)
        second = investigation.run("repeat", replace(UNCHANGED, attempt=1), reference)
        if reason := find_run_error(second):
            raise RunError(f"The reference's second run did not finish. {reason}")
        baseline = with_noise(investigation.evidence.required_baseline, first.ranks, second.ranks)
        if baseline.noise:
            investigation.use_baseline(baseline)


class RepeatReferenceAfterTwins(RepeatReference):
    """Does the same for a case that fails by its bands, or whose bands are so wide that the user should learn why."""

    def _depends_on_noise(self, investigation: Investigation) -> bool:
        evidence = investigation.evidence
        may_fail_by_noise = any(traits(x.cause).may_be_noise for x in investigation.diagnosis.failures)
        return may_fail_by_noise or any(list_wide_bands(evidence)) or _twins_start_apart(evidence)


def _twins_start_apart(evidence: Evidence) -> bool:
    """Whether the twins' first losses differ by more than one rounding, as they do with other batches or masks."""
    loss = evidence.required_baseline.spreads.get(evidence.band_format, {}).get(LOSS)
    return loss is not None and bool(loss.deviation[0] > FORMATS[evidence.band_format].roundoff)


class Replay(Experiment):
    """Centres the bands on a reference that skips the same steps as the case, and has its intended differences."""

    def is_needed(self, investigation: Investigation) -> bool:
        return needs_replay(investigation.evidence)

    def run(self, investigation: Investigation) -> None:
        if replay := investigation.replay_for(investigation.evidence):
            investigation.add(replay)


class ReplayWithOverflows(Experiment):
    """Replays the skipped steps with non-finite gradients, for a case that fails by the bands of the plain replay.

    A program may update its own state, such as a momentum or an average, only if the gradients are finite. In the
    plain replay they always are, so that state differs from the case's after the first skipped step.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        evidence, diagnosis = investigation.evidence, investigation.diagnosis
        if evidence.replay is None or not diagnosis.failures or diagnosis.fails_without_bands:
            return False
        first = evidence.comparison.first
        return first is not None and any(x.skipped and x.step <= first.step for x in evidence.trace.records)

    def run(self, investigation: Investigation) -> None:
        evidence = investigation.evidence
        assert evidence.replay is not None
        variation = replace(UNPROBED, replay=replay_plan(evidence, overflows=True), force_fp32=evidence.reference_skips)
        replay = investigation.rerun(Purpose.REPLAY, variation, investigation.jobs.suite.reference)
        # The reference may share a fault with the case, such as state that keeps the NaN. That must not excuse it.
        if replay.problem or not is_reaction_harmless(evidence.replay, signals_of(replay.ranks, evidence.steps)):
            return
        comparison = evidence.comparison_of(Rerun(Purpose.REPEAT, evidence.ranks, replay=replay))
        if comparison.band_used < evidence.comparison.band_used:
            seen = "The replay has NaN gradients at the skipped steps, because that brings it closer to this case."
            investigation.notes.append(Note("scale", seen))
            investigation.replays_overflows = True
            investigation.use_baseline(replace(evidence.required_baseline))  # a copy starts the experiments again


def is_reaction_harmless(plain: Signals, overflowed: Signals) -> bool:
    """Whether a replay with overflows updates at the same steps as the plain replay, and ends as that one does."""
    for name, expected in plain.items():
        if name.subject or name.family not in (LOSS, GRADIENT, UPDATE):
            continue
        has_value = ~np.isnan(expected)
        if name not in overflowed or (np.isnan(overflowed[name]) == has_value).any():
            return False
        last_quarter = np.flatnonzero(has_value)[has_value.sum() * 3 // 4 :]
        change = (overflowed[name] - expected)[last_quarter].sum()
        if abs(change) > _HARMLESS_CHANGE * np.abs(expected[last_quarter]).sum():
            return False
    return True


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
