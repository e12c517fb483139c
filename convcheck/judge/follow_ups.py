"""The further runs that a verdict may need, in order. A healthy run needs few; each kind of failure has its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.formats import FORMATS, band_format
from convcheck.judge import record
from convcheck.judge.checks.format_cost import LossTail, rerun_losses, worse_final_losses
from convcheck.judge.checks.nonfinite import excessive_skips, failing_step, find_non_finite, find_origin
from convcheck.judge.checks.precision import is_really_fp32
from convcheck.judge.diagnosis import FROM_ROUNDING, Diagnosis, diagnose
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.jobs import UNPROBED, Variation
from convcheck.judge.replay_plan import replay_plan
from convcheck.judge.reruns import Reruns
from convcheck.judge.shadow_plan import shadow_variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import Headroom, Unprobed
from convcheck.trace.reader import Trace
from convcheck.trace.watch import ProbePlan, TwinId

_CONFIRMING_RERUNS = 3
_FP32_TWINS = 4


@dataclass(frozen=True)
class Standing:
    """What is known so far. It is diagnosed only if a follow-up asks, and anew only after one has run."""

    reruns: Reruns
    evidence: Evidence

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.evidence)


class FollowUp:
    only_explains = False
    """Whether the verdict would stand without it."""

    def is_needed(self, standing: Standing) -> bool:
        raise NotImplementedError

    def run(self, standing: Standing) -> list[Rerun]:
        raise NotImplementedError


class Replay(FollowUp):
    """Centres the bands on a reference that skips the same steps, and has the differences that are intended."""

    def is_needed(self, standing: Standing) -> bool:
        return bool(standing.evidence.intended) or any(x.skipped for x in standing.evidence.trace.records)

    def run(self, standing: Standing) -> list[Rerun]:
        replay = standing.reruns.replay_for(standing.evidence)
        return [replay] if replay else []


class DeferredProbes(FollowUp):
    """Runs in eager mode the probes that could have disturbed the case's own run."""

    def is_needed(self, standing: Standing) -> bool:
        return any(probe.rerun for probe in standing.evidence.trace.probed(Unprobed))

    def run(self, standing: Standing) -> list[Rerun]:
        trace = standing.evidence.trace
        settled, last = trace.applied[0].step if trace.applied else 1, max(len(trace.steps), 1)
        steps = sorted({1, settled, last})
        whole = self._up_to(standing, steps)
        if not whole.problem:
            return [whole]
        # A program can notice that its code ran twice, and stop. A rerun for each step needs nothing after its probes.
        return [self._finished_enough(self._up_to(standing, [step]), step, trace) for step in steps]

    def _up_to(self, standing: Standing, steps: list[int]) -> Rerun:
        variation = Variation(steps=steps[-1], eager=True, probes=ProbePlan(steps))
        return replace(standing.reruns.rerun(Purpose.PROBES, variation), due=True)

    def _finished_enough(self, rerun: Rerun, step: int, own: Trace) -> Rerun:
        is_recorded = len(rerun.ranks) == own.world and all(len(trace.steps) >= step for trace in rerun.ranks)
        return replace(rerun, problem=None) if is_recorded else rerun


class ShadowRerun(FollowUp):
    """Holds the case's low-precision operators to fp32: in two steps, in its evaluations, and in lasting tensors.

    The same run goes on to the last steps, and measures the loss gap there.
    """

    def is_needed(self, standing: Standing) -> bool:
        case = standing.reruns.case
        return bool(standing.evidence.trace.applied) and (case.command is not None or case.is_half)

    def run(self, standing: Standing) -> list[Rerun]:
        case = standing.reruns.case
        variation = shadow_variation(standing.evidence.trace, case.command is None, case.precision)
        return [replace(standing.reruns.rerun(Purpose.PROBES, variation), due=True)]


class Unbroken(FollowUp):
    """Runs a resumed case without its resume."""

    def is_needed(self, standing: Standing) -> bool:
        return standing.reruns.case.resume_at is not None

    def run(self, standing: Standing) -> list[Rerun]:
        case = standing.reruns.case
        unbroken = case.model_copy(update={"resume_at": None, "plant": case.plant.model_copy(update={"forget": None})})
        return [standing.reruns.required(Purpose.UNBROKEN, Variation(), unbroken)]


class RequestedRepeat(FollowUp):
    """Runs a case with `repeat: true` again, to see whether it is deterministic."""

    def is_needed(self, standing: Standing) -> bool:
        return standing.reruns.case.repeat

    def run(self, standing: Standing) -> list[Rerun]:
        return [standing.reruns.required(Purpose.REPEAT, Variation(attempt=1))]


