"""Which steps a case's own run shadows, as it learns what the program does."""

from dataclasses import replace

import pytest
from made_up_shadows import loss_in_fp32
from torch import nn

from convcheck.observe.shadow.schedule import CaseSchedule
from convcheck.trace.events import Step
from convcheck.trace.run_plan import ShadowPlan
from convcheck.trace.shadow_events import Peak, Peaks, Place


def chosen_steps(part, steps, gap=0.0, floor=None, skipped=(), dtype="bfloat16", may_end_early=False, **fields):
    """`gap` may be a dict by step."""
    schedule, chosen = CaseSchedule(ShadowPlan(steps, 0.02, may_end_early=may_end_early)), []
    for step in range(1, steps + 2):
        parts = schedule.parts(step)
        chosen += [step] * getattr(parts, part)
        schedule.update_recorded(Step(step=step, skipped=step in skipped, compute={dtype: 1.0}))
        if parts.fp32_lane:
            event = loss_in_fp32(step, gap.get(step, 0.0) if isinstance(gap, dict) else gap, floor, **fields)
            schedule.read(replace(event, floor=None) if parts.skips_floor else event)
    return chosen


@pytest.mark.parametrize(("steps", "expected"), [(40, range(33, 41)), (20, range(16, 21)), (6, [4, 5, 6])])
def test_a_gap_that_may_matter_is_measured_in_the_last_steps(steps, expected):
    assert chosen_steps("fp32_lane", steps, gap=0.011, floor=0.0) == list(expected)
    assert chosen_steps("fp32_lane", steps, gap=0.0, floor=0.0006) == list(expected)


def test_a_negligible_gap_is_measured_in_three_applied_steps():
    assert chosen_steps("fp32_lane", 40, gap=0.009, floor=0.0004) == [33, 34, 35]
    assert chosen_steps("fp32_lane", 40, skipped=[34]) == [33, 34, 35, 36]


def test_a_cross_entropy_has_a_larger_negligible_floor():
    assert chosen_steps("fp32_lane", 20, floor=0.0049, is_cross_entropy=True) == [16, 17, 18]
    assert chosen_steps("fp32_lane", 20, floor=0.0051, is_cross_entropy=True) == [16, 17, 18, 19, 20]


def test_a_tiny_floor_is_measured_again_only_once_a_gap_may_matter():
    assert chosen_steps("skips_floor", 40, floor=0.00009) == [34, 35]
    assert chosen_steps("skips_floor", 40, floor=0.00011) == []
    assert chosen_steps("skips_floor", 40, floor=0.0, skipped=[33]) == [35, 36]
    assert chosen_steps("skips_floor", 40, gap={34: 0.011}, floor=0.0) == [34]
    assert chosen_steps("fp32_lane", 40, gap={34: 0.011}, floor=0.0) == list(range(33, 41))


def test_every_floor_of_a_program_with_two_optimizers_is_measured():
    schedule = CaseSchedule(ShadowPlan(20, 0.02))
    schedule.update_recorded(Step(step=15, optimizer=1, compute={"bfloat16": 1.0}))
    schedule.read(loss_in_fp32(16, 0.0))
    assert (schedule.parts(17).fp32_lane, schedule.parts(17).skips_floor) == (True, False)


@pytest.mark.parametrize(
    ("field", "scale", "large_from", "expected"),
    [
        ("activations", None, 21, [12, 14, 16, 18, 20]),
        ("activations", 128.0, 13, [12, 14, 15, 16, 17, 18, 19, 20]),
        ("gradients", None, 1, range(11, 21)),
        ("gradients", 128.0, 1, [12, 14, 16, 18, 20]),
    ],
)
def test_fp16_peaks_are_measured_more_often_once_one_is_large(field, scale, large_from, expected):
    schedule, chosen = CaseSchedule(ShadowPlan(20, 0.02)), []
    for step in range(1, 21):
        schedule.update_recorded(Step(step=step, scale=scale))
        if schedule.parts(step).fp16_peaks:
            chosen.append(step)
            peak = Peak(place=Place(operator="aten.mm", phase="forward"), size=300 if step >= large_from else 200)
            schedule.read(Peaks(step=step, **{"activations": [], "gradients": [], field: [peak]}))
    assert chosen == [1, *expected]


def test_an_fp32_program_has_no_gap_to_measure():
    assert chosen_steps("fp32_lane", 40, dtype="float32") == []


def test_a_program_that_may_end_early_is_measured_along_the_way_and_at_every_step_if_its_gap_may_matter():
    assert chosen_steps("fp32_lane", 40, may_end_early=True) == [2, 3, 5, 8, 13, 21, 33, 34, 35]
    assert chosen_steps("fp32_lane", 40, gap=0.1, may_end_early=True) == list(range(2, 41))


def test_the_first_three_applied_updates_are_followed():
    assert chosen_steps("lost_updates", 20, skipped=[1, 2, 5]) == [1, 2, 3, 4, 5, 6]
    assert chosen_steps("local_lane", 20, skipped=[1, 2, 5]) == [1, 5, 6]
    assert chosen_steps("local_lane", 2) == [1, 2]


def test_a_model_that_runs_after_every_step_leaves_room_for_the_real_evaluation():
    schedule, teacher, model = CaseSchedule(ShadowPlan(20, 0.02)), nn.Linear(1, 1), nn.Linear(1, 1)
    assert [step for step in range(1, 10) if schedule.shadows_evaluation(step, teacher)] == [1]
    assert schedule.shadows_evaluation(10, model.eval())
    assert [step for step in range(11, 20) if schedule.shadows_evaluation(step, nn.Linear(1, 1))] == [11]
