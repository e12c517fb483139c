"""`convcheck audit`: mutation testing for a suite.

An audit plants each kind of fault in a passing case, at decreasing sizes until the suite misses one. It also reruns the
healthy reference with new rounding noise, and counts false alarms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from convcheck.baseline.model import Baseline
from convcheck.core.errors import RunError, UsageError
from convcheck.core.formats import FORMATS, band_format
from convcheck.core.results import CaseResult
from convcheck.judge.experiments.twins import ConfirmDeparture, use_own_twins
from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.judge.verdict import judge
from convcheck.runner.requirements import count_ranks
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case, Plant
from convcheck.trace.run_plan import TwinId
from convcheck.trace.signals import UPDATE

_EXCESSES = (1.0, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01)
"""The fractions by which a planted learning rate or gradient is too high: 1.0 doubles it."""
_LAUNCHES_FOR_FAULTS = 50


@dataclass(frozen=True)
class _Fault:
    name: str
    case: Case
    sizes: dict[str, Plant]
    """Versions of the fault by their description, largest first. Any suite should catch the first."""
    skip_reason: str = ""


@dataclass(frozen=True)
class Sensitivity:
    """How small a fault of one kind the suite catches."""

    fault: str
    caught: str | None
    """The smallest version that was caught. All larger ones were caught too."""
    cause: str | None
    missed: str | None
    skip_reason: str = ""
    """Why this fault cannot be planted in this suite."""

    @property
    def is_never_caught(self) -> bool:
        return self.caught is None and not self.skip_reason


@dataclass(frozen=True)
class Audit:
    case: CaseResult
    """The verdict on the case with no planted fault. Nothing else is tried unless it passes."""
    faults: list[Sensitivity]
    band_used: list[float]
    """For each healthy rerun, the largest share of a band that it used."""
    false_alarms: int

    @property
    def passed(self) -> bool:
        is_blind = any(fault.is_never_caught for fault in self.faults)
        return self.case.outcome == "passed" and not self.false_alarms and not is_blind


def choose_case_to_audit(cases: list[Case]) -> Case:
    """Prefer fp16, then bf16, among the cases that are expected to pass."""
    if not (healthy := [case for case in cases if not case.expect]):
        raise UsageError("An audit needs a case that passes, but every selected case is expected to fail (`expect:`).")
    return min(healthy, key=lambda x: (not x.is_half, not FORMATS[x.precision].needs_scale))


def audit_case(
    jobs: Jobs, baseline: Baseline, case: Case, healthy_runs: int, on_fault: Callable[[Sensitivity], None]
) -> Audit:
    """`on_fault` is called, from any thread, as each kind of fault is finished."""
    jobs.announce(_LAUNCHES_FOR_FAULTS + healthy_runs)
    case = _without_repeats(case)
    result = judge(jobs, baseline, case)
    if result.outcome != "passed":  # a failing case would seem to catch every fault
        return Audit(result, [], [], 0)
    if not baseline.has_bands(case.precision):
        investigation = Investigation(jobs, baseline, case, jobs.run(case).ranks)
        use_own_twins(investigation, replace(investigation.twin, exact=[]))  # as the healthy runs below are
        baseline = investigation.evidence.required_baseline

    def measure(fault: _Fault) -> Sensitivity:
        sensitivity = _measure_sensitivity(jobs, baseline, fault)
        on_fault(sensitivity)
        return sensitivity

    futures = jobs.machine.start(measure, _plan_faults(jobs, baseline, case))
    healthy = jobs.machine.map(lambda index: _run_healthy(jobs, baseline, case, index), range(healthy_runs))
    faults = [future.result() for future in futures]
    return Audit(result, faults, [used for used, _ in healthy], sum(is_alarm for _, is_alarm in healthy))


def _without_repeats(case: Case) -> Case:
    return case.model_copy(update={"same_as": None, "seeds": 1, "repeat": False})


def _plan_faults(jobs: Jobs, baseline: Baseline, case: Case) -> list[_Fault]:
    def too_high(key: str) -> dict[str, Plant]:
        return {f"{excess:.0%} too high": Plant.model_validate({key: 1 + excess}) for excess in _EXCESSES}

    sizes = {name: math.prod(x.shape) for name, (_, x) in baseline.reference.tensors.items()}
    names = sorted((name for name in sizes if _is_updated(baseline, name)), key=lambda name: -sizes[name])
    largest_median_smallest = [names[at] for at in (0, len(names) // 2, -1)] if names else []
    frozen = {f"{name} ({sizes[name]:,} values)": Plant(freeze=name) for name in largest_median_smallest}
    steps = [max(round(baseline.steps * share), 2) for share in (0.5, 0.75, 0.9)]
    lost_state = {f"at step {step} of {baseline.steps}": Plant(lose_state_at=step) for step in steps}
    is_stateless = all(record.digests.get("optimizer state", "0") == "0" for record in baseline.reference.records)
    distributed = _find_distributed_case(jobs, baseline, case)
    return [
        _Fault("learning rate", case, too_high("learning_rate")),
        _Fault("gradient scale", case, too_high("gradient")),
        _Fault("frozen tensor", case, frozen),
        _Fault("lost optimizer state", case, lost_state, "the optimizer keeps no state" if is_stateless else ""),
        _Fault(
            "unsynchronised rank",
            distributed or case,
            too_high("rank_gradient"),
            "" if distributed else "no case with several ranks passes on this machine",
        ),
    ]


def _is_updated(baseline: Baseline, tensor: str) -> bool:
    series = baseline.signals.get(UPDATE.of(tensor))
    return series is not None and bool((series > 0).any())


def _find_distributed_case(jobs: Jobs, baseline: Baseline, case: Case) -> Case | None:
    """Find the first case that has several ranks and can run here. Return it only if it passes."""
    for candidate in [case, *(x for x in jobs.suite.cases if not x.expect)]:
        if count_ranks(candidate, jobs.machine.hardware) > 1 and jobs.can_run(candidate):
            candidate = _without_repeats(candidate)
            return candidate if judge(jobs, baseline, candidate, explained=False).outcome == "passed" else None
    return None


def _measure_sensitivity(jobs: Jobs, baseline: Baseline, fault: _Fault) -> Sensitivity:
    if fault.skip_reason:
        return Sensitivity(fault.name, None, None, None, fault.skip_reason)
    caught, cause = None, None
    for size, plant in fault.sizes.items():
        mutant = fault.case.model_copy(update={"name": f"{fault.name} {size}", "plant": plant})
        verdict = judge(jobs, baseline, mutant, explained=False)
        if verdict.outcome == "passed":
            return Sensitivity(fault.name, caught, cause, missed=size)
        if verdict.outcome == "error":
            raise RunError(f"The case cannot be judged with a planted fault ({fault.name}, {size}). {verdict.reason}")
        caught, cause = size, verdict.cause
    return Sensitivity(fault.name, caught, cause, missed=None)


def _run_healthy(jobs: Jobs, baseline: Baseline, case: Case, index: int) -> tuple[float, bool]:
    """Run the reference with rounding noise that no twin in the baseline had, and judge it by the case's bands.

    Return the largest share of a band that the run used, and whether it raised an alarm.
    """
    twin = TwinId(band_format(case.precision, baseline.precision), baseline.twins + index)
    run = jobs.rerun("healthy", jobs.suite.reference, replace(UNPROBED, twin=twin))
    if reason := find_run_error(run):
        raise RunError(f"A healthy rerun of the reference did not finish. {reason}")
    investigation = Investigation(jobs, baseline, jobs.suite.reference, run.ranks)
    investigation.evidence = replace(investigation.evidence, precision=case.precision)
    if investigation.evidence.comparison.first:
        ConfirmDeparture().run(investigation)
    comparison = investigation.evidence.comparison
    return comparison.band_used, bool(comparison.departures)