class Partner(FollowUp):
    """Runs the case that `same_as` names."""

    def is_needed(self, standing: Standing) -> bool:
        return standing.reruns.case.same_as is not None

    def run(self, standing: Standing) -> list[Rerun]:
        jobs, name = standing.reruns.jobs, str(standing.reruns.case.same_as)
        other = jobs.run(jobs.suite.case(name))
        if reason := find_run_error(other):
            raise RunError(f"`{name}`, which it must equal, did not finish. {reason}")
        return [Rerun(Purpose.PARTNER, other.ranks, case=name)]


class NonFiniteOrigin(FollowUp):
    """Watches every operator of the step at which a value stopped being finite, and probes the loss scale there."""

    only_explains = True

    def is_needed(self, standing: Standing) -> bool:
        return self._step(standing.evidence) is not None

    def run(self, standing: Standing) -> list[Rerun]:
        def probed(steps: int, probes: ProbePlan) -> Rerun:
            return standing.reruns.rerun(Purpose.PROBES, Variation(steps=steps, eager=True, probes=probes))

        evidence, skips = standing.evidence, excessive_skips(standing.evidence.trace)
        step = self._step(evidence) or 1
        traced = probed(step, ProbePlan(origin_step=step))
        origin = find_origin(evidence.with_reruns([traced]))[0]
        if skips and step == skips[0].step and origin and origin.phase == "backward" and origin.overflow:
            # A plain overflow may hide the lasting fault. At the last skip the scale is lowest.
            step = skips[-1].step
            traced = probed(step, ProbePlan(origin_step=step))
        if FORMATS[evidence.precision].needs_scale and all(x.step != step for x in evidence.probed(Headroom)):
            return [traced, probed(step, ProbePlan([step]))]
        return [traced]

    def _step(self, evidence: Evidence) -> int | None:
        steps = [x.step for x in find_non_finite(evidence.ranks) if x.in_training]
        return next(iter(steps or [x.step for x in excessive_skips(evidence.trace)]), None)


class InFp32(FollowUp):
    """Runs a case that diverges in fp32, to see whether precision is to blame."""

    only_explains = True

    def is_needed(self, standing: Standing) -> bool:
        return bool(excessive_skips(standing.evidence.trace) or failing_step(standing.evidence.ranks))

    def run(self, standing: Standing) -> list[Rerun]:
        case = standing.reruns.case
        if case.precision == "fp32":
            return [Rerun(Purpose.FP32, standing.evidence.ranks)]
        if case.command:
            is_quantised = any(tensor.quantised for _, tensor in standing.evidence.trace.tensors.values())
            rerun = standing.reruns.rerun(Purpose.FP32, replace(UNPROBED, force_fp32=True, after_set_up=is_quantised))
        else:
            order = [step for step in case.resolved_order if step != "half"]
            in_fp32 = case.model_copy(update={"precision": "fp32", "level": None, "loss_scale": None, "order": order})
            rerun = standing.reruns.rerun(Purpose.FP32, UNPROBED, in_fp32)
        # A program that has kernels or fp8 layers of its own cannot be switched to fp32 from outside.
        return [rerun] if not rerun.problem and is_really_fp32(rerun.ranks) else []


class BesideLossGap(InFp32):
    """Runs in fp32 a case that has too large a loss gap and also leaves its bands, to see whether it has a bug too."""

    only_explains = False

    def is_needed(self, standing: Standing) -> bool:
        diagnosis = standing.diagnosis
        has_both = diagnosis.costs_too_much and any(x.cause in FROM_ROUNDING for x in diagnosis.failures)
        return has_both and standing.evidence.rerun(Purpose.FP32) is None


def twin_variations(first: TwinId, count: int) -> list[Variation]:
    return [replace(UNPROBED, twin=replace(first, index=index), eager=bool(first.fp8)) for index in range(count)]


