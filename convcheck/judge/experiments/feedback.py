"""Experiments for a program whose own outputs feed back into its data or its optimizer's settings.

PPO trains on the actions that it sampled, self-training on its own labels, and ReduceLROnPlateau sets the learning rate
from the loss. Rounding then changes what the checks otherwise hold equal to the reference's. Such a difference is
excused only if the reference shows the same dependence when it is run with different weights.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import cast

from convcheck.baseline.calibration import find_weight_dependent_inputs, measure_data_distances, with_inexact
from convcheck.baseline.model import Adaptation
from convcheck.core.causes import traits
from convcheck.core.results import Note
from convcheck.judge.checks.data import compare_batches
from convcheck.judge.checks.optimizer import SettingDifference, are_equal, find_setting_differences, setting_values
from convcheck.judge.evidence import Evidence, Rerun
from convcheck.judge.experiments.reruns import rerun_in_fp32
from convcheck.judge.experiments.twins import use_own_twins
from convcheck.judge.investigation import Experiment, Investigation
from convcheck.judge.jobs import UNCHANGED, UNPROBED
from convcheck.trace.events import Setting
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import ReplayedStep, TwinId
from convcheck.trace.sketches import TOLERANCE

_COARSEST_TWIN = TwinId("bf16", 0)
_BEYOND_TWIN = 3
"""The twins do not model a case whose data are this many times as far from the reference's as a twin's are."""
_SAME_DATA = 1e-5
"""Sketches of the same data differ by less than this share, through the order of their sums."""
_SLIGHT = 0.02
"""A loss in half precision can move a setting by this share at a step where a twin's rounding does not move it."""


class WeightDependentInputs(Experiment):
    """Finds out whether data that differ from the reference's depend on the weights, and then stops comparing them.

    The twins' weights stay close to the reference's, so they may all sample the same actions where a healthy case does
    not. A reference that makes no updates shows which inputs depend on training. Data that were sampled before the
    first step, or by a frozen model, change only if it also starts from other weights.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        return _has_other_data(investigation.evidence)

    def run(self, investigation: Investigation) -> None:
        _mark_inexact(investigation, _find_moved_inputs(investigation, other_weights=False))
        if not _has_other_data(investigation.evidence) or not _may_round_its_samples(investigation):
            return
        # All the outputs of a frozen encoder depend on its weights. That must not hide a wrong seed or sampler.
        in_fp32 = _rerun_as_the_reference_runs(investigation)
        if in_fp32 is None or not _has_other_data(investigation.evidence_for(in_fp32.ranks)):
            _mark_inexact(investigation, _find_moved_inputs(investigation, other_weights=True))


class ResampledTwins(Experiment):
    """Makes twins that draw samples of their own, for a case whose rounding changed its samples more than a twin's.

    One changed action alters the rest of an episode, so such a case is no closer to the reference than another draw is.
    """

    def is_needed(self, investigation: Investigation) -> bool:
        evidence, diagnosis = investigation.evidence, investigation.diagnosis
        if not _may_round_its_samples(investigation) or diagnosis.fails_without_bands or evidence.other_layout:
            return False
        if not evidence.comparison.first or not any(traits(x.cause).from_bands for x in diagnosis.failures):
            return False
        distances = _measure_resampling(evidence, evidence.steps)
        return any(x > _SAME_DATA for x in distances.values())

    def run(self, investigation: Investigation) -> None:
        evidence, first = investigation.evidence, investigation.evidence.comparison.first
        assert first is not None
        twin = investigation.run("twin", replace(UNPROBED, twin=investigation.twin), investigation.jobs.suite.reference)
        if not twin.ranks:
            return
        differing, ever = (
            find_unmodelled_inputs(evidence, merged(twin.ranks), x) for x in (first.step, evidence.steps)
        )
        if ever and not differing:
            # Data that differ only after the departure may be its effect, unless they were sampled before any update.
            differing = ever - _find_moved_inputs(investigation, other_weights=False)
        if not differing or differing.isdisjoint(_find_moved_inputs(investigation, other_weights=True)):
            return
        # In fp32 the case has the reference's samples, so the narrow bands still judge any fault that it keeps there.
        if (in_fp32 := _rerun_as_the_reference_runs(investigation)) and self._departs(investigation, in_fp32):
            return
        use_own_twins(investigation, replace(investigation.twin, other_draws=True))
        seen = (
            "Rounding changed the data that the program makes for itself. The bands therefore come from twins (runs "
            "of the reference with rounding added) that draw other samples, and they show only large faults."
        )
        investigation.notes.append(Note("twins", seen))

    def _departs(self, investigation: Investigation, rerun: Rerun) -> bool:
        replay = investigation.replay_for(investigation.evidence_for(rerun.ranks))
        return bool(investigation.evidence.comparison_of(replace(rerun, replay=replay)).departures)


class AdaptiveSettings(Experiment):
    """Finds out whether a setting that differs from the reference's follows the loss, and then stops comparing it."""

    def is_needed(self, investigation: Investigation) -> bool:
        return investigation.case.command is not None and bool(self._find_candidates(investigation.evidence))

    def run(self, investigation: Investigation) -> None:
        if (runs := _run_without_updates(investigation, other_weights=False)) is None:
            return
        evidence, adaptive = investigation.evidence, {}
        for difference in self._find_candidates(evidence):
            key, adaptation = difference.first.key, classify_setting(difference, evidence, *runs)
            # A replay would hide a fault in the switching, so rounding must be the only cause of the difference.
            if adaptation == "continuous" or (adaptation and not self._differs_in_fp32(investigation, key)):
                adaptive[key] = adaptation
        if adaptive:
            investigation.use_baseline(replace(evidence.required_baseline, adaptive_settings=adaptive))

    def _find_candidates(self, evidence: Evidence) -> list[SettingDifference]:
        """List the differences in numbers that change during the run. Two constants cannot depend on the loss."""
        candidates = []
        for difference in find_setting_differences(evidence):
            is_intended = ("schedule" if difference.first.key == "lr" else "settings") in evidence.intended
            if not is_intended and not difference.only_ahead and isinstance(difference.first.actual, float):
                _, actual, expected = _follow_setting(difference, evidence)
                candidates += [difference] if _varies(actual) or _varies(expected) else []
        return candidates

    def _differs_in_fp32(self, investigation: Investigation, key: str) -> bool:
        # If identical runs differ, a difference in fp32 is no sign of a fault.
        if investigation.evidence.noise or (in_fp32 := _rerun_as_the_reference_runs(investigation)) is None:
            return False
        return any(x.first.key == key for x in find_setting_differences(investigation.evidence_for(in_fp32.ranks)))


