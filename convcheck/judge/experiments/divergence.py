"""Reruns a case beside its reference with the flow probe, to find where the two first differ."""

from __future__ import annotations

import shlex
from dataclasses import replace

from convcheck.baseline.half_weights import find_half_weights
from convcheck.core.findings import found
from convcheck.core.formats import FORMATS, main_format
from convcheck.judge.checks.first_departure import Phase, find_first_departure
from convcheck.judge.checks.kernels import miscompiled_step
from convcheck.judge.checks.precision import is_really_fp32
from convcheck.judge.divergence.landmarks import Runs, find_first_difference
from convcheck.judge.divergence.origin import find_origin
from convcheck.judge.divergence.wording import Divergence, advise, describe, with_divergence
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.experiments.reruns import in_fp32
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import Variation
from convcheck.judge.replay_plan import replay_plan
from convcheck.suite.schema import Case
from convcheck.trace.run_plan import ProbePlan, TwinId

_UNPLACED = (
    *("curve", "gradient-direction", "update-direction", "gradient-scale", "update-scale", "no-progress"),
    *("data", "starting-weights", "missing-gradient", "kernel-mismatch", "weights-differ"),
)
"""The causes that show that the case computes other values than the reference, but not which line does."""
_OF_SETTINGS = ("schedule", "settings", "clipping")
_FROM_ROUNDING = ("precision-loss", "lost-updates", "gradient-underflow")
_STEPS_IN_FP32 = 3
"""The third update is the first with real momentum. Later, chaos would hide what the bands do not show."""
_LEAST_ROUNDOFF = 2.0**-17
"""In fp32, a long sum has far more error than one rounding, and it differs between kernels."""
_EAGER = Variation(eager=True, keep_checkpointing=True)
"""A compiled graph hides its modules and lines. Checkpointing stays on, because the fault may be in it."""
_TWINS_IN_LOW_PRECISION = 2
"""In fp32 one twin is enough, because it has far more error than the runs themselves."""

Launch = tuple[Case, Variation]


class FirstDivergence(Experiment):
    """Gives its step, module and line to a failure that says only how the case differs from the reference."""

    only_explains = True

    def is_needed(self, investigation: Investigation) -> bool:
        failures = investigation.diagnosis.failures
        if not failures or failures[0].source:
            return False
        if failures[0].cause == "recipe-unstable":  # the reference is stable, so the two differ somewhere
            return not any(x.cause in _OF_SETTINGS for x in failures)
        # The reruns are in eager mode, where a miscompiled case is healthy.
        return failures[0].cause in _UNPLACED and not miscompiled_step(investigation.evidence)

    def run(self, investigation: Investigation) -> None:
        evidence, diagnosis = investigation.evidence, investigation.diagnosis
        lead, partner = diagnosis.failures[0], evidence.rerun(Purpose.PARTNER)
        pair = Pair(investigation, partner if lead.cause == "weights-differ" else None)
        step = int(lead.step or len(evidence.trace.steps))
        agrees_in_fp32, divergence = pair.compare_in_fp32(step)
        if divergence and divergence.origin.is_coarse:  # forcing left some rounding, such as emulated fp8
            divergence = None
        if not divergence and not (agrees_in_fp32 and pair.trains_in_fp32):
            divergence = pair.compare_as_they_are(step)
        if divergence:
            diagnosis = diagnosis.led_by(with_divergence(lead, divergence, evidence), instead_of=lead)
        mode = " and in eager mode" if evidence.trace.notes.get("graphs") else ""
        if agrees_in_fp32 and (mode or not pair.trains_in_fp32):
            remark = f"With both in fp32{mode}, the two differ by no more than rounding explains up to step {step}."
            diagnosis = diagnosis.with_remarks(remark)
        investigation.diagnosis = diagnosis


class RoundingOrBug(Experiment):
    """Puts a bug first if a mild loss of precision is blamed for a departure, yet the runs also diverge in fp32."""

    only_explains = True

    def is_needed(self, investigation: Investigation) -> bool:
        entries = investigation.diagnosis.entries
        return any(x.fails and x.needs_bands and x.finding.cause in _FROM_ROUNDING for x in entries[:1])

    def run(self, investigation: Investigation) -> None:
        evidence, diagnosis = investigation.evidence, investigation.diagnosis
        if (symptom := next((x for x in diagnosis.failures if x.cause in _UNPLACED), None)) is None:
            return
        _, divergence = Pair(investigation).compare_in_fp32(int(symptom.step or len(evidence.trace.steps)))
        if divergence is None or divergence.origin.is_coarse:
            return
        if divergence.difference.size > main_format(evidence.precision).roundoff:
            investigation.diagnosis = diagnosis.led_by(with_divergence(symptom, divergence, evidence), symptom)


