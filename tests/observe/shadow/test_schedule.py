"""Which steps a case's own run shadows, as it learns what the program does."""

import pytest
from made_up_shadows import loss_in_fp32
from torch import nn

from convcheck.observe.shadow.schedule import CaseSchedule
from convcheck.trace.events import Step
from convcheck.trace.run_plan import ShadowPlan


def chosen_steps(part, steps, gap=0.0, floor=None, skipped=(), dtype="bfloat16", may_end_early=False):
    schedule, chosen = CaseSchedule(ShadowPlan(steps, 0.02, may_end_early=may_end_early)), []
    for step in range(1, steps + 2):
        parts = schedule.parts(step)
        chosen += [step] * getattr(parts, part)
        schedule.update_recorded(Step(step=step, skipped=step in skipped, compute={dtype: 1.0}))
        if parts.fp32_lane:
            schedule.read(loss_in_fp32(step, gap, floor))
    return chosen


@pytest.mark.parametrize(("steps", "expected"), [(40, range(33, 41)), (20, range(16, 21)), (6, [4, 5, 6])])
def test_a_gap_that_may_matter_is_measured_in_the_last_steps(steps, expected):
    assert chosen_steps("fp32_lane", steps, gap=0.011, floor=0.0) == list(expected)
    assert chosen_steps("fp32_lane", steps, gap=0.0, floor=0.0006) == list(expected)


def test_a_negligible_gap_is_measured_in_three_applied_steps():
    assert chosen_steps("fp32_lane", 40, gap=0.009, floor=0.0004) == [33, 34, 35]
    assert chosen_steps("fp32_lane", 40, skipped=[34]) == [33, 34, 35, 36]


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
