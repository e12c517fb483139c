"""How many reruns a departure from the bands gets, and of how many steps."""

import pytest
from chosen_experiments import only_experiments
from made_up import away, healthy
from made_up_verdicts import judge_made_up

from convcheck.judge.experiments.twins import ConfirmDeparture


@pytest.mark.parametrize(
    ("healthy_rerun", "until", "outcome", "reruns"),
    [
        (None, 10, "failed", [10] * 6),
        (2, 10, "passed", [10] * 3),
        (5, 10, "passed", [10] * 6),
        (0, 12, "passed", [10] * 3 + [20] * 3),
    ],
)
@only_experiments(ConfirmDeparture)
def test_reruns_are_added_only_while_a_departure_stands(lab, healthy_rerun, until, outcome, reruns):
    steps_of_reruns = []

    def program(run_plan):
        if twin := run_plan.numerics.twin:
            assert twin.recasts
            steps_of_reruns.append(run_plan.steps)
            if -1 - twin.index == healthy_rerun:
                return healthy("fp16")
        return healthy("fp16").multiply("loss", away(13), since=10, until=until)

    assert (judge_made_up(lab, program).outcome, steps_of_reruns) == (outcome, reruns)