class FinalLoss(FollowUp):
    """For a case that ends above fp32, runs the twins that tell the cost of the format from a lucky reference.

    A change in fp32's last bit would not serve: in so few steps it does not grow to the size of the run's chaos. So an
    fp32 twin has the format's rounding for the first quarter of the updates, and none after that.
    """

    def is_needed(self, standing: Standing) -> bool:
        evidence = standing.evidence
        is_open = "precision-loss" not in evidence.intended and bool(evidence.trace.applied and self._endings(evidence))
        return is_open and not (standing.diagnosis.fails_exactly or standing.diagnosis.costs_too_much)

    def run(self, standing: Standing) -> list[Rerun]:
        evidence, twin = standing.evidence, standing.reruns.twin
        until = evidence.trace.applied[max(len(evidence.trace.applied) // 4 - 1, 0)].step
        exact = self._twins(standing, Purpose.FP32_TWIN, replace(twin, on_grid=False, until=until), _FP32_TWINS)
        known = evidence.with_reruns(exact)
        if not any(x.separates([], rerun_losses(known, Purpose.FP32_TWIN, x.signal)) for x in self._endings(evidence)):
            return exact
        # A baseline keeps only its twins' mean and spread. Twins that this session has made are not run again.
        return exact + self._twins(standing, Purpose.TWIN, twin, record.TWINS)

    def _endings(self, evidence: Evidence) -> list[LossTail]:
        return [x for x in worse_final_losses(evidence) if not x.has_converged]

    def _twins(self, standing: Standing, purpose: Purpose, first: TwinId, count: int) -> list[Rerun]:
        reruns, plan = standing.reruns, replay_plan(standing.evidence)
        variations = [replace(x, replay=plan) for x in twin_variations(first, count)]
        return reruns.jobs.machine.map(lambda x: reruns.rerun(purpose, x, reruns.jobs.suite.reference), variations)


class RepeatAfterFailure(FollowUp):
    """Runs a failing case again up to its failure, to see whether it is deterministic."""

    def is_needed(self, standing: Standing) -> bool:
        failures, evidence = standing.diagnosis.failures, standing.evidence
        doubtful = bool(failures) and traits(failures[0].cause).may_be_chance
        return doubtful and evidence.deterministic and evidence.rerun(Purpose.REPEAT) is None

    def run(self, standing: Standing) -> list[Rerun]:
        last = standing.evidence.baseline.steps
        steps = min(int(standing.diagnosis.failures[0].step or last) + 1, last)
        again = standing.reruns.rerun(Purpose.REPEAT, replace(UNPROBED, attempt=1, steps=steps))
        return [again] if again.ranks else []


class Confirming(FollowUp):
    """Runs a case that left its bands again under other rounding, to tell a fault from chance."""

    def is_needed(self, standing: Standing) -> bool:
        return standing.evidence.comparison.first is not None and not standing.diagnosis.fails_exactly

    def run(self, standing: Standing) -> list[Rerun]:
        evidence, first = standing.evidence, standing.evidence.comparison.first
        assert first is not None
        # A real fault is confirmed at its first step, which is usually early and so costs little.
        for steps in sorted({first.step, evidence.baseline.steps}):
            reruns = standing.reruns.jobs.machine.map(partial(self._one, standing, steps), range(_CONFIRMING_RERUNS))
            if any(x.step <= steps for x in evidence.with_reruns(reruns).comparison.departures):
                break
        return reruns

    def _one(self, standing: Standing, steps: int, index: int) -> Rerun:
        def rounded(grid: int) -> Variation:  # negative, so that none of the baseline's twins had it
            return replace(UNPROBED, steps=steps, twin=TwinId(band_format(standing.evidence.precision), -1 - grid))

        reruns = standing.reruns
        rerun = reruns.rerun(Purpose.CONFIRMING, rounded(index))
        # One that never overflows cannot speak for a run that did: the fault may lie in how a step is skipped.
        skipped = any(x.skipped for x in standing.evidence.trace.records if x.step <= steps)
        if not rerun.ranks or (skipped and not any(x.skipped for x in rerun.ranks[0].records)):
            return replace(rerun, ranks=[])
        return replace(
            rerun, replay=reruns.replay_for(reruns.evidence(rerun.ranks), rounded(index + _CONFIRMING_RERUNS))
        )


class Eager(FollowUp):
    """Runs a failing compiled case in eager mode, and then with one module at a time compiled."""

    only_explains = True

    def is_needed(self, standing: Standing) -> bool:
        return bool(standing.evidence.trace.notes.get("graphs") and standing.diagnosis.failures)

    def run(self, standing: Standing) -> list[Rerun]:
        reruns = standing.reruns
        eager = reruns.rerun(Purpose.EAGER, replace(UNPROBED, eager=True))
        if eager.problem:
            return []
        eager = replace(eager, replay=reruns.replay_for(reruns.evidence(eager.ranks)))
        if failing_step(eager.ranks):
            return [eager]
        one_by_one = Variation(steps=1, eager=True, probes=ProbePlan([1], compile_modules=True))
        return [eager, reruns.rerun(Purpose.PROBES, one_by_one)]


OF_INSTABILITY = (NonFiniteOrigin(), InFp32())
FOLLOW_UPS = (
    Replay(),
    DeferredProbes(),
    ShadowRerun(),
    Unbroken(),
    RequestedRepeat(),
    Partner(),
    *OF_INSTABILITY,
    BesideLossGap(),
    FinalLoss(),
    RepeatAfterFailure(),
    Confirming(),
    Eager(),
)


def followed_up(reruns: Reruns, evidence: Evidence, follow_ups: Iterable[FollowUp]) -> Standing:
    standing = Standing(reruns, evidence)
    for follow_up in follow_ups:
        if follow_up.is_needed(standing) and (made := follow_up.run(standing)):
            standing = Standing(reruns, standing.evidence.with_reruns(made))
    return standing