def find_unmodelled_inputs(evidence: Evidence, twin: Trace, until: int) -> set[str]:
    """Return the keys of the inputs and targets that are far more different in the case than in a twin."""
    in_case, in_twin = _measure_resampling(evidence, until), measure_data_distances(evidence.reference, twin, until)
    return {key for key, x in in_case.items() if x > _BEYOND_TWIN * in_twin.get(key, 0.0) + _SAME_DATA}


def _measure_resampling(evidence: Evidence, until: int) -> dict[str, float]:
    """Floats that agree within rounding are the same samples, as a teacher's outputs in bf16 are, and do not count."""
    return measure_data_distances(evidence.reference, evidence.trace, until, TOLERANCE)


def classify_setting(
    difference: SettingDifference, evidence: Evidence, reference: Trace, untrained: Trace
) -> Adaptation | None:
    """Say how a setting follows training, or return None if that cannot explain its difference from the reference's."""
    first = difference.first
    with_updates, without_updates = (
        {
            x.step: x.groups[first.group].get(first.key)
            for x in trace.records
            if x.optimizer == first.record.optimizer and first.group < len(x.groups)
        }
        for trace in (reference, untrained)
    )
    moved_at = [step for step, x in without_updates.items() if not are_equal(x, with_updates.get(step, x))]
    if not moved_at:
        return None
    steps, actual, expected = _follow_setting(difference, evidence)
    if at := steps.index(first.record.step):
        factors = _list_factors(actual), _list_factors(expected)
        elsewhere = [x for run in factors for index, x in enumerate(run) if index != at - 1]
        elsewhere += _list_factors(list(without_updates.values()))
        # Both runs changed the setting by one of its usual factors, which include 1.
        if all(any(are_equal(run[at - 1], x) for x in elsewhere) for run in factors):
            return "switched"
    is_slight = isinstance(old := expected[at], float) and math.isclose(cast(float, first.actual), old, rel_tol=_SLIGHT)
    return "continuous" if is_slight or min(moved_at) <= first.record.step else None


def _follow_setting(
    difference: SettingDifference, evidence: Evidence
) -> tuple[list[int], list[Setting], list[Setting]]:
    """Return the applied steps, the setting's values in the case, and its values in the reference."""
    values = [
        x for x in setting_values(evidence) if (x.key, x.tensor) == (difference.first.key, difference.first.tensor)
    ]
    return [x.record.step for x in values], [x.actual for x in values], [x.at_same_step for x in values]


def _varies(values: list[Setting]) -> bool:
    return any(x != values[0] for x in values)


def _list_factors(values: list[Setting]) -> list[float]:
    """Return the ratio of each value to the one before it, or NaN where there is none."""
    pairs = itertools.pairwise(values)
    return [new / old if isinstance(old, float) and isinstance(new, float) and old else math.nan for old, new in pairs]


def _has_other_data(evidence: Evidence) -> bool:
    compared = (compare_batches(x, expected) for x, expected in evidence.paired if not x.optimizer)
    return any(difference.certain for x in compared for difference in x.differences)


def _may_round_its_samples(investigation: Investigation) -> bool:
    """The built-in trainer samples nothing from its model, and two runs in fp32 round alike."""
    precisions = {investigation.case.precision, investigation.evidence.reference_precision}
    return investigation.case.command is not None and precisions != {"fp32"}


def _rerun_as_the_reference_runs(investigation: Investigation) -> Rerun | None:
    """Run the case in fp32, where it should sample what the reference does. That holds only for an fp32 reference."""
    return rerun_in_fp32(investigation) if investigation.evidence.reference_precision == "fp32" else None


def _mark_inexact(investigation: Investigation, keys: set[str]) -> None:
    if keys:
        baseline = investigation.evidence.required_baseline
        investigation.use_baseline(replace(baseline, reference=with_inexact(baseline.reference, keys)))


def _find_moved_inputs(investigation: Investigation, other_weights: bool) -> set[str]:
    runs = _run_without_updates(investigation, other_weights)
    return find_weight_dependent_inputs(runs[0], [runs[1]]) if runs else set()


def _run_without_updates(investigation: Investigation, other_weights: bool) -> tuple[Trace, Trace] | None:
    """Return a fresh reference, and a twin of it that skips every update. Return None if either left no trace."""
    reference = investigation.jobs.suite.reference
    no_updates = [ReplayedStep(x.optimizer, x.step, skipped=True) for x in investigation.evidence.reference.records]
    twin = replace(_COARSEST_TWIN, other_weights=other_weights)
    untrained = investigation.run("untrained", replace(UNPROBED, twin=twin, replay=no_updates), reference)
    # Against the stored reference, a changed dataset would look weight-dependent.
    today = investigation.run("reference", UNCHANGED, reference)
    return (merged(today.ranks), merged(untrained.ranks)) if today.ranks and untrained.ranks else None