class DifferenceInFp32(Experiment):
    """Fails a case that stays in its bands, but computes something else than its reference when both run in fp32."""

    def is_needed(self, investigation: Investigation) -> bool:
        evidence = investigation.evidence
        if investigation.diagnosis.failures or evidence.intended or evidence.noise:
            return False
        # Dropout and BatchNorm depend on how the batch is split.
        depends_on_split = evidence.other_layout and (evidence.running_statistics or evidence.reference.drew_random)
        return investigation.compares_in_fp32 and not depends_on_split

    def run(self, investigation: Investigation) -> None:
        evidence = investigation.evidence
        _, divergence = Pair(investigation).compare_in_fp32(min(_STEPS_IN_FP32, len(evidence.trace.steps)))
        if divergence and not _may_be_rounding(divergence, evidence):
            seen = f"{describe(divergence, evidence)} The loss and the gradients stay in their bands."
            remedy = f"{advise(divergence) or ''} {_advise_accepting(divergence)}".lstrip()
            finding = found(
                "curve", divergence.difference.step, divergence.where, seen, remedy, source=divergence.source
            )
            investigation.diagnosis = investigation.diagnosis.led_by(finding)


def _advise_accepting(divergence: Divergence) -> str:
    acceptance = shlex.quote(f"curve@{divergence.source or divergence.where or '*'}")
    return f"If the difference is deliberate, pass `--accept {acceptance}`. In a suite, list it under `accept:`."


def _may_be_rounding(divergence: Divergence, evidence: Evidence) -> bool:
    """Whether the program may round in a way that forcing fp32 does not undo, which is for the bands to judge.

    It may create half-precision tensors itself, load rounded weights, or round its weights stochastically.
    """
    has_half_weights = bool(find_half_weights(evidence.trace) or find_half_weights(evidence.reference))
    if has_half_weights and divergence.phase in ("weights", "update"):
        return True
    return divergence.origin.is_coarse or (divergence.difference.step, divergence.phase) == (1, "weights")


class Pair:
    """A case and the run that it should agree with: the reference, or else the `partner` that `same_as` names."""

    def __init__(self, investigation: Investigation, partner: Rerun | None = None) -> None:
        evidence, suite = investigation.evidence, investigation.jobs.suite
        self._investigation = investigation
        self._other = suite.case(str(partner.case)) if partner else suite.reference
        self._other_ranks = partner.ranks if partner else [evidence.reference]
        self._other_name = f"`{partner.case}`" if partner else "the reference"
        self._replay = [] if partner else replay_plan(evidence, investigation.replays_overflows)
        self.trains_in_fp32 = is_really_fp32(evidence.ranks) and is_really_fp32(self._other_ranks)

    def compare_in_fp32(self, last_step: int) -> tuple[bool, Divergence | None]:
        """Return whether the two were seen to agree in fp32, and otherwise where they first differ, if that was found.

        Rounding explains almost nothing in fp32, so this finds even a small difference where it begins.
        """
        evidence = self._investigation.evidence
        # fp32 skips no step.
        replay = [replace(x, skipped=False, overflows=False) for x in self._replay] if evidence.intended else []
        case = in_fp32(self._investigation.case, evidence.ranks, _EAGER)
        other = in_fp32(self._other, self._other_ranks, replace(_EAGER, replay=replay))
        flow_step = 1  # where most faults begin. A later one needs a second pass.
        while runs := self._run(case, other, [TwinId("fp32", 0)], last_step, flow_step):
            if not (is_really_fp32(runs.case) and is_really_fp32(runs.reference)):
                break
            if (difference := find_first_difference(runs, range(flow_step, last_step + 1))) is None:
                return flow_step == 1, None
            if difference.step == flow_step:
                return False, Divergence(difference, find_origin(runs, difference), True, self._other_name)
            flow_step = last_step = difference.step
        return False, None

    def compare_as_they_are(self, step: int) -> Divergence | None:
        """Compare the two in their own precisions, at the step where the case failed."""
        twins = [replace(self._investigation.twin, index=index) for index in range(_TWINS_IN_LOW_PRECISION)]
        case, other = (self._investigation.case, _EAGER), (self._other, replace(_EAGER, replay=self._replay))
        runs = self._run(case, other, twins, step, step)
        if runs is None or (difference := find_first_difference(runs, range(step, step + 1))) is None:
            return None
        # Adam's early updates follow the gradients' signs, and rounding flips too few of those for two twins to show.
        departure = find_first_departure(self._investigation.evidence)
        if difference.actual.role == "update" and not (departure and departure.phase is Phase.UPDATE):
            return None
        return Divergence(difference, find_origin(runs, difference), False, self._other_name)

    def _run(self, case: Launch, other: Launch, twins: list[TwinId], steps: int, flow_step: int) -> Runs | None:
        """Run the case, the other and its twins with the flow probe. Return None if they cannot be compared."""

        def run(launch: Launch) -> Rerun:
            variation = replace(launch[1], steps=steps, probes=ProbePlan(flow_step=flow_step))
            return self._investigation.rerun(Purpose.FLOW, variation, launch[0])

        launches = [case, other, *((other[0], replace(other[1], twin=x)) for x in twins)]
        reruns = self._investigation.jobs.machine.map(run, launches)
        if any(x.problem for x in reruns):
            return None
        roundoff = max(FORMATS[twins[0].format].roundoff, _LEAST_ROUNDOFF)
        runs = Runs(reruns[0].ranks, reruns[1].ranks, [x.ranks for x in reruns[2:]], roundoff)
        return runs if runs.share_parameters else None
